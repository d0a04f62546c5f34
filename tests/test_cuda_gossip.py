"""`tw.Gossip` with three processes on a GPU, against the simulator on the CPU."""

import pytest
import torch
from distributed import test_gossip as checks

from thinwire.kernels.quantise import dequantise, quantise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("bits", [1, 2, 8])
def test_bits(bits):
    rows = torch.randn(3, 10_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64) ** 3
    torch.testing.assert_close(*(dequantise(*quantise(x, bits), bits).cpu() for x in (rows, rows.cuda())))


def test_sites_equal_the_simulator(tmp_path):
    ranks = checks.on_three_ranks(tmp_path, "exact", GOSSIP_DEVICE="cuda")
    for name in ranks[0]["exact"]:
        checks.require_the_simulators(ranks, name)


def test_the_loop_stays_as_it_is(tmp_path):
    checks.require_loops_alike(checks.on_three_ranks(tmp_path, "loops", GOSSIP_DEVICE="cuda"))


def test_a_site_may_be_a_ddp_job(tmp_path):
    checks.require_groups_alike(checks.on_three_ranks(tmp_path, "groups", GOSSIP_DEVICE="cuda"))
