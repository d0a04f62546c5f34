"""Finds out what an optimizer does with a round, by trying one on small stand-ins of the same class and settings.

Two stand-ins start from different weights and get the same gradients. After two steps the first is given the second's
weights, as by a round. If it then goes on as the second does, the round has held. The user's optimizer is not touched.

Unlike a look at the real tensors, this also works where the weights start at zero, or where a loaded state has long
since left them.
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire.errors import InputError
from thinwire.frontends.kept_tensors import kept_tensors
from thinwire.frontends.point_copies import Findings, PointCopies
from thinwire.frontends.wrappers import parameters_of
from thinwire.kernels import random

WIDTH = 4
"""Of each axis of a stand-in's weights."""

WEIGHT = 10.0
GRADIENT = 0.01
"""The sizes of the made-up values. They lie far apart, so no moment looks like the weights, and no step leaves them."""

STEPS_BEFORE = 2
STEPS_AFTER = 10
STEPS_TO_TUNE = 30

STEPS_AT_REST = 100
"""Enough for slow weights to have their turn."""

UNDONE = 0.25
"""An optimizer that loses this share of a round, though its copies were moved along, is refused."""

HELD = 0.05
"""An optimizer that loses less than this share of a round, with its copies left alone, is not pulled by them."""


def rehearse(optimizer: Optimizer) -> Findings:
    """Return what the stand-ins show of this optimizer.

    Raises `InputError` if it would undo the rounds whatever we do.
    """
    findings = Findings()
    try:
        loss = _share_lost(optimizer, findings)
        if findings.copies and _share_lost(optimizer, Findings(), is_at_rest=True) < HELD:
            findings.passive = set(findings.copies)
        if findings.running_keys:
            findings.tunes_step_size = bool(_grown_settings(optimizer, turn=1) - _grown_settings(optimizer, turn=-1))
    except Exception:  # it needs arguments or gradients that we cannot make up, so only its real tensors can tell
        return Findings()
    if loss > UNDONE:
        raise InputError(
            f"{type(optimizer).__name__} computes the weights from its own state, in which Gossip finds no plain copy "
            "of them, so it would undo every round. Use an optimizer that steps from the present weights, or one that "
            "keeps its copy of each as a tensor of the same size"
        )
    return findings


def refuse_self_tuning(optimizer: Optimizer, findings: Findings, tracking: bool) -> None:
    """Refuse an optimizer that raises its own step size for as long as the gradients keep their direction.

    A site's own gradients do keep it, as the rounds take back the site's drift, so the step size would explode. One
    that measures how far the weights have really come, as Prodigy does, is safe unless tracking alters its gradients.
    """
    name = type(optimizer).__name__
    if not findings.tunes_step_size:
        return
    if not findings.passive:
        raise InputError(
            f"{name} estimates its step size from this site's gradients alone, and among sites that estimate "
            "explodes. Use an optimizer with a learning rate, or Prodigy with tracking=False"
        )
    if tracking:
        raise InputError(f"{name} estimates its own step size, which explodes under tracking. Set tracking=False")


def refuse_undoing_weights(optimizer: Optimizer) -> None:
    """Refuse an optimizer whose steps do not grow in proportion to the gradients, as Adam's do not.

    Without tracking, a site's weight acts only through that proportion.
    """
    try:
        growth = _distance_moved(optimizer, gradient=100.0) / _distance_moved(optimizer, gradient=10.0)
        is_proportional = 9 < growth < 11
    except Exception:  # we cannot build a stand-in, and so cannot vouch for it
        is_proportional = False
    if not is_proportional:
        raise InputError(
            f"weight scales this site's gradients, and without tracking {type(optimizer).__name__} would undo that. "
            "Leave tracking on, or use SGD"
        )


def _distance_moved(optimizer: Optimizer, gradient: float) -> float:
    with _leaving_no_trace(optimizer):
        stand_in = _StandIn(optimizer, Findings(), seed=0)
        stand_in.set_learning_rates(1.0)  # the user's may be too small to move weights in half precision
        start = [weight.detach().clone() for weight in stand_in.weights]
        stand_in.run(STEPS_BEFORE, gradient)
    return _distance(stand_in.weights, start)


def _grown_settings(optimizer: Optimizer, turn: int) -> set[str]:
    """Return the settings of a group that grow tenfold if each gradient is `turn` times the last."""
    with _leaving_no_trace(optimizer):
        stand_in = _StandIn(optimizer, Findings(), seed=0)
        for step in range(STEPS_TO_TUNE):
            stand_in.run(1, GRADIENT * turn**step)
    numbers = {key: value for key, value in stand_in.first_settings.items() if isinstance(value, float)}
    return {key for key, first in numbers.items() if 0 < 10 * first < stand_in.settings[key]}


