"""Figures of the agents: who talks to whom, and who holds which classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from thinwire.report.drawing.canvas import add_axes, fit_text

MOST_NUMBERED = 40
MOST_LAID_OUT = 150
MOST_AGENTS_SHOWN = 200
MOST_CLASSES_NAMED = 16
WIDTH, HEIGHT = 4.6, 3.2
INK, PALE = "#0b5a8c", "#dcebf5"


def graph_figure(agents: int, pairs: Sequence[Sequence[int]]) -> Figure:
    links = np.array(pairs, dtype=int).reshape(-1, 2)
    agents = max(agents, links.max(initial=0) + 1)
    figure = Figure((WIDTH, HEIGHT))
    apart = np.abs(links[:, 0] - links[:, 1])
    along_circle = (apart == 1) | (apart == agents - 1)
    if along_circle.all() or (agents <= MOST_LAID_OUT and along_circle.sum() >= agents):
        angles = 2 * np.pi * np.arange(agents) / agents
        _draw_nodes(figure, np.column_stack([np.sin(angles), np.cos(angles)]) * (agents > 1), links)
    elif agents <= MOST_LAID_OUT:
        _draw_nodes(figure, _spread_out(agents, links), links)
    else:
        _draw_adjacency(figure, agents, links)
    return figure


def _spread_out(agents: int, links: np.ndarray) -> np.ndarray:
    import networkx  # slow to load, and rings do not need it

    graph = networkx.empty_graph(agents)
    graph.add_edges_from(links.tolist())
    return np.array(list(networkx.kamada_kawai_layout(graph).values()))


def _draw_nodes(figure: Figure, places: np.ndarray, links: np.ndarray) -> None:
    agents = len(places)
    axes = add_axes(figure, (WIDTH - HEIGHT) / 2, 0, HEIGHT, HEIGHT)
    axes.set(xlim=(-1.13, 1.13), ylim=(-1.13, 1.13))
    axes.set_axis_off()
    thickness = np.clip(8 / np.sqrt(len(links) + 1), 0.15, 1.2)
    axes.add_collection(LineCollection(list(places[links]), colors="#8895a0", linewidths=thickness, zorder=1))
    if agents > MOST_NUMBERED:
        # Past a thousand, the dots merge into a line anyway.
        x, y = places[:: max(1, agents // 1000)].T
        axes.scatter(x, y, s=np.clip(400 / agents, 1.5, 6) ** 2, color=INK, linewidths=0)
        return
    diameter = min(20, 480 / agents)
    axes.scatter(places[:, 0], places[:, 1], s=diameter**2, color=PALE, edgecolors=INK, linewidths=0.9)
    for agent, (x, y) in enumerate(places):
        axes.text(x, y, str(agent), ha="center", va="center_baseline", fontsize=min(9, 0.55 * diameter))


def _draw_adjacency(figure: Figure, agents: int, links: np.ndarray) -> None:
    """A dot for each link, since a drawing of a large graph is a tangle."""
    axes = add_axes(figure, 1.15, 0.45, 2.65, 2.65)
    x, y = np.concatenate([links, links[:, ::-1]]).T
    axes.plot(x, y, "s", markersize=0.8, markeredgewidth=0, color=INK, rasterized=True)
    axes.set(xlim=(-0.5, agents - 0.5), ylim=(agents - 0.5, -0.5), xlabel="Agent", ylabel="Neighbour")
    axes.locator_params(nbins=4)


def classes_figure(class_counts: Sequence[Sequence[float]], classes: Sequence[Any] | None) -> Figure:
    """Each agent's rows by class. Of very many agents an even sample is shown, as averages would hide the skew."""
    agents, kinds = len(class_counts), max(map(len, class_counts))
    shown = np.unique(np.linspace(0, agents - 1, MOST_AGENTS_SHOWN).round().astype(int))
    counts = np.array([[*class_counts[agent], *[0] * (kinds - len(class_counts[agent]))] for agent in shown], float)
    shares = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)

    named = range(0, kinds, -(-kinds // MOST_CLASSES_NAMED))
    names = [fit_text(str(classes[kind] if classes and kind < len(classes) else kind), 14) for kind in named]
    left = 0.42 + 0.075 * max(map(len, names))
    figure = Figure((WIDTH, HEIGHT))
    axes = add_axes(figure, left, 0.45, WIDTH - left - 0.9, HEIGHT - 0.6)
    extent = (-0.5, agents - 0.5, kinds - 0.5, -0.5)
    image = axes.imshow(
        shares.T, cmap="Blues", vmin=0, vmax=shares.max() or 100, aspect="auto", interpolation="none", extent=extent
    )
    axes.set_yticks(named, names, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(10 if agents < 100 else 5, steps=[1, 2, 5], integer=True, min_n_ticks=1))
    sample = f" ({len(shown)} of {agents:,} shown)" if len(shown) < agents else ""
    axes.set(xlabel=f"Agent{sample}", ylabel="Class")
    bar = add_axes(figure, WIDTH - 0.8, 0.45, 0.1, HEIGHT - 0.6)
    figure.colorbar(image, bar, label="Share of the agent's rows (%)")
    return figure
