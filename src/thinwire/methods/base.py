"""What a method is."""

from abc import abstractmethod
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, StrictInt
from torch import Tensor

from thinwire.compressors import Compressor
from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.objectives.objective import Objective
from thinwire.settings import Settings

Count = Annotated[StrictInt, Field(ge=1)]
BatchSize = Count | Literal["full"]
Decay = Annotated[float, Field(ge=0, lt=1)]


class State(SimpleNamespace):
    """A method's named state, which must include the point `x`.

    A matrix has one row per local agent. A vector or a number is the same at all agents, as a server's point is.
    Checkpoints save the tensors, the numbers, and any `CompressedGossip` or `Uplink`.
    """


class Method(Settings):
    """Frozen settings, with `init` and `step` over a block of agents.

    A method sees the data through the objective and the other agents through the network. It reads no data, counts no
    bytes and owns no loop, so it runs unchanged in the simulator, across processes and inside `Optimizer`.
    """

    name: ClassVar[str]
    family: ClassVar[Literal["gossip", "server"]] = "gossip"
    copies: ClassVar[int] = 6
    """About how many values it holds at its peak, per agent and parameter."""

    label: str | None = Field(default=None, min_length=1, max_length=200)
    steps: Count | None = None
    """Overrides the run's number of steps. A run fills it in before `prepare`."""
    batch_size: BatchSize = 16

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.name = cls.__dict__.get("name", cls.__name__)

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        """Refuse settings that do not suit the problem, and work out those that depend on it, before any training."""
        self._check_compressors(network)
        return self

    def _check_compressors(self, network: Network) -> None:
        for key, value in self:
            if isinstance(value, Compressor):
                try:
                    value.max_bytes(network.context)
                except InputError as error:
                    raise InputError(f"{key}: {error}") from None

    @abstractmethod
    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        """The state at step 0. `x` is `[agents, d]`, with the same row at every agent, and is yours to keep."""

    @abstractmethod
    def step(self, state: State, t: int, objective: Objective, network: Network) -> State | None:
        """Step `t`, counted from 1. Change `state`, or return a new one."""
