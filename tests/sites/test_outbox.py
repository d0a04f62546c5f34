"""With the code that a GPU would run, a round's buckets come to the host together, and give the CPU's result."""

import pytest
import torch
from sites.setting import LINE, results, write_sites
from sites.test_loops import start

import thinwire as tw
from thinwire.compressors import make_compressor
from thinwire.exchange import buckets, outbox
from thinwire.exchange.channel import Channel
from thinwire.exchange.routes import Routes
from thinwire.exchange.traffic import Traffic
from thinwire.transport.base import Transport
from thinwire.transport.placement import Placement

ROUNDS = 4


@pytest.fixture
def copies(monkeypatch):
    """The sizes of the copies to the host. There are any only after `as_on_a_gpu`."""
    sizes = []
    monkeypatch.setattr(outbox, "to_host", lambda data: sizes.append(len(data)) or data.clone())
    return sizes


def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("thinwire.kernels.is_compiled", lambda tensor: False)


def train(path, name, kind):
    with tw.Site(path, name, patience=2) as site:
        model = torch.nn.Linear(40, 30, dtype=torch.float64)
        for weights in model.parameters():
            weights.data.fill_(0.1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        rounds = kind(model, optimizer, site, local_steps=2, timeout=20)
        inputs = torch.randn(8, 40, dtype=torch.float64, generator=torch.Generator().manual_seed(site.agent))
        while site.step < 2 * ROUNDS:
            optimizer.zero_grad()
            (model(inputs) - torch.arange(30)).square().mean().backward()
            optimizer.step()
        own = model.weight.detach().clone()
        rounds.finish()
        return own, rounds.bytes_sent


@pytest.mark.parametrize("kind", [tw.Relay, tw.Gossip])
@pytest.mark.parametrize("most_held", [outbox.MOST_HELD_BYTES, 1])
def test_a_round_of_three_buckets_takes_one_copy_unless_it_is_large(
    world, tmp_path, monkeypatch, copies, kind, most_held
):
    monkeypatch.setattr(buckets, "BUCKET", 512)
    monkeypatch.setattr(outbox, "MOST_HELD_BYTES", most_held)
    path = write_sites(tmp_path, LINE)
    on_cpu = start(world, train, path, LINE, kind)
    world.at(90, as_on_a_gpu, monkeypatch)
    on_gpu = start(world, train, path, LINE, kind, at=100)
    world.run()
    torch.testing.assert_close(results(*on_gpu.values()), results(*on_cpu.values()), rtol=0, atol=1e-9)
    messages = 3 if kind is tw.Relay else 6
    assert len(copies) == len(LINE) * ROUNDS * (messages if most_held == 1 else 1)


def test_a_held_frame_has_the_values_of_its_send_and_zeros_for_a_row_that_is_not_finite(monkeypatch, copies):
    class Recording(Transport):
        def post(self, label, outgoing, expected, exact=True):
            posted.append(outgoing[1])
            return dict

    posted = []
    as_on_a_gpu(monkeypatch)
    traffic = Traffic(Recording(), Placement(agents=2, rank=0, processes=2), 0, torch.device("cpu"))
    channel = Channel(traffic, "x", make_compressor("none"), tw.Context(((2,),), torch.float32))
    row = torch.ones(1, 2)
    with traffic.outbox.holding():
        for value in (2.0, torch.nan, 3.0):
            channel.carry(channel.compress(row.fill_(value)), Routes({1: [0]}, {}))
        assert not posted
        traffic.outbox.flush()
    assert [torch.frombuffer(bytearray(frame), dtype=torch.float32).tolist() for frame in posted] == [
        [2, 2],
        [0, 0],
        [3, 3],
    ]
    assert len(copies) == 1
