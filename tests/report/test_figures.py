import math
from itertools import pairwise

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from thinwire.errors import InputError
from thinwire.report import Panel, draw_panels, read_results
from thinwire.report.drawing.agents import classes_figure, graph_figure
from thinwire.report.drawing.curves import MAX_POINTS
from thinwire.report.drawing.grid import grid_figure
from thinwire.report.drawing.line_styles import COLOURS, assign_line_styles, line_style
from thinwire.report.drawing.style import DPI, LETTER_WIDTH, paper_style

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def draw(write_folder):
    def drawn(curves, against="step", **summary):
        methods = {label: [[{"loss": value} for value in values]] for label, values in curves.items()}
        with paper_style():
            figure = grid_figure([Panel(read_results(write_folder(methods, **summary)), "loss", against)])
            figure.canvas.draw()
        return figure

    return drawn


@pytest.mark.parametrize("values", [[0, 0, 0], [1.5], [-3, 2], [1, 1 + 1e-15], [1, 1e-20, 0], [2, 1e308, math.inf]])
def test_odd_curves_start_in_view(draw, values):
    (axes,) = draw({"a": values}).axes
    low, high = axes.get_ylim()
    assert low < values[0] < high < 1e4
    assert len(axes.get_yticks()) >= 2


@pytest.mark.parametrize("values", [[math.nan], [1e300, -1e308], [5e-324, 0]])
def test_curves_with_nothing_to_show_still_get_axes(draw, values):
    assert np.isfinite(draw({"a": values}).axes[0].get_ylim()).all()


def test_a_blow_up_does_not_flatten_the_others(draw):
    (axes,) = draw({"sound": [2, 1, 0.01], "wild": [2, 1e5, 1e300]}).axes
    assert axes.get_yscale() == "log"
    assert 2 < axes.get_ylim()[1] < 3


def test_labels_stay_text_and_the_legend_covers_no_axes(draw):
    labels = ["_hidden", r"$\frac$", "模型", *(f"method {number}" for number in range(37))]
    figure = draw({label: [2, 1] for label in labels})
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == labels
    box = legend.get_window_extent()
    assert box.y0 > figure.axes[0].get_window_extent().y1
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1


def test_long_curves_are_thinned_and_axes_carry_units(draw):
    (axes,) = draw({"a": np.linspace(2, 1, 5001).tolist()}, "bytes_per_agent").axes
    x, y = axes.lines[0].get_data()
    assert len(x) <= MAX_POINTS
    assert (x[0], y[0], x[-1], y[-1]) == (0, 2, 5e9, 1)
    assert axes.get_xlabel() == "Sent per agent"
    assert {"0 B", "2 GB", "4 GB"} <= {text.get_text() for text in axes.get_xticklabels()}


def test_coinciding_curves_put_their_markers_in_different_places(draw):
    first, second = draw({"a": range(50), "b": range(50)}).axes[0].lines
    assert not set(first.get_markevery()) & set(second.get_markevery())


def test_each_of_a_few_points_has_a_marker(draw):
    assert draw({"a": range(7)}).axes[0].lines[0].get_markevery() == list(range(7))


@pytest.mark.parametrize("decades", [0.8, 1.3, 1.8, 2.5, 3.5, 4.2, 5, 7, 11])
@pytest.mark.parametrize("first", [9, 2e2, 9e4])
def test_the_labels_of_a_log_axis_of_bytes_stand_apart(write_folder, first, decades):
    rows = [{"loss": loss, "bytes_per_agent": first * 10 ** (decades * (1 - loss))} for loss in (1, 1e-3)]
    panel = Panel(read_results(write_folder({"a": [rows]})), "loss", "bytes_per_agent", x_scale="log")
    with paper_style():
        axes = grid_figure([panel, panel]).axes[0]
        low, high = axes.get_xlim()
        boxes = [text.get_window_extent() for text in axes.get_xticklabels() if low <= text.get_position()[0] <= high]
    assert len(boxes) >= 2
    assert min(right.x0 - left.x1 for left, right in pairwise(boxes)) > LETTER_WIDTH * DPI


def test_line_styles_follow_the_name():
    styles = assign_line_styles([("other", "beer"), *((f"lr={lr}", "docom") for lr in range(10))])
    assert styles["other", "beer"] == line_style("beer")
    assert line_style("docom").colour == "#d55e00"
    assert len({style.marker for (_, name), style in styles.items() if name == "docom"}) == 10
    assert len({line_style(name).colour for name in COLOURS}) == len(COLOURS)


def test_many_settings_of_one_method_differ_in_colour_from_each_other_and_the_rest():
    styles = assign_line_styles([("other", "beer"), *((shape, "cfgd-1") for shape in "abcdef")])
    assert styles["a", "cfgd-1"] == line_style("cfgd-1")
    assert len({style.colour for style in styles.values()}) == 7
    assert styles["b", "cfgd-1"].colour != line_style("cfgd-1", 1).colour


def test_panels_share_a_legend_and_keep_line_styles_when_filtered(write_folder, tmp_path):
    results = read_results(write_folder({label: [[{"loss": 2}, {"loss": 1}]] for label in "ab"}))
    panels = [Panel(results, "loss", "step", "both"), Panel(results, "loss", "seconds", "one", labels=["b"])]
    figure = grid_figure(panels)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["a", "b"]
    assert [line.get_color() for line in figure.axes[1].lines] == [figure.axes[0].lines[1].get_color()]
    draw_panels(panels, tmp_path / "new" / "figure.pdf")
    assert b"/CIDFontType2" in (tmp_path / "new" / "figure.pdf").read_bytes()
    with pytest.raises(InputError, match="Did you mean 'step'"):
        draw_panels([Panel(results, "loss", "steps")], tmp_path / "figure.png")


