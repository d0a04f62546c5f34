"""What a training loop may use that would spoil a method's steps, with no sign of it in the gradients."""

import gc
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import OptState
from torch.nn.parallel import DistributedDataParallel

from thinwire.errors import InputError
from thinwire.frontends.shards import is_shard
from thinwire.frontends.torch_hooks import scalers_in_use
from thinwire.frontends.wrappers import parameters_of
from thinwire.transport.gloo import is_grouped

INSTEAD = "Or keep your loop and your optimizer, and add thinwire.Gossip"
SCALED = (
    "GradScaler does not work with a closure: it can neither unscale the gradient nor skip the step at every site. "
    f"Use autocast with bfloat16, which needs no scaler. {INSTEAD}"
)


def refuse_ddp(module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Refuse a module that is a DDP wrapper of any of the optimizer's parameters."""
    if isinstance(module, DistributedDataParallel) and module.process_group.size() > 1:
        ours = set(parameters_of(optimizer))
        if not ours.isdisjoint(module.parameters()):
            raise InputError(
                "the model is wrapped in DistributedDataParallel, which sends whole gradients to all ranks at every "
                "step. Remove the wrapper: the method does the communication. For sites that are DDP jobs of their "
                "own, use thinwire.Gossip with group="
            )


def refuse_ddp_beyond(ranks: list[int], optimizer: torch.optim.Optimizer) -> None:
    """Refuse DDP over other ranks than this site's. No module knows its wrapper, so this searches all objects."""
    ours = set(parameters_of(optimizer))
    if not is_grouped():
        return
    gc.collect()
    for wrapper in (found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel)):
        theirs = sorted(dist.get_process_group_ranks(wrapper.process_group))
        if theirs != ranks and not ours.isdisjoint(wrapper.parameters()):
            raise InputError(
                f"the model is wrapped in DistributedDataParallel over the ranks {theirs}, which sends whole gradients "
                f"among them at every step, but this site is {ranks}. Remove the wrapper, or keep a framework from "
                "adding it. If a site has several ranks, give their group both to DDP and to Gossip"
            )


def refuse_sharding(model: nn.Module, optimizer: torch.optim.Optimizer, allows_fsdp2: bool = False) -> None:
    """Refuse a model of which a rank holds only a part, as different parts would be averaged with each other.

    FSDP marks the parameters that it has flattened, and FSDP2 replaces them with tensors on a mesh. So this works
    even if we were given the module inside the wrapper.
    """
    for parameter in (*model.parameters(), *parameters_of(optimizer)):
        is_on_mesh = is_shard(parameter) and parameter.requires_grad
        if (is_on_mesh and not allows_fsdp2) or getattr(parameter, "_fsdp_flattened", False):
            raise InputError(
                "the model is sharded, as by FSDP. Only thinwire.Gossip and thinwire.Relay take that: call fully_shard "
                "(FSDP2) over this site's ranks before you make one, and give it their process group as group="
            )


def watched(closure: Callable[[], Any], optimizer: torch.optim.Optimizer) -> Callable[[], Any]:
    """Return the closure, made to raise if it calls the model through DDP or leaves its gradient scaled."""

    def call() -> Any:
        hook = nn.modules.module.register_module_forward_pre_hook(lambda module, _: refuse_ddp(module, optimizer))
        with hook, scalers_in_use() as scalers:
            loss = closure()
        if any(scaler._per_optimizer_states[id(optimizer)]["stage"] is not OptState.UNSCALED for scaler in scalers):
            raise InputError(SCALED)
        return loss

    return call
