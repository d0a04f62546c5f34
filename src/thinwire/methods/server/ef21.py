"""EF21."""

from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.exchange.network import Network
from thinwire.exchange.uplink import Uplink
from thinwire.methods.base import BatchSize, Method, State
from thinwire.methods.schedule import Schedule
from thinwire.objectives.objective import Objective


class EF21(Method):
    """Error feedback with a server, for any contraction Q. Each `G_i` starts as the agent's gradient, sent whole.

        x = x - η mean_i G_i;   G_i = G_i + Q(∇f_i(x) - G_i)

    Richtárik, Sokolov and Fatkhullin, 2021.
    """

    name = "ef21"
    family = "server"
    copies = 4

    lr: Schedule
    compressor: Compressor = make_compressor("top-k:5%")
    batch_size: BatchSize = "full"

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        g, uplink = objective.gradient(x, 0), Uplink(network, self.compressor, unbiased=False)
        # A running sum keeps its rounding error for good, hence float64.
        return State(x=x[0].clone(), g=g, mean=network.average(g).double(), uplink=uplink)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        s.x -= self.lr(t) * s.mean
        s.mean += s.uplink.average(objective.gradient(s.x, t) - s.g)
        s.g += s.uplink.sent
