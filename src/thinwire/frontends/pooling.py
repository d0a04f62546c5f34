"""What `Gossip.pool` takes and returns: numbers and tensors by name."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.teams.sums import Sums
from thinwire.transport.tensors import Tensors


class Pooled(dict[str, Any]):
    """The sums by name. `sites` names those whose values are in them."""

    sites: list[str]


def as_tensors(values: Mapping[str, Any]) -> Tensors:
    """Return copies on the CPU, in types that are wide enough to add up."""
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise InputError('pool takes a dict of numbers and tensors by name, as in {"right": 41, "rows": 50}')
    return {name: _as_tensor(name, value) for name, value in values.items()}


def as_given(sums: Sums, values: Mapping[str, Any]) -> Pooled:
    """Return each sum in the kind in which we gave its value, and tensors on their device."""
    if sums.clashes:
        raise InputError(f"the sites gave {sums.clashes[0]!r} in different shapes, so it cannot be added up")
    pooled = Pooled()
    pooled.sites = sums.sites
    for name in dict(values) | sums.tensors:
        # A name may be lacking if we came so late that the sums are without us.
        total = sums.tensors[name] if name in sums.tensors else torch.zeros_like(_as_tensor(name, values[name]))
        ours = values.get(name)
        if isinstance(ours, Tensor):
            pooled[name] = total.to(ours.device, copy=True)
        elif isinstance(ours, np.ndarray):
            pooled[name] = total.numpy().copy()
        else:
            pooled[name] = total.clone() if total.dim() else total.item()
    return pooled


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Integral | np.bool_):
        return torch.tensor(int(value))
    if isinstance(value, Real):
        return torch.tensor(float(value), dtype=torch.float64)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if not isinstance(value, Tensor) or value.is_complex() or value.layout != torch.strided:
        raise InputError(f"pool takes real numbers and dense tensors, and {name!r} is a {type(value).__name__}")
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else torch.int64, copy=True)
