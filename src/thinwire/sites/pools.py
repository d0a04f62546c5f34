"""Adds up tallies over the connected sites, along a `Tree`. Each such sum is a *pool*.

Sums go up the tree, and the root's total goes to everyone. So a site sees the sum of each branch below it, and the
total. A site that is lost makes a new tree, and costs only its own share.

A pool is named by its `Turn`, which says where in the run it is called for. A site that has gone past that place
without calling, as after a restart, has no share in it. It still relays the others' sums, while it goes on training.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from thinwire.errors import InputError
from thinwire.sites.dispatcher import Dispatcher, Peer
from thinwire.sites.frames import LONGEST_NOTE, Kind
from thinwire.sites.messages import PoolSum, PoolWaiting, Turn, note_and_tensors, printable, with_tensors
from thinwire.sites.tree import Tree, is_closed, reached_from
from thinwire.teams.sums import Sums, add
from thinwire.transport.tensors import Tensors

KEPT = 8
"""So many totals are kept for neighbours that come late, and so many pools may be open."""


@dataclass
class _Pool:
    """One that has no total yet."""

    share: Sums | None = None
    """Ours, once we have called for it."""
    notes: dict[str, PoolWaiting] = field(default_factory=dict)
    """The newest of each process."""
    told: set[tuple[Peer, str, int]] = field(default_factory=set)
    """Which neighbour has which process's note, in which version."""
    branches: dict[Peer, tuple[int, Sums]] = field(default_factory=dict)
    """Each neighbour's sum, and the number of the tree that it is for."""
    summed_for: int | None = None


