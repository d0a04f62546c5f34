"""What `thinwire.run` returns."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from thinwire.errors import RunError
from thinwire.memory import memory_limit
from thinwire.training.run import Run
from thinwire.training.state import flatten

States = dict[tuple[str, int], dict[str, Any]]
STATES_SHARE = 1 / 16  # of the memory


@dataclass(frozen=True)
class Result:
    """The models and metrics of a `run`. It is the same at every process, except for the agents' points and states."""

    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of `metrics.csv`, with None for an empty cell."""
    summary: dict[str, Any] = field(repr=False)
    """The contents of `summary.json`."""
    models: dict[tuple[str, int], nn.Module] = field(repr=False)
    """The mean model of each finished run, by label and seed."""
    status: str
    """`"finished"`, or `"diverged"` if any run did."""
    states: States = field(default_factory=dict, repr=False)
    """The method's final state in each run, by label and seed. Large ones are left out, but never the last."""

    @property
    def model(self) -> nn.Module:
        """The mean model of the first method and seed, in eval mode."""
        label, first = self._first()
        if (label, first["seed"]) not in self.models:
            cause = first.get("message") or "its agents trained alone. Their own weights are in `points`"
            if first.get("model"):  # a site in lockstep cannot load a run that the others have left
                cause = f"it had finished earlier. Load {first['model']} from its folder"
            raise RunError(f"{label!r} left no model: {cause}")
        return self.models[label, first["seed"]]

    @property
    def state(self) -> dict[str, Any]:
        """Of the first method and seed, by dotted names. A matrix has a row for each agent."""
        label, first = self._first()
        if first["status"] == "missed":
            raise RunError(f"{label!r} left no state: {first['message']}")
        if (label, first["seed"]) not in self.states:
            raise RunError(f"the state of {label!r} was too large to keep while others trained. Run it by itself")
        return self.states[label, first["seed"]]

    @property
    def points(self) -> Tensor:
        """Each agent's final point in the first run, as `[agents, d]`. With a server, all share one row."""
        x = self.state["x"]
        return x.view(-1, x.shape[-1])

    def _first(self) -> tuple[str, dict[str, Any]]:
        label, entry = next(iter(self.summary["methods"].items()))
        return label, entry["runs"][0]


class StateKeeper:
    """Keeps each run's final state while there is room, and that of the last run in any case."""

    def __init__(self, runs: int) -> None:
        self.states: States = {}
        self._runs_left = runs
        self._room = STATES_SHARE * memory_limit()

    def offer(self, run: Run) -> None:
        self._runs_left -= 1
        state = flatten(run.state)
        size = sum(value.nbytes for value in state.values() if isinstance(value, Tensor))
        if size <= self._room or not self._runs_left:
            self.states[run.label, run.instance.seed] = state
            self._room -= size
