"""How a network changes over a run, as settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, model_validator

from thinwire.errors import InputError
from thinwire.settings import Settings

Chance = Annotated[float, Field(gt=0, le=1)]
Steps = Annotated[StrictInt, Field(ge=0, le=10**9)]
Links = tuple[tuple[StrictInt, StrictInt], ...]


class Event(Settings):
    """Applies before the update of its `step`."""

    step: StrictInt = Field(ge=1)
    leave: tuple[StrictInt, ...] = ()
    join: tuple[StrictInt, ...] = ()
    cut: Links = ()
    mend: Links = ()

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.leave or self.join or self.cut or self.mend):
            raise InputError(f"the event at step {self.step} does nothing. Give it leave, join, cut or mend")
        return self

    def __str__(self) -> str:
        agents = [f"agent {agent} {verb}s" for verb in ("leave", "join") for agent in getattr(self, verb)]
        links = [f"link {i}-{j} {done}" for done, pairs in (("cut", self.cut), ("mended", self.mend)) for i, j in pairs]
        return ", ".join(agents + links)


class Conditions(Settings):
    """Links that take turns, fail or are slow, and agents that sleep, leave and join.

    Args:
        turns: lists of links, used in rotation from step 1, each with the Metropolis weights of its own graph. With
            `"one-peer"` an agent talks to one neighbour a step.
        link_up: the chance that a link is on in a step.
        awake: the chance that an agent takes part in a step; one number, or one per agent.
        delay: the steps that a round takes; one number, or `[[i, j, steps], ...]` for single links.
        forget: a tracker pays back `1 / forget` of its debt to closed links at each step.
        event: a list of dicts, each with a `step` and any of `leave` and `join` (agents), `cut` and `mend` (links).

    >>> conditions = Conditions(link_up=0.9, event=[{"step": 600, "leave": [3]}])
    """

    turns: Literal["one-peer"] | Annotated[tuple[Links, ...], Field(min_length=1)] | None = None
    link_up: Chance = 1.0
    awake: Chance | tuple[Chance, ...] = 1.0
    delay: Steps | tuple[tuple[StrictInt, StrictInt, Steps], ...] = 0
    forget: float = Field(default=50.0, ge=1)
    event: tuple[Event, ...] = ()

    @property
    def changes(self) -> list[str]:
        """The keys that make the network other than fixed."""
        idle = {"turns": None, "link_up": 1, "awake": 1, "delay": 0, "event": ()}
        return [key for key, value in idle.items() if getattr(self, key) not in (value, ())]

    @model_validator(mode="before")
    @classmethod
    def _one_event_or_several(cls, settings: Any) -> Any:
        is_lone = isinstance(settings, dict) and isinstance(settings.get("event"), dict)
        return settings | {"event": [settings["event"]]} if is_lone else settings
