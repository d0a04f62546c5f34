"""A point that all agents share, and move by compressed messages that neighbours pass on."""

from torch import Tensor
from torch.autograd.graph import increment_version

from thinwire.compressors import Compressor, make_compressor
from thinwire.errors import InputError
from thinwire.exchange.channel import Channel
from thinwire.exchange.network import Network


class RelayedPoint:
    """Keeps one point `S` at all agents, without a server. Each agent's changes to it reach all the others.

        q = shared.send(change, rate)    q = Q(change), and every agent will add rate * q to its S
        shared.pull(x)                   add the messages that are due, to S and to x alike

    A message goes from neighbour to neighbour unchanged, and each agent applies it once. Sums commute, so one that
    comes late is simply applied late, and nobody has to agree on who is present. On links with a lag, an agent's own
    message is due at once, and the others' that many steps later.

    `S` is the model's point, so a method has at most one of these. An agent that joins is given a neighbour's `S`, and
    starts the method there.

    Args:
        compressor: `Q`, which is scaled to be a contraction.
        start: the first `S`, which is the `x` that `init` is given.

    Example:
        >>> class SparseSGD(thinwire.Method):
        ...     def init(self, x, objective, network):
        ...         return thinwire.State(x=x, shared=thinwire.RelayedPoint(network, "top-k:1", x))
        ...
        ...     def step(self, s, t, objective, network):
        ...         s.shared.send(objective.gradient(s.x, t), rate=-0.1 / network.agents)
        ...         s.shared.pull(s.x)
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0])
        >>> thinwire.run(problem, SparseSGD(), "ring", steps=100).points.round(decimals=2).tolist()
        [[3.0], [3.0]]
    """

    def __init__(self, network: Network, compressor: Compressor | str, start: Tensor) -> None:
        self._network = network
        self._stream = network.links.relay(next_channel(network, compressor, start), start, network.graph.hops)
        network.shared_points.append(self._stream.point)

    @property
    def point(self) -> Tensor:
        """`S` itself, with a row for each local agent. It is only to be read."""
        return self._stream.point

    def send(self, change: Tensor, rate: float) -> Tensor:
        """Send `rate * Q(change)` to all agents, without waiting for theirs. Return `Q(change)`, as a new tensor."""
        self._require_shape(change)
        if gauge := self._network.gauge:
            gauge.note_move(change)
        sent = self._stream.send(change.to(self.point.dtype), rate)
        return sent.dense_copy(change.shape[1])

    def pull(self, x: Tensor) -> None:
        """Wait for the messages that are due, and add them to `S` and to `x`, in place. Call it at every step."""
        self._require_shape(x)
        self._stream.pull(x)
        increment_version(x)  # PyTorch does not see what a compiled loop writes
        if gauge := self._network.gauge:
            gauge.start_at([x])  # `send` measures the moves

    def state_dict(self) -> dict[str, object]:
        return {"point": self.point, "compressor": self._stream.channel.state}

    def _require_shape(self, rows: Tensor) -> None:
        if rows.shape != self.point.shape:
            raise InputError(
                f"this RelayedPoint has the shape {list(self.point.shape)}, and cannot take {list(rows.shape)}"
            )


def next_channel(network: Network, compressor: Compressor | str, rows: Tensor) -> Channel:
    """Return the channel of the network's next relayed stream, for rows of this shape and type."""
    context = network.context_of(rows)
    contraction = make_compressor(compressor).as_contraction(context)
    return Channel(network.traffic, network.traffic.name_stream("relay"), contraction, context)
