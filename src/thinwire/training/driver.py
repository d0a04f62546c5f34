"""The life of one method on one model: start, step, rejoin, mean, and going back to a saved state.

`run`, `tune`, `Optimizer` and `Gossip` all train through a `Driver`. It stands between two objects:

- a `Part`, which the front end supplies, holds the model and does the method's work;
- a `Team` deals with the other processes or sites.

The front end does the set-up with the team, as `frontends/__init__.py` lists it. From then on the driver knows the
order in which the two are called. It counts the part's steps, gives it a network at each start, and carries the byte
counts over from one start to the next.
"""

from collections.abc import Mapping
from typing import Any

import torch

from thinwire.errors import InputError
from thinwire.exchange.soundness import Extremes, is_bounded
from thinwire.exchange.traffic import NOTHING_SENT
from thinwire.teams.part import Part
from thinwire.teams.sums import Sums
from thinwire.teams.team import IsStopped, Mean, Team, never
from thinwire.transport.tensors import Tensors


class Driver:
    """Trains a part on a team. Make it once the set-up is over, and call it alike at every member, without autograd.

    **A site rejoins** when it has come late, has fallen behind or has broken. That can happen in any call that waits
    for the team. The team then moves `step` and calls `_rejoin` with a neighbour's model. The method starts afresh
    there, before its next step.

    Args:
        is_stopped: ends any wait for other sites once it returns True.
    """

    def __init__(self, team: Team, part: Part, is_stopped: IsStopped = never) -> None:
        self._team = team
        self._part = part
        self._is_stopped = is_stopped
        self._earlier_counts: Mapping[str, int] = NOTHING_SENT
        """What had been sent when the method last stopped."""
        team.add_part(part, self._rejoin)

    @property
    def step(self) -> int:
        """The steps that are done. At a site it jumps ahead in a rejoin."""
        return self._part.step

    @property
    def is_started(self) -> bool:
        return self._part.network is not None

    @property
    def counts(self) -> Mapping[str, int]:
        """The "rounds", "bytes" and "bytes_down" of this process, over all of the method's starts."""
        network = self._part.network
        return network.traffic.counts() if network else self._earlier_counts

    # Starting

    def open_links(self) -> None:
        """Open a site's links, unless that is done. Until then the user may load other weights, or a state."""
        self._team.open_links(self._is_stopped)

    def start(self) -> None:
        """Start the method at the present weights, on a new network, unless it is running."""
        if self.is_started:
            return
        network = self._team.network(self._part.plan(), self._part.number)
        network.traffic.count_on_from(self._earlier_counts)
        self._part.start(network)
        self._part.network = network

    def stop(self, counts: Mapping[str, int] | None = None) -> None:
        """Drop the method's state. The next start goes on counting from `counts`, or from where this one ends."""
        self._earlier_counts = self.counts if counts is None else counts
        self._part.network = None
        self._part.stop()

    # Stepping

    def take_step(self) -> None:
        self.begin_step()
        self.end_step()

    def begin_step(self) -> None:
        """Make sure that the links are open and the method has started. A user's optimizer may then take its step."""
        self.open_links()
        if self.is_started:
            return
        if self._part.is_in_own_loop:
            with self._part.editing_weights():
                self._team.require_equal_start(self._part)
        self.start()

    def end_step(self) -> None:
        """Do the method's work for this step, count the step, and keep up with the others."""
        part = self._part
        part.advance(part.step + 1)
        part.step += 1
        self._team.keep_up(part, self._is_stopped)

    # Rejoining

    def mend_if_broken(self) -> None:
        """Rejoin now if our weights have run away since the last round, before they are measured or saved."""
        gauge = self._team.gauge
        if gauge and not is_bounded(weights := self._part.weights().values()):
            gauge.note_point(weights, self._part.number)
            self._team.keep_up(self._part, self._is_stopped)

    @torch.no_grad()
    def _rejoin(self, tensors: Tensors, had_broken: bool) -> None:
        """Go on from a neighbour's model. The method's state belongs to our old one, so it is dropped."""
        self.stop()
        self._part.load(tensors, had_broken)

    # The mean, and sums

    def mean(self) -> Mean:
        """Return the mean of the part over the team. Our own model stays as it is, unless it has to rejoin."""
        self.open_links()
        return self._team.mean(self._part, self._is_stopped)

    def pool(self, tensors: Tensors) -> Sums:
        """Return the sums of some tensors over the team."""
        self.open_links()
        return self._team.pool(tensors)

    # Saving and resuming

    def require_one_step(self, step: int, whose: str) -> None:
        """Refuse to load a state of this step unless all who step together with us do the same."""
        steps = set(self._team.in_step.gather(step))
        if len(steps) > 1:
            raise InputError(f"the {whose}' states are from the steps {sorted(steps)}. All must load the same step")

    def go_back_to(self, step: int, history: Mapping[str, Any] | None) -> None:
        """Return to a saved step, with the team's `history` from then. The front end loads the rest."""
        self._part.step = step
        if self._team.gauge:
            self._team.gauge.restart(Extremes())
        self._team.go_back_to(self._part, history)
