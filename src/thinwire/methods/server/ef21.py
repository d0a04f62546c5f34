"""EF21: error feedback with a server."""

from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.exchange.network import Network
from thinwire.exchange.uplink import Uplink
from thinwire.methods.base import BatchSize, Method, State
from thinwire.methods.schedule import Schedule
from thinwire.objectives.objective import Objective


class EF21(Method):
    """Error feedback with a server, for any compressor.

    The server steps along its estimate `G_i` of each agent's gradient. An agent sends only a compressed correction to
    that estimate, so what the compressor drops now is sent later. That makes biased compressors such as top-k safe.

    η is `lr`, and Q is `compressor`, as a contraction. Each `G_i` starts as the agent's gradient, sent whole.

        x   = x - η mean_i G_i
        G_i = G_i + Q(∇f_i(x) - G_i)

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, EF21(lr=0.1, compressor="top-k:1"), steps=50).points.round(decimals=2).tolist()
        [[3.0, 3.0]]

    Reference:
        Richtárik, Sokolov and Fatkhullin, "EF21: A New, Simpler, Theoretically Better, and Practically Faster Error
        Feedback", 2021.
    """

    name = "ef21"
    family = "server"
    copies = 4

    lr: Schedule
    compressor: Compressor = make_compressor("top-k:5%")
    batch_size: BatchSize = "full"

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        g = objective.gradient(x, 0)
        uplink = Uplink(network, self.compressor, unbiased=False)
        # The mean of the G_i is a running sum, which keeps its rounding error for good, hence float64.
        mean = network.average(g).double()
        return State(x=x[0].clone(), g=g, mean=mean, uplink=uplink)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        s.x -= self.lr(t) * s.mean
        s.mean += s.uplink.average(objective.gradient(s.x, t) - s.g)
        s.g += s.uplink.sent
