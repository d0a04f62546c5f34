import math

import numpy as np
import pytest

from thinwire.errors import InputError
from thinwire.report import Panel, read_results, write_report
from thinwire.report.drawing.grid import grid_figure
from thinwire.report.drawing.style import paper_style
from thinwire.report.page import setup_facts

pytestmark = pytest.mark.filterwarnings("error")


def network(*steps, what="3 leaves"):
    return {"events": [{"step": step, "what": what} for step in steps]}


def falling(bytes_per_step=10_000, points=5):
    """One seed, evaluated every 100 steps, whose loss is 5 - step / 100."""
    return [[{"loss": 5 - index, "bytes_per_agent": 100 * index * bytes_per_step} for index in range(points)]]


def draw(folders, against="step", **options):
    with paper_style():
        figure = grid_figure([Panel(list(map(read_results, folders)), "loss", against, **options)])
        figure.canvas.draw()
    return figure


def in_data(axes, points):
    return (axes.transAxes - axes.transData).transform(points)


def lines(figure):
    (axes,) = figure.axes
    return [in_data(axes, segment)[0, 0] for each in axes.collections for segment in each.get_segments()]


def ticks(figure):
    (axes,) = figure.axes
    return [in_data(axes, line.get_xydata()) for line in axes.lines if line.get_marker() == "|"]


def key(figure):
    return [text.get_text() for legend in figure.legends[1:] for text in legend.get_texts()]


@pytest.mark.parametrize(
    ("against", "place"), [("step", 250), ("bytes_per_agent", 2.5e6), ("samples_per_agent", 4000), ("seconds", 2.5)]
)
def test_an_event_that_all_curves_meet_in_one_place_is_a_line(write_folder, against, place):
    figure = draw([write_folder({"a": falling(), "b": falling()}, network=network(250))], against)
    assert lines(figure) == pytest.approx([place])
    assert (ticks(figure), key(figure)) == ([], ["step 250: 3 leaves"])


def test_curves_that_meet_an_event_at_different_costs_each_get_a_tick(write_folder):
    figure = draw([write_folder({"a": falling(), "b": falling(20_000)}, network=network(250))], "bytes_per_agent")
    np.testing.assert_allclose(ticks(figure), [[[2.5e6, 2.5]], [[5e6, 2.5]]])
    assert not lines(figure)
    colours = [line.get_color() for line in figure.axes[0].lines]
    assert colours[:2] == colours[2:]


def test_on_log_axes_a_tick_is_at_the_true_cost_and_on_the_drawn_line(write_folder):
    folder = write_folder({"a": falling(), "b": falling(1e6)}, network=network(50, 150))
    ((x, y),) = ticks(draw([folder], "bytes_per_agent", y_scale="log"))[0]
    assert (x, y) == pytest.approx((1.5e6, 4 * 0.75 ** math.log2(1.5)))


def test_only_the_folder_with_the_event_is_marked(write_folder):
    folders = [write_folder({"a": falling()}, "fixed"), write_folder({"a": falling()}, "left", network=network(200))]
    figure = draw(folders)
    np.testing.assert_allclose(ticks(figure), [[[200, 3]]])
    assert not lines(figure)
    assert figure.axes[0].lines[2].get_color() == figure.axes[0].lines[1].get_color()


def test_events_that_a_run_has_not_reached_are_not_marked(write_folder):
    figure = draw([write_folder({"a": falling(), "short": falling(points=2)}, network=network(400, 401))])
    assert (lines(figure), key(figure)) == (pytest.approx([400]), ["step 400: 3 leaves"])


def test_a_few_events_are_numbered_and_their_words_stay_text(write_folder):
    events = network(300, 100, 100, 101, what=r"$\frac$")
    figure = draw([write_folder({"a": falling()}, network=events)])
    assert key(figure) == [r"(1) step 100: $\frac$, $\frac$", r"(2) step 101: $\frac$", r"(3) step 300: $\frac$"]
    assert [text.get_text() for text in figure.axes[0].texts] == ["1", "3"]
    methods, events, axes = (part.get_window_extent() for part in (*figure.legends, figure.axes[0]))
    assert methods.y0 >= events.y1 - 1
    assert events.y0 > axes.y1


