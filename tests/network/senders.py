"""Methods and a compressor that use the network in unusual ways. Other processes import them from this file."""

import torch

import thinwire as tw


class Assorted(tw.Method):
    """Sends `width` values of another type in every way there is, and moves by all that comes back."""

    width: int
    single: bool = False

    def init(self, x, objective, network):
        gossip = tw.CompressedGossip(network, "top-k:1", self.message(torch.zeros_like(x)))
        assert not gossip.mixed_increment.any()
        return tw.State(x=x, gossip=gossip, uplink=tw.Uplink(network, "rand-k:1"))

    def message(self, x):
        rows = x.repeat(1, self.width)[:, : self.width]
        return (8 * rows).round().float() if self.single else rows.clone()

    def step(self, s, t, objective, network):
        s.x -= 0.1 * objective.gradient(s.x, t)
        rows = self.message(s.x)
        s.gossip.send(rows)
        heard = network.mix(rows) + network.average(rows) + s.uplink.average(rows) + s.uplink.sent
        s.x += 1e-3 * (heard + s.gossip.mixed).mean(1, keepdim=True)


class Scribbling(tw.Method):
    """Overwrites every tensor that it has sent or been given, if `scribble` is set."""

    compressor: tw.Compressor
    scribble: bool

    def init(self, x, objective, network):
        gossip = tw.CompressedGossip(network, self.compressor, x)
        return tw.State(x=x, gossip=gossip, uplink=tw.Uplink(network, self.compressor, unbiased=False))

    def step(self, s, t, objective, network):
        g = objective.gradient(s.x, t)
        s.x -= 0.1 * s.uplink.average(g)
        s.gossip.send(rows := s.x - g)
        if self.scribble:
            for tensor in (g, rows, s.uplink.sent, s.gossip.mixed, s.gossip.increment, s.gossip.mixed_increment):
                tensor.fill_(7.0)
        s.x += 0.1 * (s.gossip.mixed + s.gossip.increment + s.gossip.mixed_increment - s.uplink.sent)


class Interrupted(tw.Method):
    """Sends other messages between `positions` and `average`."""

    def init(self, x, objective, network):
        return tw.State(x=x, first=tw.Uplink(network, "rand-k:2"), second=tw.Uplink(network, "rand-k:2"))

    def step(self, s, t, objective, network):
        promised = [s.first.positions(), s.second.positions()]
        g = network.mix(objective.gradient(s.x, t))
        assert (s.first.positions() == promised[0]).all()
        assert (promised[0] != promised[1]).any() or len(s.x) < 3
        for uplink, positions in zip((s.second, s.first), promised[::-1], strict=True):
            only = torch.zeros_like(g).scatter_(1, torch.from_numpy(positions), 1.0)
            s.x -= 0.01 * uplink.average(g * only)
            assert torch.equal(uplink.sent != 0, only != 0)


class InTurn(tw.Compressor):
    """Sends one entry, at the sum of the last two places. Its state is changed "in place", or "assigned"."""

    def __init__(self, how):
        self.how = how

    def initial_state(self, context):
        return {"last": torch.tensor(1), "before": torch.tensor(0)}

    def encode(self, x, context):
        state = context.state
        place = (state["last"] + state["before"] + 1) % len(x)
        if self.how == "in place":
            state["before"].copy_(state["last"])
            state["last"].copy_(place)
        elif self.how == "assigned":
            state["last"], state["before"] = place, state["last"]
        else:
            state["undeclared"] = place
        return torch.stack([place.double(), x[place].double()]).numpy().tobytes()

    def decode(self, data, context):
        place, value = torch.frombuffer(bytearray(data), dtype=torch.float64)
        return torch.zeros(context.size, dtype=context.dtype).index_fill_(0, place.long(), value)

    def max_bytes(self, context):
        return 16

    def delta(self, context):
        return 1 / context.size
