"""`Method`, the base class of every optimisation method, and the `State` that it steps."""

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
"""The share of a running mean that is kept at each step, such as a momentum."""
Facts = dict[str, str]
"""Lines for `thinwire inspect` to show, as a heading and a text each."""


class State(SimpleNamespace):
    """All that a method keeps from one step to the next, by name. It must include the point `x`.

    A matrix has one row for each agent in this process. A vector or a number is the same at all agents, as a server's
    point is. Checkpoints save the tensors, the numbers, and any `CompressedGossip` or `Uplink`.

    Example:
        >>> s = State(x=torch.zeros(3, 2), velocity=torch.ones(3, 2))  # three agents, with two parameters each
        >>> s.x -= 0.5 * s.velocity
        >>> s.x[0].tolist()
        [-0.5, -0.5]
    """


class Method(Settings):
    """An optimisation method: frozen settings, and the two functions `init` and `step`.

    A method works on a block of agents at once, with one row for each. It sees the data through the objective and the
    other agents through the network. It reads no data, counts no bytes and owns no loop, so it runs unchanged in the
    simulator, across processes and inside `Optimizer`.

    A subclass declares its settings as annotated attributes, which pydantic checks. They are also its keys in an
    experiment file. Every method has these three:

    Args:
        label: the method's name in results and figures.
        steps: overrides the run's number of steps. If it is left out, the run fills it in before `prepare`.
        batch_size: the rows that each agent draws for a gradient, or `"full"` for all of them.

    A run does this with it:

        method = method.prepare(x, objective, network)
        state = method.init(x, objective, network)
        for t in 1, 2, ...:
            method.step(state, t, objective, network)

    Example:
        Each agent takes a gradient step, and then averages with its neighbours.

        >>> class Diffusion(Method):
        ...     lr: Schedule
        ...
        ...     def init(self, x, objective, network):
        ...         return State(x=x)
        ...
        ...     def step(self, s, t, objective, network):
        ...         s.x -= self.lr(t) * objective.gradient(s.x, t)
        ...         s.x = network.mix(s.x, tracker=False)
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, Diffusion(lr=0.1), "ring", steps=50).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]
    """

    name: ClassVar[str]
    """What experiment files and messages call the method. It defaults to the name of the class."""
    family: ClassVar[Literal["gossip", "server", "alone"]] = "gossip"
    """Whether the agents talk to their neighbours in a graph, to a server, or to nobody."""
    copies: ClassVar[int] = 6
    """About how many copies of the model it holds for each agent at its peak. Runs check their memory by this."""
    setting_roles: ClassVar[Roles] = {}
    """Which setting has which role, where the names are not the usual ones, such as `{"step_size": "eta"}`.

    They add to those of the parent classes.
    """

    label: str | None = Field(default=None, min_length=1, max_length=200)
    steps: Count | None = None
    batch_size: BatchSize = 16

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.name = cls.__dict__.get("name", cls.__name__)  # a subclass does not inherit its parent's name

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """Merge the subclass's roles with its parents', and check them. Pydantic calls this once it has the fields."""
        roles: Roles = {}
        for ancestor in reversed(cls.__mro__):
            roles.update(vars(ancestor).get("setting_roles", {}))
        cls.setting_roles = roles
        for role, name in cls.setting_roles.items():
            if role not in get_args(Role):
                raise unknown("role", role, get_args(Role))
            if name not in cls.model_fields:
                raise InputError(f"{cls.name}.setting_roles names {name!r}, which is none of its settings")

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        """Return the method with the settings that depend on the problem filled in, and refuse any that do not suit it.

        It runs before any method trains, so that a mistake shows at once.
        """
        self._check_compressors(network)
        return self

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        """Return lines for `thinwire inspect` to show about the prepared method, beside its costs."""
        return {}

    def queries(self, steps: int) -> int | None:
        """Return the most gradients that a run of this length asks for, with those of `init`. Privacy plans for them.

        None means that every round asks for as many as the first, which is then tried and counted.
        """
        return None

    def _check_compressors(self, network: Network) -> None:
        """Refuse a compressor that does not fit the model, such as top-k with a k above the model's size."""
        for key, value in self:
            if isinstance(value, Compressor):
                try:
                    value.max_bytes(network.context)
                except InputError as error:
                    raise InputError(f"{key}: {error}") from None

    @abstractmethod
    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        """Return the state at step 0. `x` is `[agents, d]`, with the same row at every agent, and is yours to keep."""

    @abstractmethod
    def step(self, state: State, t: int, objective: Objective, network: Network) -> State | None:
        """Take step `t`, counted from 1. Change `state`, or return a new one."""
