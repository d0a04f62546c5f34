"""The seeded stories of `test_schedules.py`, told of relayed rounds.

These seeds are known to break a rule:

| Seeds | What happens |
|---|---|
| 673 | a site skips ahead after taking a point. Messages bring its weights up to date, but not the buffer that counts |
| 719 | a broken site stops, as its only neighbour is broken too for longer than the patience |
| 838 | the only site in a mean has a statistic that is not finite, and a site without a share gets it with the error |
"""

import networkx as nx
import pytest
import torch
from sites import rules
from sites.schedule import LR, RELAYED, OptimizerLoop, Schedule, Witness, write_graphs
from sites.world import SCHEDULES

import thinwire as tw
from thinwire.sites.relay.carrier import Carrier
from thinwire.sites.relay.log import MessageLog

pytestmark = pytest.mark.slow

BATCH = 25
SEEDS = SCHEDULES // 2
MARKS = 4096
QUIET_STEPS = 3


@pytest.fixture
def files(tmp_path):
    return write_graphs(tmp_path)


def tell(schedule, seed, judge):
    with pytest.MonkeyPatch.context() as monkeypatch:
        try:
            judge(schedule.run(monkeypatch))
        except AssertionError as error:
            error.add_note(f"with the seed {seed}")
            raise


def judge_relay(schedule):
    """`finish` first moves the weights to the shared point, so the mean is not of what the loop brought to it."""
    rules.check_that_steps_come_with_their_points(schedule)
    rules.check_that_only_sound_models_travel(schedule)
    rules.check_that_a_broken_site_stops_and_is_named(schedule)
    rules.check_that_a_twin_is_told(schedule)
    rules.check_that_the_others_end_with_one_model(schedule)
    assert all(isinstance(each.error, tw.RunError) for each in schedule.processes.values() if schedule.early_steps)


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_every_schedule_keeps_the_rules(files, first):
    for seed in range(first, first + BATCH):
        if seed % 3:
            tell(Schedule(seed, files, "relay"), seed, judge_relay)
        else:
            tell(Schedule(seed, files, tw.LocalRelay(lr=LR, local_steps=1, **RELAYED)), seed, rules.judge)


def test_a_message_that_waits_to_be_judged_holds_nobody_up(files):
    """In this story a wild site's later round comes before the one that its neighbour is waiting for."""
    tell(Schedule(293, files, "relay"), 293, judge_relay)


@pytest.mark.parametrize("seed", [457, 688, 1756])
def test_sites_that_restart_on_both_sides_of_a_mean_all_take_it(files, seed):
    tell(Schedule(seed, files, "relay"), seed, judge_relay)


class Marking(Schedule):
    """Each message adds 1 to an entry of its own, so a point shows how often it has had each."""

    def __init__(self, seed, files):
        schedule = self
        self.sent = 0
        self.most_applied = 0
        self.last_points = {}

        class Marker(tw.Method):
            def init(self, x, objective, network):
                return tw.State(x=x, shared=tw.RelayedPoint(network, "top-k:1", x))

            def step(self, s, t, objective, network):
                mark = torch.zeros_like(s.x)
                if t <= schedule.last_step - QUIET_STEPS:  # so that all marks arrive before the end
                    schedule.sent += 1
                    mark[0, 4 + schedule.sent] = 1
                s.shared.send(mark, rate=1.0)
                s.shared.pull(s.x)

        super().__init__(seed, files, Marker())
        self.story = self.pick.choice(["outages", "outages", "restart"]) if self.story != "start" else "start"
        self.mean_every = None

    def make_loop(self, site):
        model = Witness()
        model.x = torch.nn.Parameter(torch.zeros(MARKS, dtype=torch.float64))
        model.gradient = lambda agent: torch.zeros(MARKS, dtype=torch.float64)
        model.look = lambda: None
        return model, OptimizerLoop(self, model, site)

    def step(self, name, site, model, loop):
        super().step(name, site, model, loop)
        self.last_points[name] = model.x.detach()[4:].clone()
        self.most_applied = max(self.most_applied, self.last_points[name].max())

    def finish(self, name, site, model, loop):
        loop.optimizer.mean_model()


def judge_marks(schedule):
    assert schedule.most_applied <= 1, "a message was applied twice"
    for part in nx.connected_components(schedule.graph):
        if len(part) > 1 and (part - schedule.restarted or schedule.story == "restart"):
            assert [schedule.processes[name].error for name in part] == [None] * len(part)
            first, *others = (schedule.last_points[name] for name in part)
            assert all(first.equal(other) for other in others), "the shared points differ"
            assert first.sum() > 10


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_connected_sites_end_with_one_point_and_no_message_counts_twice(files, first):
    for seed in range(first, first + BATCH):
        tell(Marking(seed, files), seed, judge_marks)


def forget_the_record(patch):
    reset = MessageLog.reset
    patch.setattr(MessageLog, "reset", lambda log, old: reset(log, old and old.model_copy(update={"applied": []})))


def ignore_the_seals(patch):
    patch.setattr(Carrier, "_compare_seals", lambda carrier, link: None)


@pytest.mark.parametrize(("fault", "words"), [(forget_the_record, "applied twice"), (ignore_the_seals, "differ")])
def test_the_marks_catch_a_fault_that_is_put_in(files, monkeypatch, fault, words):
    fault(monkeypatch)

    def tell_all():
        for seed in range(200):
            tell(Marking(seed, files), seed, judge_marks)

    with pytest.raises(AssertionError, match=words):
        tell_all()
