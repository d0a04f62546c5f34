"""A model under FSDP is refused unless a `group` comes with it, however and whenever it is wrapped."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import thinwire as tw

pytestmark = pytest.mark.filterwarnings("ignore:FSDP is switching", "ignore::FutureWarning")

FSDP1 = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
WRAPPERS = {
    "flat": FSDP1,
    "original parameters": partial(FSDP1, use_orig_params=True),
    "FSDP2": lambda model: fully_shard(model, mesh=DeviceMesh("cpu", [0])),
}


@pytest.fixture(autouse=True)
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def with_gossip(model):
    optimizer = torch.optim.SGD(model.parameters())
    tw.Gossip(model, optimizer, outer_momentum=0.5)
    return optimizer


def with_method(model):
    return tw.Optimizer(model, tw.DSGD(lr=0.1))


@pytest.mark.parametrize("make_optimizer", [with_gossip, with_method])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_sharded_model_is_refused_at_once(wrapper, make_optimizer):
    inner = torch.nn.Linear(4, 4)
    for model in (WRAPPERS[wrapper](inner), inner):
        with pytest.raises(tw.InputError, match="the model is sharded"):
            make_optimizer(model)


@pytest.mark.parametrize("make_optimizer", [with_gossip, with_method])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_model_that_is_sharded_later_is_refused_at_the_first_step(wrapper, make_optimizer):
    model = torch.nn.Linear(4, 4)
    optimizer = make_optimizer(model)
    sharded = WRAPPERS[wrapper](model)
    with pytest.raises(tw.InputError, match="the model is sharded"):
        optimizer.step(lambda: sharded(torch.ones(4)).sum().backward())
