"""Who trains with whom: opening links, catching up, breaking, leaving, and the mean. A state machine with no I/O.

            join                 begin                          reach                  average
    JOINING <----> SETTING_UP ---------> STARTING ---> CATCHING_UP <----> TRAINING <-----------> AVERAGING
                       ^                                   |                                         ^
                       | start_from, in any phase          +----- a mean that it must relay ---------+

An arrow's label is the input that takes it away from SETTING_UP or TRAINING. The other phases end by themselves:

| Phase | The site | It ends when |
|---|---|---|
| SETTING_UP | agrees on facts, or loads a state | the front end calls `join` or `begin` |
| JOINING | has come late, and needs a point before its user's loop starts | it has one |
| STARTING | waits for those that start with it, so that no round is left out | they have links, or time is up |
| CATCHING_UP | stands between two steps, and may take a point | it is up to date, and not alone |
| TRAINING | takes a step | the front end says that it has reached the next |
| AVERAGING | waits for a mean | the result comes, or the mean is called off |

The public methods are the inputs: what the front end did, and what came from a neighbour. `advance` then draws all
conclusions, and appends to `actions` what is to be sent. Sites never command each other. Each tells its neighbours its
`Status`, and decides from theirs.

A *point* is a model's trained weights. The rules that this keeps:

1. **A step comes with its point.** A site that is behind takes a neighbour's point and step. It skips ahead with its
   own point only if that has had nine tenths of those steps. Its status then makes those behind it do the same.
2. **Only a sound model travels.** A neighbour whose round is unsound is *accused*, and gives no point until it has
   taken ours. `exchange.soundness` has the test.
3. **A site that fails that test harms only itself.** It takes a point and tries again. After three tries it stops, and
   all are told. But if some neighbour accepts its rounds, it only *stays apart* from those that do not.
4. **A mean is over models of one step.** If a site trains on for more than a round and its lag after another has come
   to the mean, that is called off, with an error at every site.
5. **After a mean all hold one model.** A site that is broken, or has come too late, has no share in it. It still
   relays the others' shares, and takes the result as its point.

A sixth rule, that one process is one site, is kept by `connections.py`.

No cycle of sites can wait on each other. All come to the same `send`s between two waits, though a sharded site may take
them in another order. A site's *position* is the last that it has come to, as a pair: the step, and the number of the
`send` within it. A site waits only for a neighbour whose position is before its own, and tells its own first.
"""

import math
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from thinwire.errors import LostError, RunError
from thinwire.exchange.gauged import UnsoundError
from thinwire.exchange.soundness import (
    HOW_TO_ALLOW,
    LIKELY_CAUSES,
    NOT_FINITE,
    WILD,
    Extremes,
    Gauge,
    Reading,
)
from thinwire.exchange.statistics import layer_of, layers_left_out, lengths_of
from thinwire.link_events import FINISHED
from thinwire.sites.actions import Action, HangUp, Report, Send
from thinwire.sites.averaging import Averaging, Result
from thinwire.sites.frames import BadFrameError, Kind
from thinwire.sites.messages import (
    MOST_ARRIVALS,
    AskPoint,
    Claim,
    Mean,
    Offer,
    PointFacts,
    Position,
    RelayRecord,
    RoundHeader,
    Status,
    Stopped,
    Sum,
    Uneven,
    Waiting,
    printable,
    with_tensors,
)
from thinwire.sites.model import SiteModel, of_first_parts
from thinwire.sites.neighbour import Link, Neighbour, Told
from thinwire.sites.relay.log import MessageLog
from thinwire.sites.shares import Share
from thinwire.transport import spool
from thinwire.transport.tensors import Tensors, for_travel

TRIES = 3
ROUNDS_TO_FORGIVE = 100
"""After this many sound rounds a site has all its tries again."""
SLACK = 5
"""The steps by which a site may trail a neighbour, beyond what `lag` explains."""
BEATS = 4
"""Statuses in the time of a neighbour's `timeout`, if nothing else is sent to it."""
STEP_PAUSE = 0.1
"""The seconds between two statuses that differ only in the step."""
MOST_STREAMS = 2**14


class Phase(Enum):
    SETTING_UP = auto()
    JOINING = auto()
    STARTING = auto()
    CATCHING_UP = auto()
    TRAINING = auto()
    AVERAGING = auto()


class PointSource(Enum):
    """Where our point has come from."""

    NOWHERE = auto()
    """We have none: this site has come late, or its own has broken."""
    GIVEN = auto()
    """It is the starting point, or a saved one."""
    TAKEN = auto()
    TRAINED = auto()


@dataclass(frozen=True)
class Rules:
    """A site's settings, as far as they concern its membership."""

    name: str
    agent: int
    lag: int
    timeout: float
    patience: float


class Taken(NamedTuple):
    """A neighbour's model, which the front end has yet to load."""

    tensors: Tensors
    had_broken: bool