def test_many_events_are_all_marked_and_counted_in_the_key(write_folder):
    figure = draw([write_folder({"a": falling()}, network=network(*range(8, 401, 8)))])
    assert lines(figure) == pytest.approx(list(range(8, 401, 8)))
    assert (key(figure), list(figure.axes[0].texts)) == (["50 events, steps 8 to 400"], [])


@pytest.mark.parametrize("values", [[1], [2, math.nan, 1], [2, 1e308, math.inf], [1, 1e-20, 0]])
def test_odd_curves_take_marks(write_folder, values):
    odd = write_folder({"a": [[{"loss": value} for value in values]]}, "odd", network=network(50, 150))
    assert np.isfinite([at for curve in ticks(draw([odd, write_folder({"b": falling()})])) for at in curve]).all()


def test_without_events_there_are_no_marks(write_folder):
    figure = draw([write_folder({"a": falling()}, network={"topology": "ring"})])
    assert (lines(figure), ticks(figure), key(figure)) == ([], [], [])


@pytest.mark.parametrize("table", ["network", "conditions"])
@pytest.mark.parametrize(
    ("conditions", "facts"),
    [
        ({"turns": None, "link_up": 1.0, "awake": [1, 1], "delay": [], "forget": 50.0, "event": []}, {}),
        ({"turns": "one-peer", "link_up": 0.999}, {"Turns": "one-peer", "Links up": "99.9%"}),
        ({"turns": [[[0, 1]], [[1, 2]]], "delay": 1}, {"Turns": "2 sets of links", "Delay": "1 step"}),
        ({"awake": 0.5, "delay": [[3, 4, 9]]}, {"Awake": "50%", "Delay": "9 steps for link 3-4"}),
        ({"awake": [1, 0.2]}, {"Awake": "20% for agent 1"}),
        ({"awake": [0.2, 0.5, 0.5, 0.9, 1]}, {"Awake": "20% to 90% for 4 agents"}),
    ],
)
def test_conditions_are_among_the_facts(write_folder, table, conditions, facts):
    assert setup_facts(read_results(write_folder({"a": []}, settings={table: conditions}))) == facts


def test_the_page_lists_each_folders_events_as_text(write_folder, tmp_path):
    folders = [write_folder({"a": []}, name, network=network(1200, what=f"<{name}> leaves")) for name in "ui"]
    for shown in (folders[:1], folders):
        html = write_report(shown, tmp_path).read_text("utf-8")
        assert all(f"<li>step 1,200: &lt;{folder.name}&gt; leaves</li>" in html for folder in shown)


@pytest.mark.parametrize(
    "damage", [{"network": network("600")}, {"settings": {"network": {"link_up": "0.5"}}}, {"comparison": {"rows": 1}}]
)
def test_damage_is_named(write_folder, damage):
    folder = write_folder({"a": []}, **damage)
    with pytest.raises(InputError, match=f"damaged: {next(iter(damage))}"):
        read_results(folder)


def test_a_sites_page_has_its_links_as_text_and_says_whose_metrics_they_are(write_folder, tmp_path):
    folder = write_folder({"a": falling()}, settings={"site": "north"})
    lines = ["time,step,neighbour,event,cause", "T,0,east,opened,", "T,150,east,closed,<b>", "T,150,east,failed,'=1"]
    (folder / "events.csv").write_text("\n".join([*lines, "T,400,west,closed,it has finished", ""]))
    assert read_results(folder).events == [(150, "link to east closed")]
    html = write_report([folder], tmp_path).read_text("utf-8")
    assert ">&lt;b&gt;<" in html
    assert ">=1<" in html
    assert "on its own data" in html
    assert "on all training data" not in html