class Pools:
    """One site's part in all pools of a run.

    Args:
        process: tells this process from any other that has run as this site.
        fellows: returns the `process` of each connected neighbour to pool with, by its name.
        is_past: tells whether this site has gone past a turn.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        site: str,
        process: str,
        fellows: Callable[[], Mapping[str, str]],
        is_past: Callable[[Turn], bool],
    ) -> None:
        self._dispatcher = dispatcher
        self._site = site
        self._process = process
        self._fellows = fellows
        self._is_past = is_past
        self._open: dict[Turn, _Pool] = {}
        self._totals: dict[Turn, Sums] = {}
        self._has_total: dict[Turn, set[Peer]] = {}
        self._awaited: Turn | None = None
        dispatcher.handlers[Kind.POOL_WAITING] = self._hear_waiting
        dispatcher.handlers[Kind.POOL_SUM] = self._hear_sum
        dispatcher.handlers[Kind.POOL_TOTAL] = self._hear_total
        dispatcher.on_tick.append(lambda waiting_since: self._advance())

    def add_up(self, turn: Turn, tensors: Tensors) -> Sums:
        """Wait until each connected site has come to this turn or gone past it, and return the sums."""
        room = self._dispatcher.limits[Kind.POOL_SUM] - LONGEST_NOTE
        if (size := sum(tensor.nbytes for tensor in tensors.values())) > room:
            raise InputError(f"sites pool up to {room:,} bytes at a time, and these values take {size:,}. Pool fewer")
        self._awaited = turn
        if turn not in self._totals:
            self._pool_at(turn).share = Sums(tensors, [self._site], [])
            self._dispatcher.wait(lambda: turn in self._totals)
        self._awaited = None
        return self._totals[turn]

    def forget(self) -> None:
        """Forget all totals. A state has been loaded, so their turns may come again."""
        self._totals.clear()
        self._has_total.clear()

    # What the neighbours send

    def _hear_waiting(self, peer: Peer, payload: bytes) -> None:
        note = PoolWaiting.decode(payload)
        if note.turn in self._totals:
            self._send_total(peer, note.turn)
            return
        pool = self._pool_at(note.turn)
        pool.told.add((peer, note.process, note.version))
        known = pool.notes.get(note.process)
        if note.process != self._process and (not known or known.version < note.version):
            pool.notes[note.process] = note

    def _hear_sum(self, peer: Peer, payload: bytes) -> None:
        note, sums = _read_sums(payload)
        if note.turn not in self._totals:
            self._pool_at(note.turn).branches[peer] = (note.tree, sums)

    def _hear_total(self, peer: Peer, payload: bytes) -> None:
        note, sums = _read_sums(payload)
        if note.turn not in self._totals:
            self._end(note.turn, sums, source=peer)

    # What follows from that

    def _advance(self) -> None:
        for turn, pool in list(self._open.items()):
            if pool.share is None and not self._is_past(turn):
                continue
            peers = {process: self._dispatcher.connected[name] for name, process in self._fellows().items()}
            if tree := self._tell_who_waits(turn, pool, peers):
                self._pass_sum_on(turn, pool, tree, peers)

    def _tell_who_waits(self, turn: Turn, pool: _Pool, peers: Mapping[str, Peer]) -> Tree | None:
        """Send the notes that the neighbours lack. Returns the tree if all sites are there, and one has a share."""
        ours = PoolWaiting(
            turn=turn, process=self._process, version=0, neighbours=sorted(peers), has_share=pool.share is not None
        )
        if known := pool.notes.get(self._process):
            is_news = (known.neighbours, known.has_share) != (ours.neighbours, ours.has_share)
            ours = ours.model_copy(update={"version": known.version + 1}) if is_news else known
        pool.notes[self._process] = ours

        notes = reached_from([self._process], pool.notes)
        for peer in peers.values():
            for note in notes:
                if (peer, note.process, note.version) not in pool.told:
                    pool.told.add((peer, note.process, note.version))
                    self._dispatcher.send(peer, Kind.POOL_WAITING, note.encode())
        return Tree(notes) if is_closed(notes) and any(note.has_share for note in notes) else None

    def _pass_sum_on(self, turn: Turn, pool: _Pool, tree: Tree, peers: Mapping[str, Peer]) -> None:
        """Once our children's sums have come, send ours to our parent. At the root, that is the total."""
        branches = [pool.branches.get(peers[child]) for child in tree.children_of(self._process)]
        parts = [branch[1] for branch in branches if branch and branch[0] == tree.number]
        if pool.summed_for == tree.number or len(parts) < len(branches):
            return
        pool.summed_for = tree.number
        sums = add([pool.share, *parts] if pool.share else parts)
        if parent := tree.parents.get(self._process):
            self._dispatcher.send(peers[parent], Kind.POOL_SUM, _write_sums(turn, tree.number, sums))
        else:
            self._end(turn, sums)

    def _end(self, turn: Turn, total: Sums, source: Peer | None = None) -> None:
        """Keep a total, and hand it on. Every connection carries it, as a site may be lost before it has done so."""
        self._open.pop(turn, None)
        self._totals[turn] = total
        self._has_total[turn] = {source} if source else set()
        for name in self._fellows():
            self._send_total(self._dispatcher.connected[name], turn)
        for old in self._oldest(self._totals):
            del self._totals[old]
            del self._has_total[old]

    def _send_total(self, peer: Peer, turn: Turn) -> None:
        if peer not in self._has_total[turn]:
            self._has_total[turn].add(peer)
            self._dispatcher.send(peer, Kind.POOL_TOTAL, _write_sums(turn, 0, self._totals[turn]))

    def _pool_at(self, turn: Turn) -> _Pool:
        pool = self._open.setdefault(turn, _Pool())
        for old in self._oldest(self._open):  # whose callers have gone
            del self._open[old]
        return pool

    def _oldest(self, by_turn: Mapping[Turn, object]) -> list[Turn]:
        """Return the turns for which there is no room. The one that we wait for is never among them."""
        return [turn for turn in list(by_turn)[:-KEPT] if turn != self._awaited]


def _write_sums(turn: Turn, tree: int, sums: Sums) -> bytes:
    return with_tensors(PoolSum(turn=turn, tree=tree, sites=sums.sites, clashes=sums.clashes), sums.tensors)


def _read_sums(payload: bytes) -> tuple[PoolSum, Sums]:
    note, tensors = note_and_tensors(PoolSum, payload)
    return note, Sums(tensors, list(map(printable, note.sites)), list(map(printable, note.clashes)))
