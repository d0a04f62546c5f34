"""An optimizer's own copies of the weights, and how they are kept in step when something else changes the weights.

Master weights, schedule-free's `z`, Lookahead's slow weights and MADGRAD's `x0` are such copies. The optimizer computes
the next weights from them, so it would undo a round that changed the weights alone. A copy is known by its values: it
lies close to the weights, as no moment of the gradients does. `rehearsal.py` finds out beforehand what it can.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from thinwire.frontends.kept_tensors import Pair, kept_tensors, sample
from thinwire.frontends.wrappers import innermost, layers_of, parameters_of, wrappers_now_stepping

CLOSE = 0.25
"""A copy's distance from the weights is at some time below this share of their length."""

WATCHED_STEPS = 32
"""Copies are looked for in each of the first so many steps, and later only before we change the weights."""


@dataclass
class Findings:
    """What is known of an optimizer. Its tensors go by the names that `kept_tensors` gives them."""

    copies: set[str] = field(default_factory=set)
    """The copies of the weights."""
    moving: set[str] = field(default_factory=set)
    """The copies that move as the optimizer steps. The others mark where it began."""
    passive: set[str] = field(default_factory=set)
    """The copies that do not pull a round back. See `PointCopies.carrying_a_round`."""
    others: set[str] = field(default_factory=set)
    """The tensors that are certainly no copies."""
    lazy_state: set[str] = field(default_factory=set)
    """The keys of a parameter's state, if the optimizer makes them all in its first step."""
    running_keys: set[str] = field(default_factory=set)
    """The keys of a group that the optimizer itself changes, such as Prodigy's estimate `d`."""
    tunes_step_size: bool = False
    """Whether one of those grows for as long as the gradients keep their direction."""


