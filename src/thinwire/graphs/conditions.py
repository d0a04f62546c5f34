"""The settings that say how a network changes over a run. `timetable` works out what they mean for each step."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, model_validator

from thinwire.errors import InputError
from thinwire.settings import Settings

Chance = Annotated[float, Field(gt=0, le=1)]
Steps = Annotated[StrictInt, Field(ge=0, le=10**9)]
Links = tuple[tuple[StrictInt, StrictInt], ...]


class Event(Settings):
    """Agents that leave or join, and links that are cut or mended, just before the update of `step`."""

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
        changes = [f"agent {agent} leaves" for agent in self.leave]
        changes += [f"agent {agent} joins" for agent in self.join]
        changes += [f"link {i}-{j} cut" for i, j in self.cut]
        changes += [f"link {i}-{j} mended" for i, j in self.mend]
        return ", ".join(changes)


class Conditions(Settings):
    """Links that take turns, fail or are slow, and agents that sleep, leave and join.

    What happens at a step follows from these settings, the seed and the step alone, so a run repeats exactly.

    Args:
        turns: lists of links, used in rotation from step 1, each with the Metropolis weights of its own graph. With
            `"one-peer"` an agent talks to one neighbour a step.
        link_up: the chance that a link is on in a step.
        awake: the chance that an agent takes part in a step; one number, or one per agent.
        delay: the steps that a round takes; one number, or `[[i, j, steps], ...]` for single links.
        forget: a tracker pays back `1 / forget` of its debt to closed links at each step.
        event: a list of dicts, each with a `step` and any of `leave` and `join` (agents), `cut` and `mend` (links).

    >>> conditions = Conditions(link_up=0.9, event=[{"step": 600, "leave": [3]}])
    >>> conditions.changes
    ['link_up', 'event']
    >>> print(conditions.event[0])
    agent 3 leaves
    """

    turns: Literal["one-peer"] | Annotated[tuple[Links, ...], Field(min_length=1)] | None = None
    link_up: Chance = 1.0
    awake: Chance | tuple[Chance, ...] = 1.0
    delay: Steps | tuple[tuple[StrictInt, StrictInt, Steps], ...] = 0
    forget: float = Field(default=50.0, ge=1)
    event: tuple[Event, ...] = ()

    @property
    def changes(self) -> list[str]:
        """The keys whose values make the network change. If there are none, it is fixed."""
        when_fixed = {"turns": None, "link_up": 1, "awake": 1, "delay": 0, "event": ()}
        return [key for key, value in when_fixed.items() if getattr(self, key) not in (value, ())]

    @model_validator(mode="before")
    @classmethod
    def _one_event_or_several(cls, settings: Any) -> Any:
        """Take a single event for a list of one."""
        if isinstance(settings, dict) and isinstance(settings.get("event"), dict):
            return settings | {"event": [settings["event"]]}
        return settings
