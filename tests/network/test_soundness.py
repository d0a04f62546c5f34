import math

import pytest
import torch
from support import ROOT

import thinwire as tw
from thinwire.exchange.soundness import Gauge
from thinwire.methods import METHODS
from thinwire.training.sampled_part import SampledPart


def gauge_after(start, *points, tracker=None):
    gauge = Gauge()
    gauge.start_at([torch.tensor([float(start)])])
    for point in points:
        gauge.note_point([torch.tensor([float(point)])])
    if tracker is not None:
        gauge.note_tracker([torch.tensor([float(tracker)])])
    return gauge


def one_spike(shape):
    change = torch.zeros(shape)
    change.view(-1)[-1] = 7
    return change


def one_column(shape):
    change = torch.zeros(shape)
    change[..., 0] = 7
    return change


@pytest.mark.parametrize("change_of", [torch.randn, torch.ones, one_spike, one_column])
@pytest.mark.parametrize("shapes", [[(5,)], [(600, 1024)], [(64, 64)] * 40])
def test_a_move_is_measured_to_within_a_tenth_without_a_copy(shapes, change_of):
    torch.manual_seed(0)
    point, changes = [torch.randn(shape) for shape in shapes], [change_of(shape) for shape in shapes]
    gauge = Gauge()
    gauge.start_at(point)
    gauge.note_point([tensor + change for tensor, change in zip(point, changes, strict=True)])
    assert gauge.extremes.move == pytest.approx(math.hypot(*(change.norm() for change in changes)), rel=0.1)


@pytest.mark.parametrize(
    ("start", "our_move", "limit"),
    [(0, 2, 20), (50, 2, 52), (0, 0.01, 1)],
    ids=["ten of our moves", "our point's length", "at least one"],
)
def test_a_move_is_wild_above_the_largest_of_three_limits(start, our_move, limit):
    ours = gauge_after(start, start + our_move).reading
    assert not gauge_after(start, start + 0.99 * limit).reading.is_wild_to(ours)
    assert gauge_after(start, start + 1.01 * limit).reading.is_wild_to(ours)


@pytest.mark.parametrize(
    ("our_move", "our_tracker", "limit"),
    [(1, 3, 3 * 51), (0, 3, 3000), (1, 1e-3, 10)],
    ids=["as the move that it causes", "before the first move", "at least ten"],
)
def test_a_tracker_is_wild_if_it_would_cause_a_wild_move(our_move, our_tracker, limit):
    ours = gauge_after(50, 50 + our_move, tracker=our_tracker).reading
    assert not gauge_after(50, tracker=0.99 * limit).reading.is_wild_to(ours)
    assert gauge_after(50, tracker=1.01 * limit).reading.is_wild_to(ours)


@pytest.mark.parametrize("value", [math.nan, math.inf, 2e12])
def test_a_point_or_tracker_past_the_bound_stays_unbounded(value):
    assert gauge_after(0, 1, tracker=1).reading.is_bounded
    assert not gauge_after(0, value, 0).reading.is_bounded
    assert not gauge_after(value).reading.is_bounded
    assert not gauge_after(0, tracker=value).reading.is_bounded


def test_what_gossip_adds_is_no_move():
    gauge, point = gauge_after(0), torch.zeros(1)
    with gauge.gossiping([point]):
        point += 100
    gauge.note_flow([torch.tensor([50.0])])
    gauge.note_point([point + 50 + 2])
    assert gauge.extremes.move == 2


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if method.family == "gossip"])
def test_the_benchmark_of_wild_rounds_measures_every_gossip_method(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import stability
    import wild_rounds

    watch = wild_rounds.Watch()
    monkeypatch.setattr(SampledPart, "start", lambda part, network: watch.start(part, network))
    ((_, method),) = stability.defaults([name], ["none"], stability.LR)
    tw.run(stability.digits("softmax", 4), method, "ring", steps=20)
    assert 0 < watch.newest.closeness < 1
