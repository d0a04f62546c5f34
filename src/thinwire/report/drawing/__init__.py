"""All code that needs Matplotlib. The rest of `report` imports it only when it draws, as Matplotlib is slow to load.

A figure of curves is made in three steps. `curves` works out each panel's curves from its `Panel`. `axes` chooses the
scales and limits that suit them. `grid` then sizes the figure around its legend, and draws each panel in its place.

| File | Job |
|---|---|
| `grid` | a figure of panels under one legend, and its layout. **Start here** |
| `curves` | which curves a panel has, and drawing them |
| `axes` | the scale, limits, ticks and title of each axis |
| `line_styles` | each method's colour, dashes and marker |
| `event_marks` | marks on the curves where the network changed |
| `agents` | the figures of the graph and of each agent's classes |
| `style` | the Matplotlib settings that all figures share, users' text, and saving |

Lengths are in inches unless they are called shares, which run from 0 to 1 across a panel.
"""
