"""What a method is."""

from abc import abstractmethod
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, StrictInt
from torch import Tensor

from thinwire.compressors import Compressor
from thinwire.errors import InputError, unknown
from thinwire.exchange.network import Network
from thinwire.methods.roles import Role, Roles
from thinwire.objectives.objective import Objective
from thinwire.settings import Settings

Count = Annotated[StrictInt, Field(ge=1)]
BatchSize = Count | Literal["full"]
Decay = Annotated[float, Field(ge=0, lt=1)]
Facts = dict[str, str]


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
    setting_roles: ClassVar[Roles] = {}
    """The roles that its settings' names do not tell, such as `{"step_size": "eta"}`. They add to its parents'."""

    label: str | None = Field(default=None, min_length=1, max_length=200)
    steps: Count | None = None
    """Overrides the run's number of steps. A run fills it in before `prepare`."""
    batch_size: BatchSize = 16

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.name = cls.__dict__.get("name", cls.__name__)

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        declared = [vars(kind).get("setting_roles", {}) for kind in reversed(cls.__mro__)]
        cls.setting_roles = {role: name for roles in declared for role, name in roles.items()}
        for role, name in cls.setting_roles.items():
            if role not in get_args(Role):
                raise unknown("role", role, get_args(Role))
            if name not in cls.model_fields:
                raise InputError(f"{cls.name}.setting_roles names {name!r}, which is none of its settings")

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        """Refuse settings that do not suit the problem, and work out those that depend on it, before any training."""
        self._check_compressors(network)
        return self

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        """Lines for `thinwire inspect` to show of the prepared method, beside its costs."""
        return {}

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
