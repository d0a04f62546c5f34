"""The six rules on the model, as a judge of what a `Schedule` saw. It knows nothing of how sites keep them."""

import itertools
import math

import networkx as nx
from sites.schedule import LR, STILL

import thinwire as tw

HARMLESS = 100
"""No healthy weight comes near this."""


def judge(schedule):
    check_that_steps_come_with_their_points(schedule)
    check_that_only_sound_models_travel(schedule)
    check_that_a_broken_site_stops_and_is_named(schedule)
    check_that_uneven_steps_are_refused(schedule)
    check_each_mean(schedule)
    check_that_a_twin_is_told(schedule)
    check_that_the_others_end_with_one_model(schedule)


def is_sound(look):
    return all(abs(value) < HARMLESS for value in look.x)


def check_that_steps_come_with_their_points(schedule):
    """The counter is exact, but for a step that was under way as the point was given. Gossip blurs the clock."""
    for name, step, look in schedule.seen.steps:
        assert look.had >= 0.9 * step - 2, f"rule 1: {name} is at step {step} with a point that has had {look.had}"
        if name not in schedule.poisoned:
            assert look.x[2] / LR >= 0.5 * step - 10, f"rule 1: {name}'s weights at step {step} are {look.x}"


def check_that_only_sound_models_travel(schedule):
    for name, step, look in schedule.seen.steps:
        if name not in schedule.poisoned:
            assert is_sound(look), f"rule 2: {name} has {look.x} at step {step}"
            assert math.isfinite(look.statistic), f"rule 2: {name} has a statistic of {look.statistic}"


def check_that_a_broken_site_stops_and_is_named(schedule):
    if schedule.story != "numbers" or not schedule.doomed or len(schedule.poisoned) > 1:
        return
    (name,) = schedule.doomed
    error = schedule.processes[name].error
    assert isinstance(error, tw.RunError), f"rule 3: {name} ended with {error!r}"
    assert "learning rate" in str(error), f"rule 3: {error}"
    told = {site for site, line in schedule.seen.logs if line.startswith(f"{name} has stopped")}
    assert told == set(schedule.names) - {name}, f"rule 3: only {told} were told of {name}"


def check_that_uneven_steps_are_refused(schedule):
    for name, early in schedule.early_steps.items():
        for process in schedule.processes.values():
            assert isinstance(process.error, tw.RunError), f"rule 4: {process.name} ended with {process.error!r}"
            assert f"step {schedule.last_step - early}" in str(process.error), f"rule 4: {process.error}"
        finish = next(finish for finish in reversed(schedule.seen.finishes) if finish.name == name)
        assert finish.after == finish.before, "rule 4: a model has changed"


def check_each_mean(schedule):
    """It is the mean of what the sites that it names brought to it, at one step."""
    for finish in schedule.seen.finishes:
        if not finish.sites:
            continue
        assert is_sound(finish.after), f"rule 3: {finish.name}'s mean is {finish.after.x}"
        assert finish.after.x[3] == STILL, "rule 5: a weight that is equal everywhere has changed"
        if len(schedule.poisoned & set(finish.sites)) <= len(finish.sites) / 2:
            assert finish.after.statistic == 1, f"rule 2: the mean's statistic is {finish.after.statistic}"
        assert any(is_mean_of(shares, finish, schedule) for shares in candidates(finish, schedule)), (
            f"rules 4 and 5: {finish.name} has no mean of {finish.sites} at one step"
        )


def candidates(finish, schedule):
    """Each way to pick one call from each of the named sites, all within a round and its lag."""
    tolerance = schedule.round_steps + schedule.lag
    calls = [[call for call in schedule.seen.finishes if call.name == name] for name in finish.sites]
    for first in calls[0]:
        near = [[call for call in each if abs(call.step - first.step) <= tolerance] for each in calls[1:]]
        yield from itertools.product([first], *near)


def is_mean_of(shares, finish, schedule):
    teacher = sum(share.before.teacher for share in shares) / len(shares)
    x = [sum(share.before.x[i] for share in shares) / len(shares) for i in range(4)]
    pairs = [(teacher, finish.after.teacher), *zip(x, finish.after.x, strict=True)]
    is_spoilt = schedule.poisoned & set(finish.sites)  # then its teacher may have been left out
    return all(math.isclose(want, got, abs_tol=1e-9) for want, got in pairs[1 if is_spoilt else 0 :])


def check_that_a_twin_is_told(schedule):
    if schedule.twin:
        assert "another process" in str(schedule.twin.error), f"rule 6: the twin ended with {schedule.twin.error!r}"


def check_that_the_others_end_with_one_model(schedule):
    """Sites that stay connected finish together, if one of them has had a sound model all along."""
    for name in schedule.graph:
        error = schedule.processes[name].error
        assert error is None or isinstance(error, tw.RunError), f"{name} crashed with {error!r}"
    if schedule.early_steps:
        return
    staying = schedule.graph.subgraph(set(schedule.graph) - schedule.doomed - schedule.struck_late)
    for part in nx.connected_components(staying):
        has_kept_a_model = part - schedule.restarted - schedule.poisoned or schedule.story == "restart"
        if len(part) == 1 or not has_kept_a_model:
            continue
        processes = [schedule.processes[name] for name in sorted(part)]
        errors = {process.name: process.error for process in processes if process.error}
        assert not errors, f"rules 3 and 5: {errors}"
        first, *others = (process.result for process in processes)
        assert is_sound(first.after), f"rule 3: the mean is {first.after.x}"
        for other in others:
            assert repr((other.after, other.sites)) == repr((first.after, first.sites)), "rule 5: the models differ"
        if first.sites and not schedule.struck_late:
            assert part - schedule.poisoned <= set(first.sites) <= part, f"rule 5: the mean is of {first.sites}"
