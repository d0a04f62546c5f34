"""Which links are on at a step, and the conditions that are refused."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinwire as tw
from thinwire.graphs.timetable import Timetable


def timetable(graph=None, seed=0, **keys):
    return Timetable(tw.Conditions(**keys), graph or tw.ring(6), seed)


@given(st.sampled_from(["ring", "path", "star", "complete", "exponential"]), st.integers(2, 20))
def test_one_peer_turns_use_each_link_once_and_each_agent_at_most_once_a_step(topology, agents):
    graph = tw.Graph(topology, agents)
    table = timetable(graph, turns="one-peer")
    unused = np.ones(len(graph.links), bool)
    t = 0
    while unused.any():
        t += 1
        weights = table.at(t).weights
        assert np.bincount(graph.links[weights > 0].ravel()).max() == 1
        assert set(weights[weights > 0]) == {0.5}
        assert unused[weights > 0].all()
        unused &= weights == 0
    assert t < 2 * np.bincount(graph.links.ravel()).max()
    assert np.array_equal(table.at(t + 1).weights, table.at(1).weights)


def test_draws_have_their_chances_and_follow_from_the_seed_and_the_step():
    keys = {"link_up": 0.7, "awake": [1, 1, 1, 1, 1, 0.2]}
    weights = timetable(**keys).at(5).weights
    assert np.array_equal(weights, timetable(**keys).at(5).weights)
    assert not np.array_equal(weights, timetable(**keys).at(6).weights)
    assert not np.array_equal(weights, timetable(seed=1, **keys).at(5).weights)

    moments = list(map(timetable(**keys).at, range(1, 3001)))
    assert np.mean([step_plan.active for step_plan in moments], 0) == pytest.approx(keys["awake"], abs=0.03)
    expected = [0.7 * (0.2 if 5 in link else 1) for link in tw.ring(6).links]
    assert np.mean([step_plan.weights > 0 for step_plan in moments], 0) == pytest.approx(expected, abs=0.03)


def test_an_agent_joins_at_its_lowest_neighbour_that_it_can_reach():
    away = {"step": 2, "leave": [2]}
    assert timetable(event=[away, {"step": 5, "join": [2]}]).at(5).began.joins.tolist() == [[1, 2]]
    assert timetable(event=[away, {"step": 5, "join": [2], "cut": [[2, 1]]}]).at(5).began.joins.tolist() == [[3, 2]]


def test_events_that_split_the_graph_get_a_warning(caplog):
    timetable(event=[{"step": 3, "leave": [1]}])
    assert not caplog.text
    timetable(event=[{"step": 3, "leave": [1]}, {"step": 9, "cut": [[3, 4]]}])
    assert "the event at step 9 splits the graph: agents 0 and 2" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"link_up": 0}, "link_up must be greater than 0"),
        ({"link_up": 1.5}, "link_up must be less than or equal to 1"),
        ({"awake": [1, 1, 1, 0, 1, 1]}, "awake must be .*greater than 0"),
        ({"awake": [1, 1]}, "2 chances for 6 agents"),
        ({"delay": -1}, "delay must be greater than or equal to 0"),
        ({"delay": [[0, 2, 1]]}, r"delay names \[0, 2\], which is no link"),
        ({"delay": [[0, 1, 1], [1, 0, 2]]}, "a link twice"),
        ({"forget": 0.5}, "forget must be greater than or equal to 1"),
        ({"turns": "two-peers"}, "turns must be 'one-peer'"),
        ({"turns": [[[0, 1], [2, 3]], [[1, 2], [4, 5]]]}, "turns never connect agent 0 with agent 4"),
        ({"turns": [[[0, 3]]]}, r"turns names \[0, 3\]"),
        ({"event": [{"step": 4, "leave": [6]}]}, "step 4 names agent 6, but the agents are 0 to 5"),
        ({"event": [{"step": 4, "join": [-1]}]}, "names agent -1"),
        ({"event": [{"step": 4, "cut": [[0, 7]]}]}, r"step 4 names \[0, 7\], which is no link"),
        ({"event": [{"step": 4, "mend": [[0, 1]]}]}, "is not cut"),
        ({"event": [{"step": 4, "join": [1]}]}, "agent 1 is present"),
        ({"event": [{"step": 4, "leave": [1]}, {"step": 5, "leave": [1]}]}, "has left already"),
        (
            {"event": [{"step": 4, "leave": [0, 1, 2]}, {"step": 5, "join": [1]}]},
            "reaches no neighbour that is present",
        ),
        ({"event": [{"step": 4, "leave": range(6)}]}, "leaves no agent"),
        ({"event": [{"step": 0, "leave": [1]}]}, "step must be greater than or equal to 1"),
        ({"event": [{"step": 4}]}, "does nothing"),
        ({"event": [{"step": 4, "leaves": [1]}]}, "Did you mean 'leave'"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(tw.InputError, match=message):
        timetable(**keys)


@pytest.mark.parametrize("awake", [2, [0.5, 2]])
def test_a_value_out_of_range_is_not_blamed_on_its_type(awake):
    with pytest.raises(tw.InputError, match=r"^awake must be less than or equal to 1, not 2$"):
        tw.Conditions(awake=awake)
