"""Which agents' buffers, such as BatchNorm's statistics, are sound enough to go into a mean."""

import math
from collections.abc import Mapping
from statistics import median_low
from typing import TypeVar

from thinwire.errors import RunError
from thinwire.kernels.measure import length_of
from thinwire.transport.tensors import Tensors

WILD_VARIANCE = 10
"""A running variance this many times the usual one comes from values in other units, or from an outlier."""
WILD_RATIO = 100
"""For any other buffer, whose usual value may well be near zero."""
LEFT_OUT = "the buffers of %s are not finite, or are wild, and were left out of the mean"

Agent = TypeVar("Agent")
Lengths = Mapping[str, float]


def lengths_of(statistics: Tensors) -> dict[str, float]:
    """Counters have no length, as they may differ by any factor."""
    return {name: length_of(tensor) if tensor.is_floating_point() else 0.0 for name, tensor in statistics.items()}


def layers_left_out(lengths: Mapping[Agent, Lengths], refuse_wild: bool = True) -> dict[Agent, set[str]]:
    """Return, for each agent, the layers whose statistics are not finite there, or are wild beside the others'.

    A layer's statistics belong together, so one bad tensor takes the others along. A layer that is bad everywhere,
    such as a mask that holds infinities, is left out nowhere.
    """
    left_out: dict[Agent, set[str]] = {agent: set() for agent in lengths}
    for name in {name for each in lengths.values() for name in each}:
        known = {agent: each[name] for agent, each in lengths.items() if name in each}
        finite = [length for length in known.values() if math.isfinite(length)]
        if not finite and len(known) == len(lengths):
            continue
        is_comparable = refuse_wild and finite
        limit = _limit(name, median_low(finite)) if is_comparable else math.inf
        for agent, length in known.items():
            if length > limit or not math.isfinite(length):
                left_out[agent].add(layer_of(name))
    everywhere = set.intersection(*left_out.values())
    return {agent: layers - everywhere for agent, layers in left_out.items()}


def _limit(name: str, usual_length: float) -> float:
    if name.endswith("running_var"):
        return WILD_VARIANCE * usual_length
    return WILD_RATIO * max(usual_length, 1.0)


def finite_names(buffers: Tensors) -> set[str]:
    return {name for name, length in lengths_of(buffers).items() if math.isfinite(length)}


def require_still_finite(buffers: Tensors, once_finite: set[str]) -> None:
    """After a mean, refuse statistics that had gone bad at every site, so that none could be left out."""
    if lost := sorted((once_finite & buffers.keys()) - finite_names(buffers)):
        raise RunError(
            f"the weights are averaged, but {lost[0]!r} is not finite at any site, so the model is not usable yet. At "
            "each site, call that layer's reset_running_stats(), pass some clean batches through the model in train "
            "mode, and take the mean again"
        )


def running_mean_of(name: str) -> str:
    """Return the name of the running mean that goes with a running variance, or "" for any other buffer."""
    return name.removesuffix("running_var") + "running_mean" if name.endswith("running_var") else ""


def layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name
