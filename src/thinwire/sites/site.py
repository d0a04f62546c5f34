"""`thinwire.Site`."""

import atexit
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from thinwire.errors import InputError, StoppedError, unknown
from thinwire.exchange.gauged import UnsoundError
from thinwire.exchange.soundness import Gauge
from thinwire.graphs.conditions import Conditions
from thinwire.link_events import FINISHED, LinkEvent
from thinwire.sites.agenda import Agenda
from thinwire.sites.dispatcher import Dispatcher
from thinwire.sites.facts import Values
from thinwire.sites.frames import frame_limits
from thinwire.sites.group_team import SiteGroupTeam
from thinwire.sites.keys import read_key
from thinwire.sites.membership import Rules
from thinwire.sites.messages import Hello
from thinwire.sites.options import PATIENCE, LinkOptions
from thinwire.sites.proxy import Proxy
from thinwire.sites.roster import Roster, require_address
from thinwire.sites.team import SharedStart, Sites, SiteTeam
from thinwire.teams.group_team import GroupTeam
from thinwire.teams.groups import Ranks

log = logging.getLogger("thinwire")


class Site:
    """One of the sites in a sites file. It takes a graph's place in `run`, `Optimizer` and `Gossip`.

    It connects when one of those uses it, and serves one at a time. Only a model's several `Gossip`s share it.

    Args:
        path: the sites file.
        name: this site's name in it.
        key: its private key. By default the `.key` file beside its certificate.
        listen: a host and a port to listen on, in place of its address.
        proxy: the host and port of an HTTP proxy, through which this site then dials.
        patience: the seconds of silence after which a link closes.
        lag: the steps that training may run on while a round travels.
        refuse_wild: whether to refuse a neighbour's round that moves over ten times as far as ours ever have.

    For example, `thinwire.Gossip(model, optimizer, thinwire.Site("sites.toml", "north"))`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        name: str,
        *,
        key: str | os.PathLike[str] | None = None,
        listen: str | None = None,
        proxy: str | None = None,
        patience: float = PATIENCE,
        lag: int = 0,
        refuse_wild: bool = True,
    ) -> None:
        self._options = LinkOptions(patience=patience, lag=lag, refuse_wild=refuse_wild)
        self._roster = Roster(Path(path).absolute())
        if name not in self._roster.names:
            raise unknown("site", str(name), self._roster.names)
        self._roster.require_connected([name])
        self._roster.neighbours(name)  # a certificate that cannot be read is refused now
        certificate = self._roster.certificate(name)
        certificate_path = self._roster.certificate_path(name)
        if certificate.lapse:
            raise InputError(f"this site's certificate, {certificate_path}, {certificate.lapse}")
        self._key = read_key(certificate_path.with_suffix(".key") if key is None else Path(key), certificate)
        self._listen = self._roster.address(name) if listen is None else require_address(listen)
        self._proxy = None if proxy is None else Proxy.parse(proxy)
        self._team: SiteTeam | None = None
        self._ranks_team: GroupTeam | None = None
        """Set if the site has several ranks. Only its head has the other one."""
        self._agenda: Agenda | None = None
        self.name = name
        self.agent = self._roster.names.index(name)
        self.agents = len(self._roster.names)

    @property
    def step(self) -> int:
        """The steps that training has done. It jumps ahead when this site catches up with the others."""
        team = self._ranks_team or self._team
        return team.step if team else 0

    @property
    def links(self) -> list[str]:
        """The neighbours to which a link is open."""
        team = self._ranks_team or self._team
        return (team.links if team else None) or []

    def close(self) -> None:
        """Hang up, once the neighbours have all that was sent. The end of the script does this too."""
        self._hang_up(getattr(sys, "last_value", None))  # which an uncaught error leaves

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._hang_up(error)

    def __repr__(self) -> str:
        return f"Site({str(self._roster.path)!r}, {self.name!r})"

    def _hang_up(self, error: BaseException | None) -> None:
        atexit.unregister(self.close)
        close_team(self, farewell(error))
        if self._agenda:
            self._agenda.dispatcher.endpoint.close(farewell(error))
            self._agenda = None


def close_team(site: Site, cause: str) -> None:
    """Leave the present run, if there is one."""
    if site._team:
        site._team.close(cause)


def farewell(error: BaseException | None) -> str:
    """Return what to tell the neighbours as we leave. Any other error than a broken model may quote rows."""
    if isinstance(error, UnsoundError):
        return f"it has stopped: {error}"
    if isinstance(error, StoppedError):
        return "it was told to stop"
    return "it has stopped" if error else FINISHED


def lag_of(site: Site) -> int:
    return site._options.lag


def names_of(site: Site) -> list[str]:
    """Return the names of all sites in its file."""
    return site._roster.names


def team_of(site: Site) -> SiteTeam | None:
    """Return the team of its present use, unless it has hung up."""
    return site._team if site._team and not site._team.is_closed else None


def conditions_at_site(given: Conditions | None, lag: int) -> Conditions:
    """Return the conditions of a site's real links, with its lag as their `delay`. Simulated ones are refused."""
    given = given or Conditions()
    if given.changes:
        key = given.changes[0]
        remedy = "Remove it, or use lag" if key == "delay" else "Remove it"
        raise InputError(f"{key} is for simulated links, and a site's are real. {remedy}")
    return Conditions(delay=lag, forget=given.forget)


