"""What the `state_dict` of an `Optimizer` and of a `Gossip` holds. Users write these to disk themselves.

Both have only tensors and plain values, so `torch.load` reads them with `weights_only=True`.
"""

from typing import Any, TypedDict, cast

from torch import Tensor

from thinwire.errors import InputError
from thinwire.store.migrations.headers import upgrade_gossip_state, upgrade_optimizer_state

OPTIMIZER_FORMAT = 3
GOSSIP_FORMAT = 2
"""Raise this if `exchange/buckets.py` cuts the model otherwise, as a state is saved bucket by bucket."""


class LoopState(TypedDict):
    """What both kinds have."""

    format: int
    step: int
    history: dict[str, Any] | None
    """At a site, what the team needs in order to judge this model against the neighbours'."""
    settings: str
    """As JSON. A state is refused under other settings."""
    automatic: dict[str, Any] | None
    """The values that the automatic settings took. An `Optimizer`'s format 1 did not record them."""


class OptimizerState(LoopState):
    """It stands under the key "thinwire", beside PyTorch's own keys."""

    rank: int
    bytes_sent: int
    state: dict[str, Any] | None
    """The method's, by dotted names. None if it has not started."""
    links: dict[str, Any]
    """At a site, its ends of the links and its debts."""


class GossipState(LoopState):
    site: int
    model: dict[str, Tensor]
    """The trained weights and the buffers."""
    tracker: dict[str, list[Tensor]]
    """The method's "c" and "a", each with a tensor for every trained parameter."""
    rounds: dict[str, Any] | None
    """The "links" and each of the "buckets". None before the first step, and at a rank that holds no links."""


def read_optimizer_state(state_dict: dict[str, Any]) -> OptimizerState:
    saved = state_dict.get("thinwire", {})
    if not 1 <= saved.get("format", 0) <= OPTIMIZER_FORMAT:
        raise InputError("this state was saved by another optimizer, or by a newer thinwire")
    return cast(OptimizerState, upgrade_optimizer_state(saved))


def read_gossip_state(saved: dict[str, Any]) -> GossipState:
    if not 1 <= saved.get("format", 0) <= GOSSIP_FORMAT or "site" not in saved:
        raise InputError("this state was not saved by a Gossip or a Relay, or by one of a newer thinwire")
    return cast(GossipState, upgrade_gossip_state(saved))
