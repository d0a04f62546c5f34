"""A method and a compressor of your own. `own-parts.toml` names them, and running this file checks them."""

import numpy as np
import torch

import thinwire as tw


class QuasiGlobalMomentum(tw.Method):
    """CHOCO-SGD with momentum along the path that the agent really took, gossip included (Lin et al., 2021)."""

    lr: tw.Schedule
    consensus_step: float = 0.2
    momentum: float = 0.9
    compressor: tw.Compressor = "top-k:10%"

    def init(self, x, objective, network):
        public = tw.CompressedGossip(network, self.compressor, x, tracker=False)
        return tw.State(x=x, m=torch.zeros_like(x), public=public)

    def step(self, s, t, objective, network):
        x = s.x - self.lr(t) * (objective.gradient(s.x, t) + self.momentum * s.m)
        s.public.send(x)
        s.public.pull(x, self.consensus_step)
        s.m = self.momentum * s.m + (1 - self.momentum) * (s.x - x) / self.lr(t)
        s.x = x


class Int8(tw.Compressor):
    """One byte a value: a multiple of the largest magnitude over 127, rounded up or down at random."""

    def encode(self, x, context):
        scale = x.abs().max().double() / 127
        noise = torch.rand(len(x), generator=context.generator(), dtype=torch.float64)
        levels = (x.double() / scale + noise).nan_to_num().floor().clamp(-127, 127)
        return scale.numpy().tobytes() + levels.to(torch.int8).numpy().tobytes()

    def decode(self, data, context):
        scale, levels = np.frombuffer(data[:8], np.float64), np.frombuffer(data[8:], np.int8)
        return torch.from_numpy(scale * levels).to(context.dtype)

    def max_bytes(self, context):
        return 8 + context.size

    def omega(self, context):
        return context.size / (4 * 127**2)  # each rounding has a variance of at most scale² / 4


if __name__ == "__main__":
    from thinwire.testing import check_compressor, check_conditions, check_method, check_processes

    method = QuasiGlobalMomentum(lr=0.02, consensus_step=0.8, compressor=Int8())
    check_compressor(Int8())
    check_method(method, tolerance=0.1)  # without gradient tracking, agents end only near the optimum
    check_conditions(method, tolerance=0.1)
    check_processes(method, processes=(2,), conditions=tw.Conditions(link_up=0.8))
    print("Both keep the contract.")