def _share_lost(optimizer: Optimizer, findings: Findings, is_at_rest: bool = False) -> float:
    """Try a round, and return the share of it that is gone some steps later. Adds what it sees to `findings`.

    At rest, the round leaves the copies alone and the later gradients are zero, so only a copy can pull it back.
    """
    steps_after = STEPS_AT_REST if is_at_rest else STEPS_AFTER
    later_gradient = 0.0 if is_at_rest else GRADIENT
    with _leaving_no_trace(optimizer):
        leader = _StandIn(optimizer, Findings(), seed=0)
        leader.run(STEPS_BEFORE, GRADIENT)
        halfway = [weight.detach().clone() for weight in leader.weights]
        leader.run(steps_after, later_gradient)
    with _leaving_no_trace(optimizer):
        follower = _StandIn(optimizer, findings, seed=1)
        follower.run(STEPS_BEFORE, GRADIENT)
        change = _distance(follower.weights, halfway)
        with nullcontext() if is_at_rest else follower.copies.carrying():
            for weight, value in zip(follower.weights, halfway, strict=True):
                weight.detach().copy_(value)
        follower.run(steps_after, later_gradient)
        follower.report()
    if change < 0.01:  # it has forgotten where it started, as it would forget a round
        return 1.0
    return _distance(follower.weights, leader.weights) / change


class _StandIn:
    """An optimizer like the user's, on a few made-up weights."""

    def __init__(self, original: Optimizer, findings: Findings, seed: int) -> None:
        draws = torch.Generator().manual_seed(seed)
        groups = [_small_group(group, draws) for group in original.param_groups]
        parameters = groups if len(groups) > 1 else groups[0]["params"]  # not every class takes groups
        self._optimizer = type(original)(parameters, **_arguments(original))
        if len(groups) == 1:
            self._optimizer.param_groups[0].update(groups[0])
        self._is_lazy = not any(self._optimizer.state.values())
        if callable(train := getattr(self._optimizer, "train", None)):  # some refuse to step before that
            train()
        self.first_settings = self.settings
        self.weights = parameters_of(self._optimizer)
        self.copies = PointCopies(self._optimizer, findings)

    @property
    def settings(self) -> dict[str, Any]:
        """Those of the first group."""
        return _settings(self._optimizer.param_groups[0])

    def set_learning_rates(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr

    def run(self, steps: int, gradient: float) -> None:
        """Take steps down a plane, whose slopes are up to `gradient`."""
        closure = inspect.signature(self._optimizer.step).parameters.get("closure")
        needs_closure = closure is not None and closure.default is closure.empty
        for _ in range(steps):
            for weight in self.weights:
                weight.grad = gradient * torch.linspace(1, 0.1, weight.numel()).view(weight.shape).to(weight)
            self.copies.before_step()
            if needs_closure:
                self._optimizer.step(lambda: 0.0)
            else:
                self._optimizer.step()
            self.copies.after_step()

    def report(self) -> None:
        """Add to the findings what else the steps have shown."""
        findings = self.copies.findings
        tensors = [(name, kept) for name, pairs in kept_tensors([self._optimizer]).items() for _, kept in pairs]
        for weight in self.weights:  # a factor or a counter has the size of some weights, though not of ours
            tensors += [(f"state.{key}", value) for key, value in self._optimizer.state[weight].items()]
        in_use = {name for name, value in tensors if isinstance(value, Tensor) and value.any()}
        findings.others = in_use - findings.copies  # zeros may be waiting for a later copy
        if self._is_lazy:
            findings.lazy_state = {key for weight in self.weights for key in self._optimizer.state[weight]}
        findings.running_keys = {key for key, value in self.settings.items() if value != self.first_settings.get(key)}


def _small_group(group: dict[str, Any], draws: torch.Generator) -> dict[str, Any]:
    """Return a group with the same settings, and one small weight for each kind that the real group has."""
    kinds = dict.fromkeys((weight.dim(), weight.dtype, weight.device) for weight in group["params"])
    values = [torch.randn([WIDTH] * axes, generator=draws).to(device, dtype) for axes, dtype, device in kinds]
    small = _settings(group) | {"params": [nn.Parameter(WEIGHT * value) for value in values]}
    if "initial_lr" in small:  # a scheduler's warm-up may have set lr to zero
        small["lr"] = small["initial_lr"]
    if "weight_decay" in small:  # which would mix the weights into the moments
        small["weight_decay"] = 0.0
    if "maximize" in small:  # which would lead the weights towards the positive moments
        small["maximize"] = False
    return small


def _arguments(optimizer: Optimizer) -> dict[str, Any]:
    """Return the constructor's arguments after the parameters, as far as the defaults and attributes tell them."""
    known = _settings(vars(optimizer)) | _settings(optimizer.defaults)
    names = list(inspect.signature(type(optimizer)).parameters)[1:]
    return {name: known[name] for name in names if name in known}


def _settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return the plain values among these, which a stand-in can share with the original."""
    numbers = {key: float(value) for key, value in values.items() if isinstance(value, Tensor) and value.dim() == 0}
    return numbers | {key: value for key, value in values.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | torch.dtype | None)


def _distance(ours: list[Tensor], theirs: list[Tensor]) -> float:
    pairs = zip(ours, theirs, strict=True)
    return sum(float((one.detach().double() - other.detach()).square().sum()) for one, other in pairs) ** 0.5


@contextmanager
def _leaving_no_trace(optimizer: Optimizer) -> Iterator[None]:
    """Show no warnings, and put the random generators back. So both stand-ins also draw the same numbers."""
    generators = random.global_generators(parameters_of(optimizer)[0].device)
    states = [generator.get_state() for generator in generators]
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
