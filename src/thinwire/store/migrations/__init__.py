"""Brings what earlier releases stored up to today's formats.

The first release wrote format 1 of everything. Version 0.2 wrote format 2 of checkpoints and `Optimizer` states, and
the first `Gossip` states and folder records. Both prepared tables by `FIRST_RULES`.

| Module | Upgrades |
|---|---|
| `headers` | the entries of checkpoints, models, events, and `Optimizer` and `Gossip` states |
| `automatic` | the automatic settings of format 1, which saved only the word "auto" |
| `folders` | a results folder that has no record of which files are thinwire's |

Some old forms cannot be upgraded from the file alone, so the code that goes on from them takes part:

- A resumed run prepares its tables by the rules that it began with. `data/` keeps those under `FIRST_RULES`.
- Format 1's automatic settings are worked out again from the problem, when `training/resuming.py` or an `Optimizer`
  calls `automatic`.
- A checkpoint of format 1 lacks the buffers that a module does not save, so the objective keeps its own.
- An older site's state has no history, so its membership begins one.
"""