class Membership:
    """One site's state. `why_absent` words the reasons for which neighbours are not connected."""

    def __init__(self, rules: Rules, model: SiteModel, gauge: Gauge, why_absent: Callable[[], str]) -> None:
        self._rules = rules
        self._model = model
        self._gauge = gauge
        self._why_absent = why_absent
        self.process = f"{rules.name}-{secrets.token_hex(4)}"
        self.actions: list[Action] = []
        self.phase = Phase.SETTING_UP
        self._now = 0.0
        self._run: str | None = None
        self._is_in_lockstep = False
        self._failure: RunError | None = None

        # The neighbours
        self.neighbours: dict[str, Neighbour] = {}
        """Those that are connected, and have told us their status."""
        self._connected: list[str] = []
        self._ever_connected: set[str] = set()
        self._told: dict[str, Told] = {}
        self._accused: set[str] = set()
        self._stopped: dict[str, Stopped] = {}

        # Our point
        self.step = 0
        self._trained = 0
        """How many of the steps our point has had."""
        self.position: Position = (0, 0)
        self._origin = PointSource.NOWHERE
        self._taken: Taken | None = None
        self._arrivals: tuple[int, ...] = ()
        """The steps, since the last mean, that we or those whom we have followed reached by a jump or by loading."""
        self.came_to = 0
        """The last step to which we came without training."""
        self.relayed = MessageLog(self.process)
        """The relayed messages that belong to our point."""
        self._fault = ""
        """Why our point is broken, while it is."""
        self._yardsticks: dict[str, Reading] = {}
        """Each neighbour's last sound reading. By these we judge our own point before we give it."""
        self._last_fault = ""
        self._breaks = 0
        self._broke_at = 0
        self._had_hope_at = 0.0

        # Starting and catching up
        self._copies: Mapping[str, str] = {}
        self._awaited: set[str] = set()
        self._wait_for_absent = 0.0
        self._donor: Neighbour | None = None
        self._waiting_since = 0.0
        self._has_missed_round = False

        self._averaging = Averaging(rules.name, self.process, model, self.actions)

    @property
    def links(self) -> list[Link]:
        """In the order of the agents, so that sums round alike in every run."""
        return sorted((each.link for each in self.neighbours.values() if each.link), key=lambda link: link.agent)

    @property
    def is_waiting(self) -> bool:
        return self.phase not in (Phase.SETTING_UP, Phase.TRAINING)

    @property
    def has_point(self) -> bool:
        return self._origin is not PointSource.NOWHERE

    @property
    def result(self) -> Result | None:
        """The last mean, until we train on or come to another."""
        return self._averaging.result

    @property
    def means(self) -> int:
        """How many means are over, which is also the number of the next one."""
        return self._averaging.number

    def processes(self) -> dict[str, str]:
        """Return the process of each neighbour that we train with, by its name."""
        return {each.name: each.status.process for each in self._fellows()}

    @property
    def step_in_hand(self) -> int:
        """The step that the user's loop has last begun. After a mean it is the mean's, which all its sites share."""
        if self.result:
            return self.result.mean.point.step
        sending_in, sends = self.position
        return max(self.step, sending_in if sends else 0)

    def history(self) -> dict[str, Any]:
        """Return what must be saved with our point, beside its step."""
        yardsticks = {name: list(reading) for name, reading in self._yardsticks.items()}
        history = {"trained": self._trained, "extremes": list(self._gauge.extremes), "yardsticks": yardsticks}
        if record := self.relayed.record:
            history["relayed"] = record.model_dump_json()
        return history

    # Inputs from the front end

    def join(self, run: str) -> None:
        """Get a neighbour's point, but open no link yet."""
        self._run = run
        self._origin = PointSource.NOWHERE
        self._enter(Phase.JOINING)

    def start_from(self, step: int, history: Mapping[str, Any] | None = None) -> None:
        """Note that the model now holds the starting point, or a saved one. Links close, as their copies do not follow.

        States from before there were histories have none.
        """
        self._close_links("it has loaded a state")
        for neighbour in self.neighbours.values():
            neighbour.settled_in = None
        self.step = step
        self._trained = history["trained"] if history else step
        self._gauge.restart(Extremes(*history["extremes"]) if history else Extremes())
        self._yardsticks = {name: Reading(*each) for name, each in history["yardsticks"].items()} if history else {}
        self.came_to = step
        record = (history or {}).get("relayed")
        self.relayed.reset(RelayRecord.model_validate_json(record) if record else None)
        self._origin = PointSource.GIVEN
        self._fault = ""
        self._arrivals = (step,) if step else ()
        self._averaging.forget_last()
        self._enter(Phase.SETTING_UP)

    def begin(self, run: str, copies: Mapping[str, str], awaited: Collection[str], wait_for_absent: float) -> None:
        """Open links, and wait for those to the `awaited` neighbours.

        Args:
            run: the digest of the agreed facts.
            copies: for each neighbour, the checksum of the public copies that we hold for its link.
            wait_for_absent: the seconds to wait for one that is not even connected.
        """
        self._run = run
        self._copies = copies
        self._awaited = set(awaited)
        self._wait_for_absent = wait_for_absent
        self._has_missed_round = True
        self.position = (self.step, 0)
        self._enter(Phase.STARTING)

    def reach(self, step: int) -> None:
        """Training has come to this step, and pauses until the phase is TRAINING again."""
        if step > self.step:
            self._trained += step - self.step
            self.step = step
            self._note_training()
        self.position = max(self.position, (step, 0))
        self._break_if_unbounded()
        self._enter(Phase.CATCHING_UP)

    def lock_step(self) -> None:
        """Send no more keep-alives. Sites in lockstep that make unlike calls would else wait on each other for good."""
        self._is_in_lockstep = True

    def count_to(self, step: int) -> None:
        """Note the step of a site in lockstep.

        It is never behind, so it calls this in place of `reach` and `start_from`.
        """
        self.step = step
        self._trained = step
        self._averaging.result = None

    def come_to_send(self, step: int) -> None:
        """Note that the method is about to send a round, in its own step `step`."""
        step = max(step, self.step)
        last_step, place = self.position
        self.position = (last_step, place + 1) if step <= last_step else (step, 1)
        self._note_training()
        self._break_if_unbounded()
        self._has_missed_round = not self.links

    def post(self, link: Link, header: RoundHeader, body: bytes) -> None:
        pieces = [header.encode(), body]
        # A new link's first rows add up to a whole model, and wait until the link has carried them.
        self.actions.append(Send(link.name, Kind.ROUND, b"".join(pieces) if header.number else spool.joined(pieces)))
        if told := self._told.get(link.name):
            told.position = header.position
            told.at = self._now

    def tell_position(self) -> None:
        """Call this before waiting for a round."""
        for link in self.links:
            told = self._told.get(link.name)
            if told and told.position < self.position:
                self._send_status(link.name)

    def may_wait_for(self, link: Link) -> bool:
        """Whether to block for this neighbour's round. A new link holds nobody up, unless we have no other."""
        if link.is_closed or self.result:  # after a mean, all rounds that will come have come
            return False
        if link.untried and not all(other.untried for other in self.links):
            return False
        neighbour = self.neighbours[link.name]
        return neighbour.position < self.position and not neighbour.status.is_averaging

    def accuse_if_unsound(self, link: Link, reading: Reading) -> bool:
        """Judge the model behind a round by its reading, and return whether we have accused the link's site."""
        if not reading.is_bounded:
            self._accuse(link, NOT_FINITE)
        elif reading.is_wild_to(self._gauge.reading):
            self._accuse(link, WILD)
        else:
            return False
        return True

    def _accuse(self, link: Link, fault: str) -> None:
        """Close a link on which a round was unsound. We take no point from that neighbour until it has taken ours."""
        link.inbox.clear()
        self._accused.add(link.name)
        self._yardsticks.pop(link.name, None)
        if not link.is_closed:
            self._close_link(self.neighbours[link.name], f"{link.name}'s {fault}")

    def reject(self, link: Link, cause: str) -> None:
        """Hang up on a neighbour whose round was damaged, as nothing else on that connection can be trusted."""
        link.inbox.clear()
        if not link.is_closed:
            self._hang_up(link.name, cause)

    def average(self) -> None:
        """Wait for a mean, with our model as a share if it is sound."""
        if self.has_point:
            self._model.measure(self._gauge)
            self._break_if_unbounded()
        lengths = lengths_of(self._model.statistics())
        claim = Claim(point=self._point(), lengths=lengths, checksums=self._model.checksums_if_shared())
        self._averaging.begin(claim if self.has_point else None)
        self._enter(Phase.AVERAGING)

    def begin_record_at(self, mean: Mean) -> None:
        """Note that our relayed point is now this mean, whichever messages were in it before."""
        # Unless all go on from the mean, the others' points are the better ones, and ours must give way to them.
        count = mean.point.messages if self._model.ends_at_shared_point else 0
        self.relayed.begin_anew(mean.point.step, f"mean {mean.number} of {mean.sites}", count)

    def call_off_mean_at(self, name: str) -> None:
        """Call off the mean if this neighbour has come to it. Sites in lockstep could not take even one more step."""
        neighbour = self.neighbours.get(name)
        if neighbour and neighbour.status.is_averaging and neighbour.status.means == self._averaging.number:
            self._call_off_mean(name, neighbour.status.step, self.step + 1)

    def collect(self) -> tuple[Taken | None, RunError | None]:
        """End a wait. Returns the point that we have taken and the error that we have met, if any."""
        outcome = self._taken, self._failure
        self._taken = None
        self._failure = None
        self._end_wait()
        return outcome

    # Inputs from the neighbours

    def connected(self, name: str) -> None:
        self._connected.append(name)
        self._ever_connected.add(name)
        for note in self._stopped.values():
            self.actions.append(Send(name, Kind.STOPPED, note.encode()))

    def disconnected(self, name: str, cause: str) -> None:
        if name in self._connected:
            self._connected.remove(name)
            self._told.pop(name, None)
            self.relayed.release(name, math.inf)
            neighbour = self.neighbours.pop(name, None)
            if neighbour and neighbour.link:
                self._end_link(neighbour, cause)
            elif FINISHED not in cause:
                self.actions.append(Report(name, "failed", cause))

    def hear_status(self, name: str, status: Status) -> None:
        neighbour = self.neighbours.setdefault(name, Neighbour(name, status, status.position))
        if status.generation != neighbour.status.generation:
            self._end_link(neighbour, printable(status.closed_because))
            if neighbour is self._donor:
                self._stop_asking()
        neighbour.status = status
        neighbour.position = status.position
        self._gauge.heaviest = max(self._gauge.heaviest, status.heaviest)
        if neighbour.offer and not neighbour.link and self._is_outdated_by(neighbour):
            self._close_link(neighbour, "it is too far behind")
        self._open_if_agreed(neighbour)
        if status.accuses:
            self._answer_accusation(neighbour)

    def hear_round(self, name: str, header: RoundHeader, body: bytes) -> None:
        neighbour = self._known(name)
        neighbour.position = header.position
        if header.reading.is_bounded and name not in self._accused:
            self._yardsticks[name] = header.reading
        if not neighbour.link:  # we have closed it, and the neighbour did not know yet
            return
        inbox = neighbour.link.inbox
        if len(inbox[header.stream]) > 1 or len(inbox) > MOST_STREAMS:
            raise BadFrameError("it sent rounds without waiting for ours")
        inbox[header.stream].append((header, body if header.number else spool.joined([body])))

    def hear_progress(self, name: str, step: int, reading: Reading | None = None) -> None:
        """Note that a neighbour that relays has come to this step, and the reading of its message if it has sent one.

        It may be a round ahead of us without any fault, as that round waits for ours.
        """
        link = self.neighbours[name].link
        assert link
        link.step = max(link.step, step - self._model.round_steps)
        if reading:
            self._yardsticks[name] = reading

    def hear_ask(self, name: str, ask: AskPoint) -> None:
        neighbour = self._known(name)
        if ask.generation == neighbour.generation:
            neighbour.wants_parts = ask.parts

    def hear_point(self, name: str, point: PointFacts, tensors: Tensors) -> None:
        donor = self._known(name)
        if donor is not self._donor:  # we have stopped waiting for it
            return
        self._require_whole_model(tensors)
        if self._can_judge(point) and point.reading.is_wild_to(self._gauge.reading):
            self._accused.add(name)
            self._close_link(donor, f"{name}'s {WILD}")
            self._stop_asking()
        else:
            self._take(point, self._without_bad_statistics(tensors), donor.status.arrivals)
            for neighbour in self.neighbours.values():
                if neighbour.status.accuses:  # each accuser wants us to have its own point
                    self._answer_accusation(neighbour)

    def hear_waiting(self, name: str, note: Waiting) -> None:
        self._known(name).knows.add(note.key)
        if note.process != self.process:
            self._averaging.hear(note)

    def hear_sum(self, name: str, note: Sum, tensors: Tensors) -> None:
        if note.weights.keys() != tensors.keys():
            raise BadFrameError("it sent a damaged sum")
        self._model.require_fitting(tensors, needs_weights=bool(tensors) and not self._model.ends_at_shared_point)
        self._known(name).branch = (note.view, Share(tensors, note.weights))

    def hear_mean(self, name: str, mean: Mean, tensors: Tensors) -> None:
        self._known(name).has_mean = mean.number
        if self.phase is Phase.AVERAGING and mean.number == self._averaging.number:
            if self.process in mean.holders:
                tensors = tensors | for_travel(self._model.weights())
            self._require_whole_model(tensors)
            self._end_mean(Result(mean, tensors))

    def hear_uneven(self, note: Uneven) -> None:
        if note.mean < self._averaging.number or self._run is None:
            return
        self._tell_all(Kind.UNEVEN, note.encode())
        self._averaging.go_on_to(note.mean + 1, self._fellows())
        self._fail(
            RunError(
                f"{printable(note.early_site)} came to the mean at step {note.early_step}, but "
                f"{printable(note.late_site)} trained on to step {note.late_step}, so no model was averaged. All sites "
                "must end at one step: loop on site.step, which jumps ahead after an outage. A site that wants to "
                "stop early closes its Site, without finish()"
            )
        )

    def hear_stopped(self, note: Stopped) -> None:
        if note.process not in self._stopped:
            self._stopped[note.process] = note
            self._tell_all(Kind.STOPPED, note.encode())
            self.actions.append(Report(printable(note.site), "stopped", printable(note.cause)))

    # Conclusions

    def advance(self, now: float) -> None:
        """Do all that follows from the inputs so far, and from the time."""
        self._now = now
        self._waiting_since = min(self._waiting_since, now)
        if self._run is None:
            return
        if self._failure:
            self._end_wait()
        self._refuse_other_runs()
        self._averaging.learn_of_missed_means(self._fellows())
        if self.phase is Phase.JOINING:
            self._advance_joining()
        if self.phase is Phase.STARTING:
            self._advance_starting()
        was_catching_up = self.phase is Phase.CATCHING_UP
        if was_catching_up:
            self._advance_catching_up()
        if self.phase is Phase.AVERAGING:
            self._advance_averaging()
        self._averaging.hand_on_result(self._fellows())
        self._give_points()
        if was_catching_up and self.phase is Phase.TRAINING and not self.has_point and not self._failure:
            self._enter(Phase.CATCHING_UP)  # giving our point has shown that it is broken
        self._offer_links()
        self._tell_statuses()

    def _advance_joining(self) -> None:
        if self.has_point:
            self._enter(Phase.SETTING_UP)
        elif not self._ask_for_point():
            self._give_up_if_late()

    def _advance_starting(self) -> None:
        unlinked = [each for each in self.neighbours.values() if not each.link]
        is_connected = self._awaited.intersection(self._connected)
        limit = self._rules.timeout if is_connected else self._wait_for_absent
        is_late = self._now - self._waiting_since > limit
        is_staggered = any(each.status.has_point and each.status.step != self.step for each in unlinked)
        if self._awaited and self.has_point and not (is_late or is_staggered):
            return
        # Training will change our copies, so an offer that names them must not be taken up later.
        self._copies = {}
        for neighbour in unlinked:
            if neighbour.offer:
                self._close_link(neighbour, "")
        self._enter(Phase.CATCHING_UP)

    def _advance_catching_up(self) -> None:
        if self._fault and self._breaks > TRIES:
            self._stop()
        elif self._ask_for_point():
            return
        elif self._must_relay_mean():
            self._averaging.begin(None)
            self._enter(Phase.AVERAGING)
        elif self._call_off_if_uneven():
            return
        elif self.has_point and self._may_train():
            self._skip_ahead()
            self._enter(Phase.TRAINING)
        else:
            self._give_up_if_late()

    def _may_train(self) -> bool:
        """Tell whether to go on to the next step.

        A site does not train alone. But steps need no link if they have no round, or only a mean follows them.
        """
        if self.links or any(each.status.is_averaging for each in self._fellows()):
            return True
        # If all have hung up, the run may be over, and our last steps must not wait for them.
        return not self._connected and not self._has_missed_round

    def _give_up_if_late(self) -> None:
        is_late = self._now - self._waiting_since > self._rules.timeout
        if self._fault and (is_late or self._have_all_broken()):
            self._stop()
        elif is_late and self._has_diverged_with_all():
            self._break(self._last_fault)
            self._stop()
        elif is_late:
            refused = [f"{name}'s {WILD}. {HOW_TO_ALLOW}" for name in sorted(self._accused - self._stopped_sites)]
            stopped = [f"{name} has broken. Mend and restart it, or link around it" for name in self._stopped_sites]
            reasons = [*sorted(stopped), self._why_absent(), *refused]
            why = "; ".join(filter(None, reasons)) or "Its neighbours are connected, but are not training"
            self._fail(LostError(f"this site has had no link for {self._rules.timeout:g} seconds. {why}"))

    @property
    def _stopped_sites(self) -> set[str]:
        """The neighbours that have given up, and have not come back."""
        stopped = {note.site for note in self._stopped.values()}
        return (stopped & self._ever_connected).difference(self._connected)

    def _has_diverged_with_all(self) -> bool:
        """Whether our model broke not long ago, and all who could have mended it have since diverged for good."""
        return self._count_breaks() > 0 and bool(self._ever_connected) and self._ever_connected == self._stopped_sites

    def _have_all_broken(self) -> bool:
        """Whether every neighbour has been broken for `patience`, or has stopped. Then the run has diverged."""
        broken = {name for name, each in self.neighbours.items() if each.status.is_broken}
        if not self._ever_connected or self._ever_connected - broken - self._stopped_sites:
            self._had_hope_at = self._now
        return self._now - max(self._had_hope_at, self._waiting_since) > self._rules.patience

    # Links

    def _offer_links(self) -> None:
        if self.phase in (Phase.SETTING_UP, Phase.JOINING) or not self.has_point or self._donor:
            return
        for neighbour in self._donors():
            theirs = neighbour.status
            is_offered = neighbour.offer and neighbour.offer.to_generation == theirs.generation
            if not (is_offered or theirs.accuses or self._is_outdated_by(neighbour)):
                neighbour.offer = Offer(to_generation=theirs.generation, copies=self._copies.get(neighbour.name))
                self._open_if_agreed(neighbour)

    def _open_if_agreed(self, neighbour: Neighbour) -> None:
        ours = neighbour.offer
        theirs = neighbour.status.offer
        if neighbour.link or not ours or not theirs:
            return
        if ours.to_generation != neighbour.status.generation or theirs.to_generation != neighbour.generation:
            return
        is_low = (self._rules.agent, self.process) < (neighbour.status.agent, neighbour.status.process)
        is_continued = ours.copies is not None and ours.copies == theirs.copies
        neighbour.link = Link(neighbour.name, neighbour.status.agent, is_low, is_continued)
        if self.relayed.is_used:  # a message from far behind would be too late for the others, so we must skip first
            self.hear_progress(neighbour.name, neighbour.status.step)
        self._awaited.discard(neighbour.name)
        self._has_missed_round = False
        self.actions.append(Report(neighbour.name, "opened"))

    def _close_links(self, cause: str) -> None:
        self._copies = {}
        for neighbour in self.neighbours.values():
            if neighbour.link:
                neighbour.link.inbox.clear()
            self._close_link(neighbour, cause)

    def _close_link(self, neighbour: Neighbour, cause: str) -> None:
        """Close it from our end, and void all that has been offered or asked on it."""
        self._end_link(neighbour, cause)
        neighbour.generation += 1
        neighbour.closed_because = cause
        neighbour.offer = None
        neighbour.wants_parts = None

    def _end_link(self, neighbour: Neighbour, cause: str) -> None:
        if neighbour.link:
            neighbour.link.is_closed = True
            neighbour.link = None
            self.actions.append(Report(neighbour.name, "closed", cause))

    def _refuse_other_runs(self) -> None:
        for neighbour in list(self.neighbours.values()):
            if neighbour.status.run != self._run:
                self._hang_up(
                    neighbour.name, "it belongs to a run that began apart from ours. Restart one with --overwrite"
                )

    def _hang_up(self, name: str, cause: str) -> None:
        self.disconnected(name, cause)
        self.actions.append(HangUp(name, cause))

    # Catching up (rule 1)

    def _is_outdated_by(self, neighbour: Neighbour) -> bool:
        """Whether we must take this neighbour's point. The first row that fits says what we do:

        | If | We |
        |---|---|
        | its relayed point has parted from ours, and has more messages in it | take |
        | it is not ahead, or we have just taken a point as good as its own | go on |
        | we have only a starting or saved point, and no link to it yet | take |
        | it is ahead by no more than rounds and lag explain | go on |
        | we have been cut off from all | take |
        | our point has had nine tenths of its steps | skip ahead, once a link is open |
        | else | take |
        """
        if neighbour.link and neighbour.link.has_better_point:
            return True
        gap = neighbour.step - self.step
        # A model takes time to travel, and to ask again for that reason alone might never end.
        is_settled = neighbour.settled_in == neighbour.status.generation and not neighbour.status.is_averaging
        if gap <= 0 or is_settled:
            return False
        if self._origin is PointSource.GIVEN and not neighbour.link:
            return True
        if gap <= self._allowed_gap(neighbour):
            return False
        was_cut_off = self._origin is PointSource.TRAINED and not self.links
        return was_cut_off or not self._may_skip_to(neighbour.step)

    def _allowed_gap(self, neighbour: Neighbour) -> int:
        """Return how far this neighbour may be ahead without any fault.

        With a lag either end may leave rounds out, so their steps drift apart by a few times that. A step that we know
        from a status, and not from a round that we have applied, may be a whole round further.
        """
        if neighbour.link and not neighbour.status.is_averaging:
            return self.widest_gap - self._model.round_steps
        return self.widest_gap

    @property
    def widest_gap(self) -> int:
        """The most that `_allowed_gap` can be."""
        return SLACK + 4 * self._rules.lag + self._model.round_steps

    def _may_skip_to(self, step: int) -> bool:
        return 10 * self._trained >= 9 * step

    def _skip_ahead(self) -> None:
        for neighbour in self._donors():
            is_ahead = neighbour.step - self.step > self._allowed_gap(neighbour)
            # A relayed point that we have just taken is brought up to date by the messages that it lacks.
            if neighbour.link and is_ahead and (self._may_skip_to(neighbour.step) or self.relayed.is_used):
                self._jump_to(neighbour.step, neighbour.status.arrivals)
                self.position = max(self.position, (self.step + 1, 0))

    def _jump_to(self, step: int, earlier_arrivals: tuple[int, ...]) -> None:
        """Come to a step without training up to it. `_must_relay_mean` says why that is remembered."""
        self.step = step
        self.came_to = step
        self._arrivals = (*earlier_arrivals, step)[-MOST_ARRIVALS:]

    def _ask_for_point(self) -> bool:
        """Ask the best neighbour for its point, if we need one. Returns whether we wait for an answer."""
        donors = self._donors()
        if self._donor not in donors:
            self._stop_asking()
        if self._donor:
            self._waiting_since = self._now
            return True
        if self.has_point:
            donors = [each for each in donors if self._is_outdated_by(each)]
        else:
            donors = [each for each in donors if each.status.accuses] or donors
        if not donors:
            return False
        donor = max(donors, key=lambda each: each.step)
        self._donor = donor
        for neighbour in self._donors():
            is_as_far = neighbour.step - donor.step <= self._allowed_gap(neighbour)
            # A joiner's loop may begin much later. Only a relayed point is then brought up to date by messages.
            is_settled = is_as_far and (self.phase is not Phase.JOINING or self.relayed.is_used)
            neighbour.settled_in = neighbour.status.generation if is_settled else None
        ask = AskPoint(generation=donor.status.generation, parts=len(self._model.parts))
        self._tell_status(donor.name)
        self.actions.append(Send(donor.name, Kind.ASK_POINT, ask.encode()))
        return True

    def _stop_asking(self) -> None:
        if self._donor:
            self._donor = None
            for neighbour in self.neighbours.values():
                neighbour.settled_in = None

    def _take(self, point: PointFacts, tensors: Tensors, earlier_arrivals: tuple[int, ...] = ()) -> None:
        self._close_links(f"{self._rules.name} has taken a neighbour's model")
        had_broken = bool(self._fault) or bool(self._taken and self._taken.had_broken)
        self._taken = Taken(tensors, had_broken)
        self._donor = None
        self._origin = PointSource.TAKEN
        self._fault = ""
        self._gauge.restart(point.extremes)
        self.relayed.reset(point.record)
        self._yardsticks[point.site] = point.reading
        self._jump_to(point.step, earlier_arrivals)
        self._trained = point.trained
        self.position = (point.step + 1, 0)
        self._has_missed_round = True
        self._waiting_since = self._now
        self._averaging.close_past_means()

    def _give_points(self) -> None:
        askers = [each for each in self.neighbours.values() if each.wants_parts is not None]
        if not askers or self.phase in (Phase.SETTING_UP, Phase.JOINING):
            return
        if self.has_point and self._taken is None:
            self._check_own_point()
        if not self.has_point:
            return
        tensors = self._taken.tensors if self._taken else self._sound_tensors()
        point = self._point().model_copy(update={"record": self.relayed.record})
        for neighbour in askers:
            assert neighbour.wants_parts is not None
            self._accused.discard(neighbour.name)
            self._tell_status(neighbour.name)
            self.relayed.keep_for(neighbour.name)
            payload = with_tensors(point, of_first_parts(neighbour.wants_parts, tensors))
            self.actions.append(Send(neighbour.name, Kind.POINT, payload))
            neighbour.wants_parts = None

    def _can_judge(self, point: PointFacts) -> bool:
        """Whether our own moves say what to expect of this point. They do not if it has been trained far longer."""
        is_near = point.step - self.step <= SLACK + self._tolerance or self._may_skip_to(point.step)
        return is_near and self.has_point and self._gauge.extremes.move > 0

    def _sound_tensors(self) -> Tensors:
        point = self._model.point_to_give()
        statistics = self._model.statistics()
        bad_layers = {layer_of(name) for name, length in lengths_of(statistics).items() if not math.isfinite(length)}
        sound = {name for name in statistics if layer_of(name) not in bad_layers}
        return point | for_travel(statistics, sound)

    def _without_bad_statistics(self, tensors: Tensors) -> Tensors:
        """Drop a donor's unsound statistics, so that we keep our own in their place.

        Those of an untrained model are no measure of what is wild.
        """
        weights = self._model.weights()
        theirs = {name: tensor for name, tensor in tensors.items() if name not in weights}
        ours = {name: tensor for name, tensor in self._model.others().items() if name in theirs}
        lengths = {"theirs": lengths_of(theirs), "ours": lengths_of(ours)}
        bad_layers = layers_left_out(lengths, self._gauge.refuses_wild and self._trained > 0)["theirs"]
        return {name: tensor for name, tensor in tensors.items() if name in weights or layer_of(name) not in bad_layers}

    def _point(self) -> PointFacts:
        gauge = self._gauge
        return PointFacts(
            site=self._rules.name,
            step=self.step,
            trained=self._trained,
            extremes=gauge.extremes,
            reading=gauge.reading,
            messages=self.relayed.count,
        )

    def _require_whole_model(self, tensors: Tensors) -> None:
        if not tensors:
            raise BadFrameError("it sent an empty model")
        self._model.require_fitting(tensors)

    # Breaking (rules 2 and 3)

    def _check_own_point(self) -> None:
        """Break if our point is unsound, before we give it away.

        The point may have moved since its last round, and the site that asks for it may have nothing to judge by.
        """
        self._model.measure(self._gauge)
        self._break_if_unbounded()
        if self._is_wild_to_all():
            self._break(WILD)

    def _break_if_unbounded(self) -> None:
        if not self._gauge.reading.is_bounded:
            self._break(NOT_FINITE)

    def _is_wild_to_all(self) -> bool:
        ours = self._gauge.reading
        return bool(self._yardsticks) and all(ours.is_wild_to(theirs) for theirs in self._yardsticks.values())

    def _answer_accusation(self, accuser: Neighbour) -> None:
        if accuser.stays_apart or not self.has_point:
            return
        has_no_tries = self._count_breaks() >= TRIES and self._origin is PointSource.TRAINED
        if has_no_tries and not self._is_wild_to_all() and len(self._fellows()) > 1:
            accuser.stays_apart = True  # another neighbour accepts our rounds, so the fault may be this one's
        else:
            self._break(WILD)

    def _break(self, fault: str) -> None:
        if not self.has_point:
            return
        if self._origin is not PointSource.TAKEN:
            self._breaks = self._count_breaks() + 1
            self._broke_at = self.step
            self.actions.append(Report(self._rules.name, "broke", f"its {fault}"))
        self._origin = PointSource.NOWHERE
        self._fault = fault
        self._last_fault = fault
        self._accused.clear()  # we have no point left for them to take
        self._close_links(f"{self._rules.name}'s {fault}")

    def _count_breaks(self) -> int:
        is_forgiven = self.step - self._broke_at > ROUNDS_TO_FORGIVE * self._model.round_steps
        return 0 if is_forgiven else self._breaks

    def _stop(self) -> None:
        if self._breaks > TRIES:
            outcome = f"as it had before, though it took a neighbour's model {TRIES} times"
        else:
            outcome = "and no neighbour had a sound model to give"
        cause = f"its {self._fault}"
        note = Stopped(site=self._rules.name, process=self.process, step=self.step, cause=cause)
        self._stopped[self.process] = note
        self._tell_all(Kind.STOPPED, note.encode())
        remedy = f"{LIKELY_CAUSES}. {HOW_TO_ALLOW}" if self._fault == WILD else LIKELY_CAUSES
        self._fail(UnsoundError(f"this site diverged at step {self.step}, {outcome}: {cause}. {remedy}"))

    # The mean (rules 4 and 5)

    def _advance_averaging(self) -> None:
        averaging = self._averaging
        fellows = self._fellows()
        if not self.has_point:
            averaging.claim = None
        if averaging.claim and self._call_off_if_uneven():
            return
        self._tell_statuses()
        view = averaging.view(fellows)
        if not fellows or (view and not view.claims):
            self._give_up_if_late()
            return
        self._waiting_since = self._now
        if view and (result := averaging.add_up(view, fellows)):
            self._end_mean(result)

    def _end_mean(self, result: Result) -> None:
        """Keep the result, and end the wait. A site whose share is not in the result takes that as its point."""
        has_claimed = self._averaging.claim is not None
        if not (has_claimed and self._rules.name in result.mean.sites):
            if has_claimed and self._gauge.reading.move > result.mean.point.reading.move_limit:
                self._break(WILD)
            self._take(result.mean.point, result.tensors)
            self.begin_record_at(result.mean)
        self._averaging.end(result, self._fellows())
        self._accused -= self.neighbours.keys()  # they get this result too
        self._arrivals = ()
        self._enter(Phase.TRAINING)

    @property
    def _tolerance(self) -> int:
        """The steps by which the models in a mean may differ: a round and its lag."""
        return self._model.round_steps + self._rules.lag

    def _must_relay_mean(self) -> bool:
        """Whether others wait for a mean to which our user's loop will not come, through no fault of its own.

        Say the others wait at step 500, and we restart and take their point. Our loop then goes on to step 501, without
        the call that it would have made at the end of step 500. So does the loop of a site that takes our point in
        turn, at whatever step. A site with no point has no loop running at all.

        Or we load a state of step 503, and a neighbour one of step 498. That is too close for it to take our point, so
        it comes to the call at step 500, which we made before we saved.
        """
        earliest = self._averaging.earliest_claim(self._fellows())
        if not earliest:
            return False
        if not self.has_point:
            return True
        # Each site may trail the next by `widest_gap`, so we measure from the furthest neighbour that waits.
        waiting_at = max(each.status.step for each in self._fellows() if each.status.is_averaging)
        just_past_the_mean = range(earliest.step, max(earliest.step, waiting_at) + self.widest_gap + 1)
        return any(arrival in just_past_the_mean and arrival < self.step for arrival in self._arrivals)

    def _call_off_if_uneven(self) -> bool:
        earliest = self._averaging.earliest_claim(self._fellows())
        if not earliest or self.step <= earliest.step + self._tolerance:
            return False
        self._call_off_mean(earliest.site, earliest.step, self.step)
        return True

    def _call_off_mean(self, early_site: str, early_step: int, our_step: int) -> None:
        note = Uneven(
            mean=self._averaging.number,
            early_site=early_site,
            early_step=early_step,
            late_site=self._rules.name,
            late_step=our_step,
        )
        self.hear_uneven(note)

    # Telling the neighbours

    def _tell_statuses(self) -> None:
        for name in self._connected:
            self._tell_status(name)

    def _tell_status(self, name: str) -> None:
        """Send our status if it has news, or if the neighbour would soon take our silence for a hang."""
        neighbour = self.neighbours.get(name)
        told = self._told.get(name)
        if not told or told.standing != self._standing_for(neighbour):
            self._send_status(name)
        elif neighbour and not self._is_in_lockstep:
            # On a link, the rounds say how far we have come.
            has_moved = self.step != told.step and not neighbour.link
            pause = STEP_PAUSE if has_moved else neighbour.status.timeout / BEATS
            if self._now - told.at >= pause:
                self._send_status(name)

    def _send_status(self, name: str) -> None:
        standing = self._standing_for(self.neighbours.get(name))
        self._told[name] = Told(standing, self.step, self.position, self._now)
        status = Status(**standing, step=self.step, position=self.position)
        self.actions.append(Send(name, Kind.STATUS, status.encode()))

    def _standing_for(self, neighbour: Neighbour | None) -> dict[str, Any]:
        """Return our status for a neighbour, without what changes at every step."""
        return {
            "run": self._run,
            "process": self.process,
            "agent": self._rules.agent,
            "timeout": self._rules.timeout,
            "arrivals": self._arrivals,
            "has_point": self.has_point and self.phase not in (Phase.SETTING_UP, Phase.JOINING),
            "is_broken": bool(self._fault),
            "heaviest": float(self._gauge.heaviest),
            "generation": neighbour.generation if neighbour else 0,
            "closed_because": neighbour.closed_because if neighbour else "",
            "offer": neighbour.offer if neighbour else None,
            "accuses": bool(neighbour and neighbour.name in self._accused),
            "stays_apart": bool(neighbour and neighbour.stays_apart),
            "means": self._averaging.number,
            "mean_step": self._averaging.last_step,
            "holds_mean": self.result is not None,
            "is_averaging": self.phase is Phase.AVERAGING,
        }

    def _tell_all(self, kind: Kind, payload: bytes) -> None:
        self.actions += [Send(name, kind, payload) for name in self._connected]

    # Small helpers

    def _note_training(self) -> None:
        self._averaging.result = None
        if self.has_point:
            self._origin = PointSource.TRAINED

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._waiting_since = math.inf  # the next `advance` knows the time
        self._stop_asking()

    def _fail(self, error: RunError) -> None:
        """Keep an error for the front end.

        It gets that at the end of this wait, or of the next if it is in mid-step.
        """
        self._failure = error
        self._end_wait()

    def _end_wait(self) -> None:
        if self.is_waiting:
            self._enter(Phase.SETTING_UP if self.phase is Phase.JOINING else Phase.TRAINING)

    def _known(self, name: str) -> Neighbour:
        if name not in self.neighbours:
            raise BadFrameError("it sent a frame out of turn")
        return self.neighbours[name]

    def _fellows(self) -> list[Neighbour]:
        """Return the neighbours that we train and average with."""
        return [each for each in self.neighbours.values() if not each.is_apart]

    def _donors(self) -> list[Neighbour]:
        """Return the neighbours whose point we would trust."""
        return [each for each in self._fellows() if each.status.has_point and each.name not in self._accused]
