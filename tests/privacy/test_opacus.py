"""A loop of one's own, with Opacus before `Gossip`."""

import re

import pytest
import torch
from opacus import PrivacyEngine
from sites.setting import results, write_sites
from support import ROOT, finish, torchrun
from torch.utils.data import DataLoader, TensorDataset

import thinwire as tw


@pytest.mark.slow
def test_the_example_learns_within_its_budget():
    output = finish(torchrun(2, ROOT / "examples" / "gossip" / "with_opacus.py"))
    accuracy, epsilon = map(float, re.search(r"accuracy (.*)%.*\nspent ε = (\S+)", output).groups())
    assert accuracy > 75
    assert 7.9 < epsilon <= 8


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gossip_sends_only_what_opacus_has_clipped(world, tmp_path):
    """Without noise, rows that differ only in how far they are over the clip must give the same frames."""
    sites = write_sites(tmp_path, {"a": [], "b": ["a"]})
    rounds = {}

    def train(name, scale):
        model = torch.nn.Linear(3, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        rows = DataLoader(TensorDataset(scale * torch.eye(3) if name == "a" else torch.ones(3, 3)), 3)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        model, optimizer, rows = PrivacyEngine().make_private(
            module=model, optimizer=optimizer, data_loader=rows, noise_multiplier=0.0, max_grad_norm=1.0
        )
        with tw.Site(sites, name) as site:
            gossip = tw.Gossip(model, optimizer, site, local_steps=2, compressor="none")
            for _ in range(6):
                (inputs,) = next(iter(rows))
                optimizer.zero_grad()
                model(inputs).mean().backward()
                optimizer.step()
            gossip.finish()
        return gossip.bytes_sent

    def listen(sender, receiver, kind, payload):
        if sender == "a" and kind.name == "ROUND":
            rounds.setdefault(world.now > 50, []).append(payload)
        return payload

    world.tamper = listen
    starts = [(name, scale, at) for scale, at in ((2.0**10, 0), (2.0**30, 100)) for name in "ab"]
    processes = [world.start(name, lambda n=name, s=scale: train(n, s), at) for name, scale, at in starts]
    world.run()
    assert all(results(*processes))
    assert len(rounds[False]) >= 6
    assert rounds[False] == rounds[True]
