"""Figures of the agents: who talks to whom, and who holds which classes."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from thinwire.report.drawing.style import add_axes, fit_text

MAX_AGENTS_NUMBERED = 40
MAX_AGENTS_LAID_OUT = 150
"""A larger graph is drawn as a matrix, unless it is a ring or a path."""
MAX_AGENTS_WITH_CLASSES = 200
MAX_CLASSES_NAMED = 16

WIDTH = 4.6
HEIGHT = 3.2
DARK_BLUE = "#0b5a8c"
PALE_BLUE = "#dcebf5"


def graph_figure(agents: int, pairs: Sequence[Sequence[int]]) -> Figure:
    """Draw the graph whose links join these pairs of agents: on a circle, spread over the plane, or as a matrix."""
    links = np.array(pairs, dtype=int).reshape(-1, 2)
    agents = max(agents, links.max(initial=0) + 1)
    index_gap = np.abs(links[:, 0] - links[:, 1])
    is_ring_link = (index_gap == 1) | (index_gap == agents - 1)
    has_whole_ring = is_ring_link.sum() >= agents
    is_small = agents <= MAX_AGENTS_LAID_OUT

    figure = Figure((WIDTH, HEIGHT))
    if is_ring_link.all() or (is_small and has_whole_ring):
        _draw_nodes_and_links(figure, _circle_layout(agents), links)
    elif is_small:
        _draw_nodes_and_links(figure, _spring_layout(agents, links), links)
    else:
        _draw_adjacency_matrix(figure, agents, links)
    return figure


def _circle_layout(agents: int) -> np.ndarray:
    if agents == 1:
        return np.zeros((1, 2))
    angles = 2 * np.pi * np.arange(agents) / agents
    return np.column_stack([np.sin(angles), np.cos(angles)])


def _spring_layout(agents: int, links: np.ndarray) -> np.ndarray:
    import networkx  # slow to load, and rings do not need it

    graph = networkx.empty_graph(agents)
    graph.add_edges_from(links.tolist())
    return np.array(list(networkx.kamada_kawai_layout(graph).values()))


def _draw_nodes_and_links(figure: Figure, positions: np.ndarray, links: np.ndarray) -> None:
    agents = len(positions)
    axes = add_axes(figure, (WIDTH - HEIGHT) / 2, 0, HEIGHT, HEIGHT)
    axes.set(xlim=(-1.13, 1.13), ylim=(-1.13, 1.13))
    axes.set_axis_off()
    thickness = np.clip(8 / np.sqrt(len(links) + 1), 0.15, 1.2)
    axes.add_collection(LineCollection(list(positions[links]), colors="#8895a0", linewidths=thickness, zorder=1))

    if agents > MAX_AGENTS_NUMBERED:
        stride = max(1, agents // 1000)  # past a thousand, the dots merge into a line anyway
        x, y = positions[::stride].T
        diameter = np.clip(400 / agents, 1.5, 6)
        axes.scatter(x, y, s=diameter**2, color=DARK_BLUE, linewidths=0)
        return
    x, y = positions.T
    diameter = min(20, 480 / agents)
    axes.scatter(x, y, s=diameter**2, color=PALE_BLUE, edgecolors=DARK_BLUE, linewidths=0.9)
    for agent in range(agents):
        axes.text(x[agent], y[agent], str(agent), ha="center", va="center_baseline", fontsize=min(9, 0.55 * diameter))


def _draw_adjacency_matrix(figure: Figure, agents: int, links: np.ndarray) -> None:
    """Draw a dot for each direction of each link, since a drawing of a large graph is a tangle."""
    axes = add_axes(figure, 1.15, 0.45, 2.65, 2.65)
    x, y = np.concatenate([links, links[:, ::-1]]).T
    axes.plot(x, y, "s", markersize=0.8, markeredgewidth=0, color=DARK_BLUE, rasterized=True)
    axes.set(xlim=(-0.5, agents - 0.5), ylim=(agents - 0.5, -0.5), xlabel="Agent", ylabel="Neighbour")
    axes.locator_params(nbins=4)


def classes_figure(class_counts: Sequence[Sequence[float]], class_names: Sequence[Any] | None) -> Figure:
    """Draw a heat map of how each agent's rows divide among the classes.

    Of very many agents an even sample is shown, as averages would hide the skew.
    """
    agents = len(class_counts)
    classes = max(map(len, class_counts))
    shown_agents = np.unique(np.linspace(0, agents - 1, MAX_AGENTS_WITH_CLASSES).round().astype(int))
    percents = _class_percents([class_counts[agent] for agent in shown_agents], classes)
    named_classes = range(0, classes, ceil(classes / MAX_CLASSES_NAMED))
    tick_labels = [_class_label(index, class_names or ()) for index in named_classes]

    figure = Figure((WIDTH, HEIGHT))
    left = 0.42 + 0.075 * max(map(len, tick_labels))
    axes = add_axes(figure, left, 0.45, WIDTH - left - 0.9, HEIGHT - 0.6)
    image = axes.imshow(
        percents.T,
        cmap="Blues",
        vmin=0,
        vmax=percents.max() or 100,
        aspect="auto",
        interpolation="none",
        extent=(-0.5, agents - 0.5, classes - 0.5, -0.5),
    )
    axes.set_yticks(named_classes, tick_labels, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(10 if agents < 100 else 5, steps=[1, 2, 5], integer=True, min_n_ticks=1))
    sample_remark = f" ({len(shown_agents)} of {agents:,} shown)" if len(shown_agents) < agents else ""
    axes.set(xlabel=f"Agent{sample_remark}", ylabel="Class")
    colour_bar = add_axes(figure, WIDTH - 0.8, 0.45, 0.1, HEIGHT - 0.6)
    figure.colorbar(image, colour_bar, label="Share of the agent's rows (%)")
    return figure


def _class_percents(class_counts: Sequence[Sequence[float]], classes: int) -> np.ndarray:
    """Return a row of percentages for each agent. An agent's counts may stop short of the last classes."""
    counts = np.zeros((len(class_counts), classes))
    for agent, agent_counts in enumerate(class_counts):
        counts[agent, : len(agent_counts)] = agent_counts
    return 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def _class_label(index: int, class_names: Sequence[Any]) -> str:
    name = class_names[index] if index < len(class_names) else index
    return fit_text(str(name), letters=14)