class PointCopies:
    """Keeps an optimizer's copies in step with the weights. Change those only inside `with copies.carrying():`."""

    def __init__(self, optimizer: Any, findings: Findings) -> None:
        self.findings = findings
        self._layers = layers_of(optimizer)
        self._steps = 0
        self._is_carrying = False
        self._last_seen: dict[str, tuple[int, Tensor]] = {}
        """The address and a sample of each copy, during the watched steps."""
        self._moved_by_wrapper: set[str] = set()
        """The copies that moved between the last two steps of the innermost optimizer."""
        self._before_start: list[tuple[Tensor, int, Tensor]] = []
        """Each copy that the start has changed, with its version since, and its values before."""

    def carrying(self) -> AbstractContextManager[None]:
        """Add to each copy whatever the block adds to the weights. Blocks may nest, but the optimizer must not step."""
        return self._carrying(sparing=set())

    def carrying_a_round(self) -> AbstractContextManager[None]:
        """Work as `carrying` does, for a round at the end of a step.

        Copies that do not pull the round back are left out.

        Where data differs, each round cancels a site's own drift. ASGD's average and Prodigy's start only measure the
        weights' path, and a wrapper that updates its copy after every step takes up the round by itself. Moved along
        as well, they would drift away without end.
        """
        return self._carrying(sparing=self.findings.passive)

    @contextmanager
    def carrying_the_start(self) -> Iterator[None]:
        """Work as `carrying` does, but let `take_back_the_start` undo it until the first step."""
        self._find_copies()
        copies = [copy for _, copy in self._pairs(self.findings.copies)]
        before = [copy.to("cpu", copy=True) for copy in copies]
        with self.carrying():
            yield
        self._before_start = [(copy, copy._version, values) for copy, values in zip(copies, before, strict=True)]

    def take_back_the_start(self) -> None:
        """Call this when saved weights are loaded. A state that the optimizer had loaded first belongs to those."""
        untouched = [(copy, values) for copy, version, values in self._before_start if copy._version == version]
        for copy, values in untouched:
            copy.copy_(values)
        self._before_start = []
        self._note_copies()

    def before_step(self) -> None:
        """Watch the first steps, in which copies are made, and are closest to the weights."""
        if not self._steps:
            self._before_start = []
            for wrapper in wrappers_now_stepping(innermost(self._layers[0])):
                if all(wrapper is not layer for layer in self._layers):
                    self._layers.append(wrapper)
        self._steps += 1
        if self._steps <= WATCHED_STEPS:
            self._find_copies()
            moved = self._note_copies()
            self.findings.moving |= moved
            self.findings.passive |= moved & self._moved_by_wrapper
            self._moved_by_wrapper = moved

    def after_step(self) -> None:
        """Call this before the step's round."""
        if self._steps <= WATCHED_STEPS:
            self._find_copies()
            self.findings.moving |= self._note_copies()

    def settle(self) -> None:
        """Put the moving copies at the weights, once those are the mean model.

        Sites would else part again as soon as they turn to their copies, as schedule-free's `eval()` does.
        """
        self._put_at_weights(self.findings.moving)

    def reset_optimizer(self) -> None:
        """Let the optimizer begin anew from the present weights, with nothing left of a model that broke.

        Call it after the weights have been replaced, outside `carrying`. Settings such as `lr` stay.
        """
        for layer in self._layers:
            for weight in parameters_of(layer):
                self._clear(getattr(layer, "state", {}).get(weight, {}))
        for group in self._layers[0].param_groups:
            defaults = innermost(self._layers[0]).defaults
            group.update({key: defaults[key] for key in self.findings.running_keys if key in defaults})
        for pairs in kept_tensors(self._layers).values():
            for _, kept in pairs:
                kept.nan_to_num_(0.0, 0.0, 0.0)
        self._put_at_weights(self.findings.copies)

    @contextmanager
    def _carrying(self, sparing: set[str]) -> Iterator[None]:
        """Meanwhile a copy holds its difference from the weights, so this needs no memory."""
        if self._is_carrying:
            yield
            return
        self._find_copies()
        pairs = self._pairs(self.findings.copies - sparing)
        for weight, copy in pairs:
            copy.sub_(weight.detach().to(copy.device))
        self._is_carrying = True
        try:
            yield
        finally:
            self._is_carrying = False
            for weight, copy in pairs:
                copy.add_(weight.detach().to(copy.device))
            self._note_copies()

    def _clear(self, state: dict[str, Any]) -> None:
        """Empty a parameter's state if the optimizer will make it again, and else fill it with zeros."""
        if state.keys() <= self.findings.lazy_state:
            state.clear()
        weights = {weight.data_ptr() for weight in parameters_of(self._layers[0])} if state else set()
        for value in state.values():
            if isinstance(value, Tensor) and value.is_floating_point() and value.data_ptr() not in weights:
                value.detach().zero_()

    def _put_at_weights(self, names: set[str]) -> None:
        for weight, copy in self._pairs(names):
            copy.copy_(weight.detach())
        self._note_copies()

    def _pairs(self, names: set[str]) -> list[Pair]:
        """Look up each copy with its weight.

        That is done each time, as an optimizer replaces its tensors when it loads a state.
        """
        kept = kept_tensors(self._layers) if names else {}
        return [pair for name in names for pair in kept.get(name, [])]

    def _find_copies(self) -> None:
        """Take each tensor that is not known yet for a copy, if it is now close to its weight."""
        for name, pairs in kept_tensors(self._layers).items():
            if name not in self.findings.copies | self.findings.others:
                values = _samples([pair.kept for pair in pairs])
                weights = _samples([pair.weight for pair in pairs])
                if (values - weights).norm() < CLOSE * weights.norm():
                    self.findings.copies.add(name)

    def _note_copies(self) -> set[str]:
        """Remember the copies as they are, and return those that have moved since the last call.

        A copy at a new address has not moved: it was loaded.
        """
        moved: set[str] = set()
        if self._steps > WATCHED_STEPS:
            return moved
        for name in self.findings.copies:
            if copies := [pair.kept for pair in self._pairs({name})]:
                address = copies[0].data_ptr()
                values = _samples(copies)
                last_address, last_values = self._last_seen.get(name, (None, values))
                if address == last_address and values.shape == last_values.shape and not values.equal(last_values):
                    moved.add(name)
                self._last_seen[name] = (address, values)
        return moved


def _samples(tensors: list[Tensor]) -> Tensor:
    return torch.cat([sample(tensor).double() for tensor in tensors])
