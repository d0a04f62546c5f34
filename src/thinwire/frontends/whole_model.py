"""A site's model as its team sees it: whole, at the head, however the ranks hold it."""

from collections.abc import Collection
from functools import reduce

import torch
from torch import Tensor, nn

from thinwire.frontends import shards
from thinwire.frontends.layout import collect, hand_out
from thinwire.teams.groups import Ranks
from thinwire.transport import spool
from thinwire.transport.tensors import Tensors


class WholeModel:
    """Shows the team one module, and hands what the team does to that out to the ranks.

    As a rule `module` is the user's own. For a sharded model it is a stand-in with the same names, whose parameters are
    spooled. They are brought up to date only when the model is to travel, at the start, at a rejoin and for a mean.

    Args:
        foreign: the names of the tensors that stay as they are at each rank.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, foreign: Collection[str]) -> None:
        self._model = model
        self._ranks = ranks
        self._foreign = foreign
        self._parameters = dict(model.named_parameters())
        self.is_sharded = shards.any_sharded(self._parameters.values())
        self._saved_names = set(model.state_dict()) if self.is_sharded else set()
        self.module = _stand_in(model, ranks.is_head) if self.is_sharded else model
        self._collected_in_turn = -1
        """The head's turn in which the stand-in was last brought up to date. No step is taken within a turn."""
        self._collect_at_all_ranks = ranks.shared(self.collect)

    def parameters(self, names: Collection[str]) -> Tensors:
        """Return these parameters as they are now. The head calls this while it leads."""
        if not self.is_sharded:
            return {name: self._parameters[name] for name in names}
        if self._collected_in_turn != self._ranks.turns:
            self._collect_at_all_ranks()
        return {name: self.module.get_parameter(name) for name in names}

    def follow_buffers(self) -> None:
        """Give the stand-in the model's present buffers. A model may replace those by new tensors at any time."""
        if self.module is not self._model:
            _share_buffers(self._model, self.module, self._saved_names)

    def note_change(self) -> None:
        """Note that the ranks' parameters have been written to."""
        self._collected_in_turn = -1
        self.reshard()

    def reshard(self) -> None:
        if self.is_sharded:
            shards.reshard(self._model)

    # Every rank makes these calls

    @torch.no_grad()
    def collect(self) -> None:
        """Bring the stand-in up to date."""
        self.follow_buffers()
        for name, parameter in self._parameters.items():
            if shards.is_shard(parameter) and name not in self._foreign:
                into = self.module.get_parameter(name) if self._ranks.is_head else None
                collect(parameter, self._ranks, into)
        self._collected_in_turn = self._ranks.turns

    def hand_out_all(self) -> None:
        """Give every rank what `module` holds at the head."""
        if self.is_sharded or len(self._ranks.numbers) > 1:
            saved = self.module.state_dict().keys()
            shared = {name for name in saved if name not in self._foreign}
            self.take({name: tensor for name, tensor in _tensors_of(self.module).items() if name in shared})

    @torch.no_grad()
    def take(self, tensors: Tensors) -> None:
        """Load parameters and buffers, which only the head is given."""
        ours = _tensors_of(self._model) | self._parameters
        for name in self._ranks.together.gather(list(tensors))[0]:
            hand_out(tensors[name] if self._ranks.is_head else None, ours[name], self._ranks)
        self.note_change()


def _tensors_of(module: nn.Module) -> Tensors:
    return dict(module.named_buffers()) | dict(module.named_parameters())


def _stand_in(model: nn.Module, has_room: bool) -> nn.Module:
    """Return a module with the model's parameters, but at the head with room for each shard's whole tensor."""
    root = nn.Module()
    wholes: dict[Tensor, nn.Parameter] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if has_room and shards.is_shard(parameter) and parameter not in wholes:
            wholes[parameter] = nn.Parameter(spool.empty_like(parameter), parameter.requires_grad)
        *path, last = name.split(".")
        reduce(_child, path, root).register_parameter(last, wholes.get(parameter, parameter))
    return root


def _share_buffers(model: nn.Module, stand_in: nn.Module, saved_names: Collection[str]) -> None:
    for name, buffer in model.named_buffers(remove_duplicate=False):
        *path, last = name.split(".")
        reduce(_child, path, stand_in).register_buffer(last, buffer, persistent=name in saved_names)


def _child(module: nn.Module, name: str) -> nn.Module:
    if not hasattr(module, name):
        module.add_module(name, nn.Module())
    return module.get_submodule(name)
