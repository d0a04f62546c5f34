"""`LocalRelay` and `RelayedPoint` in the simulator, against plain loops that are written here."""

import re

import numpy as np
import pytest
import torch
from sites.setting import problem, shard
from support import write_experiment

import thinwire as tw
from thinwire.compressors import Context, make_compressor
from thinwire.exchange.relay_timetabled import TimetableRelay
from thinwire.stepsizes.outer import outer_step

pytestmark = pytest.mark.usefixtures("no_report")

KEYS = {"lr": 0.02, "local_steps": 3, "outer_lr": 1.5, "error_decay": 0.9, "keep": 0.3, "batch_size": "full"}
RELAY = tw.LocalRelay(compressor="top-k:2", **KEYS)


def plain_points(agents, steps, lag):
    start = problem([0]).model.weight.detach()[0]
    x, shared, e = start.repeat(agents, 1), start.repeat(agents, 1), torch.zeros(agents, 4, dtype=torch.float64)
    under_way = {}
    for t in range(1, steps + 1):
        for agent in range(agents):
            inputs, targets = shard(agent)
            x[agent] -= 0.02 * 2 * inputs.T @ (inputs @ x[agent] - targets[:, 0]) / len(inputs)
        if t % 3 == 0:
            e = 0.9 * e + (x - shared - 0.3 * e)
            largest = e.abs().topk(2).indices
            q = torch.zeros_like(e).scatter(1, largest, e.gather(1, largest))
            e -= q
            shared += 1.5 * q / agents
            x = shared + 0.3 * e
            under_way[t + lag] = 1.5 * (q.sum(0) - q) / agents
        others = under_way.pop(t, 0)
        shared += others
        x += others
    return x


@pytest.mark.parametrize("lag", [0, 1, 3, 7])
def test_it_follows_its_equations(lag):
    result = tw.run(problem(range(5)), RELAY, "ring", steps=41, conditions=tw.Conditions(delay=lag))
    torch.testing.assert_close(result.points, plain_points(5, 41, lag), rtol=0, atol=1e-12)


@pytest.mark.parametrize(("graph", "hops"), [("ring", 3), ("complete", 1), ("star", 2)])
def test_a_message_costs_one_crossing_for_each_other_agent(graph, hops):
    last = tw.run(problem(range(6)), RELAY, graph, steps=30).metrics[-1]
    message = RELAY.compressor.max_bytes(Context(((1, 4),), torch.float64))
    assert (last["bytes_per_agent"], last["rounds"]) == (10 * 5 * message, 10 * hops)


def test_the_outer_step_follows_from_the_share_that_is_sent():
    context = Context(((20_000,),), torch.float32)
    names = ["sign-top-k:0.1%", "sign-top-k:1.5%", "sign-top-k:10%", "bits:2", "none"]
    assert [outer_step(make_compressor(name), context) for name in names] == [3, 2.5, 1.7, 1, 1]


class Marking(tw.Method):
    """Each message adds 1 to an entry of its own, so the shared point shows how often each has been applied."""

    last_round: int = 40

    def init(self, x, objective, network):
        return tw.State(x=x, shared=tw.RelayedPoint(network, "top-k:1", x))

    def step(self, s, t, objective, network):
        marks = torch.zeros_like(s.x)
        for row, agent in enumerate(network.local):
            marks[row, (t % 100) * network.agents + agent] = float(t <= self.last_round)
        s.shared.send(marks, rate=1.0)
        s.shared.pull(s.x)


def marks(conditions, steps=90, seed=0, **options):
    flat = tw.Problem.from_functions([lambda x: x.sum()] * 6, start=torch.zeros(600, dtype=torch.float64))
    result = tw.run(flat, Marking(), "ring", steps=steps, seed=seed, conditions=tw.Conditions(**conditions), **options)
    assert result.points.equal(result.state["shared.point"])
    return result.points.view(6, 100, 6)[:, 1:41]  # by holder, step and sender


SPLIT = [[0, 1], [2, 3]]


def split(until):
    return {"event": [{"step": 10, "cut": SPLIT}, {"step": until, "mend": SPLIT}]}


@pytest.mark.parametrize(
    "conditions",
    [{"link_up": 0.7}, {"turns": "one-peer"}, {"delay": [[1, 2, 4]]}, split(until=16), split(16) | {"delay": 2}],
)
def test_every_message_reaches_everyone_once(conditions):
    assert (marks(conditions) == 1).all()


@pytest.mark.parametrize("seed", range(5))
def test_agents_that_sleep_leave_and_join_end_with_one_point(seed):
    events = [{"step": 5, "leave": [2]}, {"step": 25, "join": [2]}]
    found = marks({"awake": 0.8, "link_up": 0.8, "delay": seed % 3, "event": events}, seed=seed)
    assert (found == found[0]).all()
    assert set(found.unique().tolist()) == {0, 1}
    assert not found[0, 4:24, 2].any()
    assert 0.6 < found[0].mean() < 0.85


def test_after_a_long_split_the_smaller_side_takes_the_larger_sides_point(monkeypatch):
    kept = []
    pull = TimetableRelay.pull
    monkeypatch.setattr(TimetableRelay, "pull", lambda self, x: (pull(self, x), kept.append(len(self._rounds))))
    found = marks(split(until=70))
    assert (found == found[0]).all()
    assert (found[0, :, [3, 4, 5, 0]] == 1).all()
    assert found[0, :, 1].tolist() == [1] * 9 + [0] * 31
    assert 4 < max(kept) <= 13


def test_a_run_resumes_in_the_middle_of_a_split(tmp_path):
    conditions = split(until=30) | {"delay": 2, "link_up": 0.9}
    marks(conditions, steps=27, out=tmp_path)
    assert marks(conditions, out=tmp_path, resume=True).equal(marks(conditions))


def test_a_second_shared_point_is_refused():
    class Twice(Marking):
        def init(self, x, objective, network):
            return tw.State(x=x, both=[tw.RelayedPoint(network, "none", x) for _ in range(2)])

    with pytest.raises(tw.InputError, match="may have one RelayedPoint"):
        tw.run(problem(range(2)), Twice(), "ring", steps=1)


def test_it_learns_digits_that_are_alike_at_all_agents():
    from sklearn.datasets import load_digits

    inputs, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    shards = [(inputs[rows].astype("float32") / 16, labels[rows]) for rows in np.array_split(order, 4)]
    result = tw.run(tw.Problem("mlp", None, shards), tw.LocalRelay(lr=0.01, local="adamw"), "ring", steps=300)
    assert result.metrics[-1]["accuracy"] > 0.95
    assert result.summary["methods"]["local-relay"]["runs"][0]["automatic"] == {"outer_lr": 2.5}


def test_inspect_shows_the_bytes_of_local_gossip_beside_its_own(cli, tmp_path):
    methods = [{"name": name, "lr": 0.1} for name in ("local-relay", "local-gossip")]
    _, shown, _ = cli("inspect", write_experiment(tmp_path, method=methods))
    _, measured = re.findall(r"Bytes per agent and step +([\d.,]+)", shown)
    assert re.search(rf"Bytes of local-gossip +{measured} with its defaults", shown)
