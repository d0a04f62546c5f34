"""The `Part` of `Gossip`, which adds tracking's correction to the gradients, and its rounds."""

import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.frontends.model_rounds import ModelRounds, Workbench
from thinwire.frontends.optimizer_part import OptimizerPart
from thinwire.methods.base import State
from thinwire.methods.gossip.local_gossip import LocalGossip


class GossipPart(OptimizerPart[LocalGossip]):
    """With tracking, it keeps the method's "c" and "a" beside the weights."""

    _is_corrected = False
    _gradient_factor = 1.0

    def weigh(self, weight: float, of_all_sites: list[float]) -> None:
        """Let this site's gradients, and its share in a mean, count by its weight among those of all sites."""
        self.weight = weight
        self._gradient_factor = weight * len(of_all_sites) / sum(of_all_sites)
        gauge = self._team.gauge
        assert gauge
        gauge.weight = weight
        gauge.heaviest = max(gauge.heaviest, weight, *of_all_sites)

    def before_step(self) -> None:
        self._is_corrected = False
        super().before_step()

    def correct_gradients(self) -> None:
        """Weigh this site's gradients, and with tracking turn them towards all sites' mean, before they are used."""
        if self._gradient_factor != 1:
            for x in self._parameters.values():
                if x.grad is not None:
                    x.grad *= self._gradient_factor
        if not self.method.tracking:
            return
        if self._is_corrected:
            raise InputError("tracking needs one gradient a step, and this optimizer takes more. Set tracking=False")
        self._is_corrected = True
        tensors = self._buckets.tensors
        for x, c, a in zip(tensors["x"], tensors["c"], tensors["a"], strict=True):
            if x.grad is not None and x.grad.is_sparse:
                raise InputError("tracking would make sparse gradients dense. Set tracking=False, or sparse=False")
            self.method.correct(torch.zeros_like(c) if x.grad is None else x.grad, c, a)

    def start(self, network: Network) -> None:
        if self.method.tracking:
            tensors = self._buckets.tensors
            tensors["c"] = [torch.zeros_like(x, dtype=network.context.dtype) for x in tensors["x"]]
            tensors["a"] = [torch.zeros_like(x, dtype=network.context.dtype) for x in tensors["x"]]
        super().start(network)

    def _make_rounds(self, network: Network, bench: Workbench) -> "GossipRounds":
        return GossipRounds(self.method, network, bench)


class GossipRounds(ModelRounds[LocalGossip]):
    """Runs `LocalGossip`'s rounds on each bucket."""

    def _skip_bucket(self, like: Tensor) -> None:
        for _ in range(self._method.streams):
            self._network.traffic.name_stream("gossip")

    def _send_bucket(self, s: State) -> None:
        self._method.send(s)

    def _pull_bucket(self, s: State, t: int) -> None:
        self._method.pull(s, t)

    def _move_bucket(self, s: State, x: Tensor) -> None:
        if self._method.outer_momentum:  # which must not take this for a move to repeat
            s.s += x - s.x
        s.x = x