@pytest.mark.parametrize(
    ("agents", "links"),
    [(1, []), (5, [[0, leaf] for leaf in range(1, 5)]), (10_000, [[i, (i + 1) % 10_000] for i in range(10_000)])],
)
def test_graphs_draw_every_link(agents, links):
    assert len(graph_figure(agents, links).axes[0].collections[0].get_segments()) == len(links)


def test_a_large_irregular_graph_becomes_a_matrix_of_links():
    points = graph_figure(500, [[0, 7], [3, 400]]).axes[0].lines[0].get_xydata()
    assert points.tolist() == [[0, 7], [3, 400], [7, 0], [400, 3]]


def test_class_shares():
    axes = classes_figure([[3, 1], [0, 0], [0, 5]], ["cat", "dog"]).axes[0]
    assert axes.images[0].get_array().tolist() == [[75, 0, 0], [25, 0, 100]]
    assert [text.get_text() for text in axes.get_yticklabels()] == ["cat", "dog"]
    assert classes_figure([[1] * 62] * 10_000, None).axes[0].get_xlabel() == "Agent (200 of 10,000 shown)"


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.fixture
def sweep(write_folder):
    methods = {f"a lr={lr}": [[{"loss": 100}, {"loss": 10 * lr}, {"loss": lr}]] * 3 for lr in (0.5, 2)}
    about = {"a lr=2": {"runs": [{"status": status} for status in ("finished", "diverged", "finished")]}}
    about["b"] = {"name": "beer", "runs": [{"status": "diverged"}]}
    return read_results(write_folder(methods | {"b": [[{"loss": 100}, {"loss": 90}]]}, about=about))


def test_a_sweep_goes_from_light_to_dark_and_a_second_takes_another_colour():
    styles = assign_line_styles((f"{method} lr={lr}", "docom") for method in "ab" for lr in range(7))
    first, second = (
        np.array([to_rgb(styles[f"{method} lr={lr}", "docom"].colour) for lr in range(7)]) for method in "ab"
    )
    assert (np.diff([first.sum(1), second.sum(1)]) < 0).all()
    assert (set(first.argmax(1)), set(second.argmax(1))) == ({0}, {2})  # reds, and blues


def test_the_legend_marks_diverged_runs(sweep):
    assert legend_of(draw_panels([Panel(sweep, "loss")] * 2)) == [
        "a lr=0.5",
        "a lr=2 (1 of 3 diverged)",
        "b (diverged)",
    ]


def test_a_caller_sets_labels_limits_and_size(sweep, tmp_path):
    panel = Panel(
        sweep, "loss", labels={"a": "Ours"}, x_label="t", y_label="f", x_limits=(100, 200), y_limits=(0, None)
    )
    figure = draw_panels([panel], tmp_path / "figure.svg", size=(5, 2.5))
    (axes,) = figure.axes
    assert (axes.get_xlabel(), axes.get_ylabel(), figure.get_size_inches().tolist()) == ("t", "f", [5, 2.5])
    assert (axes.get_xlim(), axes.get_yscale(), axes.get_ylim()[0]) == ((100, 200), "linear", 0)
    assert 5 < axes.get_ylim()[1] < 30  # the start, at 100, is out of view
    assert legend_of(figure) == ["Ours lr=0.5", "Ours lr=2 (1 of 3 diverged)"]
    assert "<svg" in (tmp_path / "figure.svg").read_text()
    axes.set_xlim(0, 1e4)
    assert 8000 in axes.get_xticks()


def test_a_best_setting_goes_by_its_methods_name(sweep):
    best = read_results(sweep.folder, best="loss")
    assert legend_of(draw_panels([Panel(best, "loss", labels=["a"])])) == ["a"]
    assert legend_of(draw_panels([Panel(best, "loss", labels={"a lr=0.5": "Ours"})])) == ["Ours"]


def test_formulas_are_set_only_when_asked(sweep):
    panel = Panel(sweep, "loss", title=r"$\alpha$", y_label=r"$\alpha$", labels={"a lr=0.5": r"$\alpha$"})
    widths = []
    for figure in (draw_panels([panel]), draw_panels([panel], math=True)):
        texts = figure.axes[0].title, figure.axes[0].yaxis.label, figure.legends[0].get_texts()[0]
        widths.append(np.array([max(text.get_window_extent().size) for text in texts]))
    assert (widths[0] > 3 * widths[1]).all()


@pytest.mark.parametrize(
    ("panel", "options", "cause"),
    [
        ({"title": r"$\frac$"}, {"math": True}, "cannot set the formula"),
        ({"x_limits": (2, 1)}, {}, "x_limits should be"),
        ({"y_limits": (math.nan, None)}, {}, "y_limits should be"),
        ({"y_limits": (0, 1), "y_scale": "log"}, {}, "above 0 on a log scale"),
        ({"labels": {"c": "C"}}, {}, "method label"),
        ({"labels": "a"}, {}, "labels is a list"),
        ({}, {"path": "figure.pgff"}, "Did you mean 'pgf'"),
        ({}, {"size": (3, 0.5)}, "leaves no room"),
        ({}, {"size": (-3, 3)}, "leaves no room"),
    ],
)
def test_a_figure_that_cannot_be_drawn_names_the_cause(sweep, panel, options, cause):
    with pytest.raises(InputError, match=cause):
        draw_panels(Panel(sweep, "loss", **panel), **options)
