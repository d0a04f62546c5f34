"""The parameters and buffers that a `Gossip` leaves with its site, such as a head of the site's own."""

import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from thinwire.errors import InputError
from thinwire.exchange.soundness import is_bounded
from thinwire.transport.tensors import Tensors

log = logging.getLogger("thinwire")

WRAPPERS = ("module.", "_orig_mod.")
"""DDP and `torch.compile` put these before each name."""


def read_patterns(given: Sequence[str] | str) -> list[str]:
    patterns = [given] if isinstance(given, str) else given
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(each, str) for each in patterns):
        raise InputError('personal takes a list of names, in which * stands for anything, as in ["head.*"]')
    return sorted(set(patterns))


class Personal:
    """Finds the tensors whose names match the patterns. A tied one is personal under all its names if one matches."""

    def __init__(self, model: nn.Module, patterns: Sequence[str]) -> None:
        self._model = model
        named = self._named_tensors()
        matched = set()
        for pattern in patterns:
            found = {id(tensor) for name, tensor in named.items() if _matches(name, pattern)}
            if not found:
                examples = ", ".join(list(named)[-3:])
                raise InputError(f"personal has {pattern!r}, which matches no parameter or buffer, such as {examples}")
            matched |= found
        self.names = [name for name, tensor in named.items() if id(tensor) in matched]
        self._at_start = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.tensors().items()}

    def tensors(self) -> Tensors:
        """Look them up anew, as a model that is moved or cast gets new buffers."""
        named = self._named_tensors() if self.names else {}
        return {name: named[name] for name in self.names}

    def mend(self) -> None:
        """Put back the starting values of those that have broken with the model. No neighbour has any to give."""
        for name, tensor in self.tensors().items():
            if tensor.is_floating_point() and not is_bounded([tensor]):
                tensor.detach().copy_(self._at_start[name])
                log.warning("the personal tensor %r was not finite, and begins anew", name)

    def _named_tensors(self) -> Tensors:
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        return {**buffers, **dict(self._model.named_parameters(remove_duplicate=False))}


def _matches(name: str, pattern: str) -> bool:
    plain = name
    while plain.startswith(WRAPPERS):
        plain = plain.partition(".")[2]
    return fnmatchcase(name, pattern) or fnmatchcase(plain, pattern)
