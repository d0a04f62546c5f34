"""SparseLoCo (Sarfi et al., 2025) in plain PyTorch, as a rival for the language benchmark. It runs in one process."""

import math

import torch

import thinwire as tw
from thinwire.methods.local import LocalMethod

CHUNK = 4096
VALUE_BITS = 2
MAGNITUDE_BITS = 16


def quantise(values):
    """Keep each value's sign, and one of two magnitudes for its row: the means of the large and of the small ones."""
    sizes = values.abs()
    is_large = sizes > sizes.mean(-1, keepdim=True)
    large = (sizes * is_large).sum(-1, keepdim=True) / is_large.sum(-1, keepdim=True).clamp(min=1)
    small = (sizes * ~is_large).sum(-1, keepdim=True) / (~is_large).sum(-1, keepdim=True)
    return values.sign() * torch.where(is_large, large, small).bfloat16()


def compress(rows, share):
    """Return the largest entries of each chunk in two bits, and the bytes of one row's message.

    Positions are charged at their entropy, which no real code can beat.
    """
    kept = torch.zeros_like(rows)
    bits = 0.0
    for chunk, kept_of_chunk in zip(rows.split(CHUNK, 1), kept.split(CHUNK, 1), strict=True):
        count = max(1, round(share * chunk.shape[1]))
        positions = chunk.abs().topk(count).indices
        kept_of_chunk.scatter_(1, positions, quantise(chunk.gather(1, positions)))
        bits += math.log2(math.comb(chunk.shape[1], count)) + count * VALUE_BITS + 2 * MAGNITUDE_BITS
    return kept, math.ceil(bits / 8)


class SparseLoCo(LocalMethod):
    """Each entry of the shared point moves by the mean of the agents that sent it. The messages are all-gathered."""

    local_steps: int
    share: float
    outer_lr: float
    error_decay: float = 0.95

    def init(self, x, objective, network):
        return tw.State(x=x, shared=x[0].clone(), e=torch.zeros_like(x), **self.moments(x))

    def step(self, s, t, objective, network):
        self.local_step(s, objective.gradient(s.x, t), t)
        if t % self.local_steps:
            return
        s.e = self.error_decay * s.e + (s.x - s.shared)
        sent, message_bytes = compress(s.e, self.share)
        s.e -= sent
        s.shared += self.outer_lr * sent.sum(0) / sent.count_nonzero(0).clamp(min=1)
        s.x[:] = s.shared
        network.traffic.bytes_sent += message_bytes * network.agents * (network.agents - 1)
