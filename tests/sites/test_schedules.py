"""Seeded stories of faults, held to the six rules. `THINWIRE_SCHEDULES=2000` tells more of them.

The seeds 2889 and 3358 break rule 2, by a limit that `docs/mistakes.md` states: sites that restart with no state take a
neighbour's statistics.
"""

import pytest
from sites.rules import judge
from sites.schedule import Schedule, write_graphs
from sites.world import SCHEDULES

from thinwire.exchange.soundness import Reading
from thinwire.sites.membership import Membership

pytestmark = pytest.mark.slow

BATCH = 50


@pytest.fixture
def files(tmp_path):
    return write_graphs(tmp_path)


def tell(seed, files):
    with pytest.MonkeyPatch.context() as monkeypatch:
        try:
            judge(Schedule(seed, files).run(monkeypatch))
        except AssertionError as error:
            error.add_note(f"with the seed {seed}")
            raise


@pytest.mark.parametrize("first", range(0, SCHEDULES, BATCH))
def test_every_schedule_keeps_the_rules(files, first):
    for seed in range(first, first + BATCH):
        tell(seed, files)


def test_a_point_that_is_handed_on_past_a_mean_does_not_call_it_off(files):
    """In this story one site waits at step 312, and three that restart take the point from each other, up to 314."""
    tell(1122, files)


def skip_ahead_with_any_point(patch):
    patch.setattr(Membership, "_is_outdated_by", lambda self, neighbour: False)
    patch.setattr(Membership, "_may_skip_to", lambda self, step: True)


def accept_wild_rounds(patch):
    patch.setattr(Reading, "is_wild_to", lambda self, other: False)


def average_all_statistics(patch):
    patch.setattr("thinwire.sites.shares.layers_left_out", lambda lengths, _: dict.fromkeys(lengths, ()))


def average_over_any_steps(patch):
    patch.setattr(Membership, "_call_off_if_uneven", lambda self: False)


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        (skip_ahead_with_any_point, "rule 1"),
        (accept_wild_rounds, "rule 2"),
        (average_all_statistics, "rule 2: the mean's statistic"),
        (average_over_any_steps, "rule 4"),
    ],
)
def test_the_schedules_catch_a_fault_that_is_put_in(files, monkeypatch, fault, rule):
    def complaints():
        for seed in range(400):
            try:
                tell(seed, files)
            except AssertionError as error:
                yield str(error)

    fault(monkeypatch)
    assert any(complaint.startswith(rule) for complaint in complaints())
