"""Parts with one fault each, for the contract to find. Other processes import this file too."""

import itertools

import torch

import thinwire as tw

_counter = itertools.count()


class Unrepeatable(tw.DSGD):
    """Depends on how many steps this process has taken in all runs together."""

    def step(self, s, t, objective, network):
        super().step(s, t, objective, network)
        s.x += 1e-9 * (next(_counter) % 7)


class Shrinking(tw.DSGD):
    """Moves the agents' mean point, even where their gradients cancel."""

    def step(self, s, t, objective, network):
        super().step(s, t, objective, network)
        s.x *= 1 - 1e-6


class Untracked(tw.GNSD):
    """Mixes its tracker with `tracker=False`, so the tracker's sum is lost when a link closes."""

    def step(self, s, t, objective, network):
        s.x = network.mix(s.x, tracker=False) - self.lr(t) * s.y
        v = objective.gradient(s.x, t)
        s.y = network.mix(s.y, tracker=False) + (v - s.v)
        s.v = v


class Forgetful(tw.DSGD):
    """Keeps its last point where no checkpoint looks."""

    def step(self, s, t, objective, network):
        before = getattr(network, "last_point", s.x)
        network.last_point = s.x.clone()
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
        if not context.state["scale"]:
            context.state["scale"] = x.abs().max()
        scale = context.state["scale"]
        return x.clamp(-scale, scale).numpy().tobytes()

    def decode(self, data, context):
        return torch.frombuffer(bytearray(data), dtype=context.dtype)

    def max_bytes(self, context):
        return context.size * context.dtype.itemsize

    def delta(self, context):
        return 0.9