def connect(site: Site, settings: dict[str, Any], timeout: float, lag: int, refuse_wild: bool = True) -> SiteTeam:
    """Listen and dial until the sites have compared their sites files, and return their team, for a user's own loop.

    A neighbour is taken only if it has the same `settings`.
    """
    return make_team(site, _open(site, settings), timeout, lag, refuse_wild)


def connect_ranks(site: Site, ranks: Ranks, connect_head: Callable[[], SiteTeam]) -> GroupTeam:
    """Return the team of a site that has several ranks, of which only the head listens and dials."""
    team = SiteGroupTeam(ranks, connect_head, site._roster.graph)
    site._ranks_team = team
    return team


def open_agenda(site: Site, settings: dict[str, Any], timeout: float) -> Agenda:
    """Begin to listen and dial for a job. Each of its runs then needs `make_team`."""
    agenda = Agenda(_open(site, settings), site.name, timeout, site._options.patience)
    site._agenda = agenda
    return agenda


def make_team(
    site: Site,
    dispatcher: Dispatcher,
    timeout: float,
    lag: int,
    refuse_wild: bool = True,
    facts: Sequence[Values] = (),
    shared_start: SharedStart | None = None,
    on_event: Callable[[LinkEvent], None] = lambda event: None,
) -> SiteTeam:
    """Return the team for one run, once the sites have compared their sites files.

    Args:
        facts, shared_start: as in `SiteTeam`.
        on_event: called whenever a link opens, closes or fails.
    """
    roster = site._roster
    rules = Rules(site.name, site.agent, lag, timeout, site._options.patience)
    gauge = Gauge(refuse_wild and site._options.refuse_wild)
    team = SiteTeam(dispatcher, Sites(roster.names, roster.linked, roster.graph), rules, gauge, facts, shared_start)
    team.runner.on_event = on_event
    site._team = team
    _require_one_roster(site, team)
    return team


def _open(site: Site, settings: dict[str, Any]) -> Dispatcher:
    site.close()
    site._ranks_team = None
    roster = site._roster
    if taken_out := [name for name in roster.names if name not in roster.linked]:
        log.warning("%s gives no link to %s, which takes it out of the run", roster.path.name, ", ".join(taken_out))
    dispatcher = start_dispatcher(site, Hello(settings=settings, patience=site._options.patience))
    atexit.register(site.close)
    return dispatcher


def _require_one_roster(site: Site, team: SiteTeam) -> None:
    """Refuse founders whose sites files differ. A later file may, but must not give a founder's number to another."""
    roster = site._roster
    first, *others = team.everyone.gather([roster.names, roster.graph.checksum])
    founders = team.facts.founders
    for name, theirs in zip(founders[1:], others, strict=True):
        if theirs != first:
            raise InputError(
                f"the sites files of {founders[0]} and {name} differ in the sites, their order or their links. Give "
                "all sites the same file"
            )
    first_names, _ = first
    for number, name in enumerate(first_names):
        concerns_us = name == site.name or (number == site.agent and name in roster.names)
        if concerns_us and (fault := roster.renumbering(name, number)):
            raise InputError(fault)


def start_dispatcher(site: Site, hello: Hello, listens: bool = True) -> Dispatcher:
    from thinwire.sites.endpoint import GrpcEndpoint  # only sites need gRPC, which is slow to import

    limits = frame_limits()
    listen = site._listen if listens else None
    return Dispatcher(GrpcEndpoint(site._roster, site.name, site._key, listen, hello, limits, site._proxy), limits)
