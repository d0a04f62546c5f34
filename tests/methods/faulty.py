"""Parts with one fault each, for the contract to find. Other processes import this file too."""

import torch

import thinwire as tw


class Untracked(tw.GNSD):
    """Says that its tracker is none."""

    def step(self, s, t, objective, network):
        s.x = network.mix(s.x, tracker=False) - self.lr(t) * s.y
        v = objective.gradient(s.x, t)
        s.y, s.v = network.mix(s.y, tracker=False) + (v - s.v), v


class Forgetful(tw.DSGD):
    """Keeps its last point where no checkpoint looks."""

    def step(self, s, t, objective, network):
        before, network.last_point = getattr(network, "last_point", s.x), s.x.clone()
        super().step(s, t, objective, network)
        s.x += 0.1 * (network.last_point - before)


class Coarse(tw.GNSD):
    """Loses six digits to cancellation, which float64 can spare."""

    def direction(self, s):
        return (s.y + 1e6) - 1e6


class Wary(tw.DSGD):
    """Guards float32 against overflow by a norm over the local block, which depends on the number of processes."""

    def step(self, s, t, objective, network):
        super().step(s, t, objective, network)
        if s.x.dtype == torch.float32:
            s.x /= (5 * s.x.norm()).clamp(min=1)


class WarmScale(tw.Compressor):
    """Clips to the largest magnitude of a sender's first message, which later ones outgrow."""

    def initial_state(self, context):
        return {"scale": torch.zeros((), dtype=context.dtype)}

    def encode(self, x, context):
        scale = context.state["scale"] = context.state["scale"] if context.state["scale"] else x.abs().max()
        return x.clamp(-scale, scale).numpy().tobytes()

    def decode(self, data, context):
        return torch.frombuffer(bytearray(data), dtype=context.dtype)

    def max_bytes(self, context):
        return context.size * context.dtype.itemsize

    def delta(self, context):
        return 0.9
