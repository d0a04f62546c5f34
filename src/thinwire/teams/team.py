"""The protocol through which training deals with the other processes or sites."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

from torch import nn

from thinwire.exchange.network import Network, NetworkPlan
from thinwire.exchange.soundness import Gauge
from thinwire.graphs.graph import Graph
from thinwire.teams.groups import SiteGroup
from thinwire.teams.part import Part
from thinwire.teams.sums import Sums
from thinwire.transport.collectives import Collectives
from thinwire.transport.tensors import Tensors

Rejoin = Callable[[Tensors, bool], None]
"""Gives a part a neighbour's tensors. It is also told whether the part's own model had broken."""
IsStopped = Callable[[], bool]
"""Says whether the user has asked to stop, which ends a wait for other sites."""


def never() -> bool:
    """Return False. This is the `IsStopped` of a wait that no signal ends."""
    return False


class Mean(NamedTuple):
    """The mean of one part over a team."""

    tensors: Tensors
    """New tensors: the weights as `Part.weights` names them, the buffers, and the frozen tensors that have changed."""
    sites: list[str]
    """The names of those whose weights are in it."""


class Team(Protocol):
    """The processes or sites that train one model, as one of them sees them. Every member makes each call.

    Three sets of members can take part in a collective such as `gather`. In a cluster, all three are the same.
    """

    @property
    def everyone(self) -> Collectives:
        """All who start the run. Use these only to set up, before `add_part`.

        A site that comes later gets the values that the founders gave, without its own.
        """

    @property
    def in_step(self) -> Collectives:
        """Those who take every step together with us. A site is alone in that, unless the sites are in lockstep."""

    @property
    def reporters(self) -> Collectives:
        """Those who share metrics, checkpoints and a results folder with us. A site keeps its own."""

    @property
    def name(self) -> str:
        """What messages call this member."""

    @property
    def group(self) -> SiteGroup:
        """The ranks that make up our site."""

    @property
    def graph(self) -> Graph | None:
        """The links, if the team brings its own, as a sites file does."""

    @property
    def gauge(self) -> Gauge | None:
        """Measures whether our model is sound, if the team checks that."""

    @property
    def is_founder(self) -> bool:
        """Whether we were there at the start, and so need nobody's model to begin with."""

    @property
    def is_in_lockstep(self) -> bool:
        """Whether all wait for each other at every step, and all stop if one is lost."""

    @property
    def has_point(self) -> bool:
        """Whether our model is fit to be saved. It is not while it is broken, or while we wait for a first one."""

    @property
    def links(self) -> list[str] | None:
        """The neighbours to which a real link is open. A cluster has no such links, and nor has a site alone."""

    # Setting up

    def require_alike(self, settings: dict[str, Any]) -> None:
        """Raise an `InputError` at all members unless they give the same settings, as JSON."""

    def start_alike(self, module: nn.Module, foreign: Collection[str] = ()) -> None:
        """Give the module the first member's weights and buffers, except for the `foreign` parameters."""

    def link_to_server(self, parameters: int) -> None:
        """Get ready for a method with a server, which is the first member. That implies `lock_step`."""

    def lock_step(self, parameters: int) -> None:
        """Get ready for a method that needs every member at every step. `parameters` is the model's size."""

    def network(self, plan: NetworkPlan, part: int = 0) -> Network:
        """Return a new network over this team, for the part with that number."""

    def add_part(self, part: Part, rejoin: Rejoin) -> None:
        """End the set-up, with a part of the model to train. The team sets its number and its step."""

    def join(self) -> None:
        """Take a neighbour's model and step now, if we have come late.

        A front end for a user's loop calls this, so that the model and `site.step` are right before the loop begins. A
        `Run` has no need to, as it catches up in `open_links`.
        """

    # Training

    def open_links(self, is_stopped: IsStopped = never) -> None:
        """Open the links, unless that is done. The parts must hold what they are to start from, and may rejoin."""

    def require_equal_start(self, part: Part) -> None:
        """Deal with weights that the user has changed at some members only, between the set-up and the first step."""

    def keep_up(self, part: Part, is_stopped: IsStopped = never) -> None:
        """Tell the others that a part has taken a step. It may then have to rejoin. A site with no link waits here."""

    def mean(self, part: Part, is_stopped: IsStopped = never) -> Mean:
        """Return a part's mean over all members in reach, who must be at the same step."""

    def pool(self, tensors: Tensors) -> Sums:
        """Return the sums of some tensors over all members in reach, who must be at the same step."""

    # Saving

    def history(self) -> dict[str, Any] | None:
        """Return what must be saved with our model, beside its step."""

    def shared_facts(self) -> list[Any] | None:
        """Return all that `everyone` has gathered, if a member can resume from that without the others."""

    def go_back_to(self, part: Part, history: Mapping[str, Any] | None) -> None:
        """Take note that a part is loading a saved state, whose step it already has."""
