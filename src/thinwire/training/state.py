"""A method's state as flat names, so that it can be saved without the method's help."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, Literal

from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.changing import BY_END

Flat = dict[str, Any]
"""Dotted names, with tensors or JSON scalars."""


def fields(state: Any) -> dict[str, Any]:
    return state if isinstance(state, dict) else vars(state)


def scope(name: str, value: Any) -> Literal["agent", "link", "shared"]:
    """Whether a saved value has a row for each local agent, one for each of their links, or is the same everywhere."""
    if name.startswith(BY_END):
        return "link"
    return "agent" if isinstance(value, Tensor) and value.dim() > 1 else "shared"


def under(prefix: str, saved: Flat) -> Flat:
    return {name.removeprefix(prefix): value for name, value in saved.items() if name.startswith(prefix)}


def flatten(state: Any) -> Flat:
    return dict(_leaves(state, ""))


def restore(state: Any, saved: Flat, device: Any) -> None:
    """Put saved values into the state that `init` has just made."""
    missing = flatten(state).keys() - saved.keys()
    if missing:
        raise InputError(f"the saved state lacks {min(missing)!r}, so another method or compressor wrote it")
    added_later = {name: None for name in saved if "." not in name and name not in fields(state)}
    fields(state).update(added_later)
    _restored(state, "", saved, device)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if value is None or isinstance(value, Tensor | bool | int | float | str):
        yield name, value
    else:
        for key, part in _parts(value, name).items():
            yield from _leaves(part, f"{name}.{key}".lstrip("."))


def _parts(value: Any, name: str) -> Mapping[Any, Any]:
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict | SimpleNamespace) or is_dataclass(value):
        return fields(value)
    raise InputError(f"the method's state {name!r} is a {type(value).__name__}, which cannot be saved. Use tensors")


def _restored(value: Any, name: str, saved: Flat, device: Any) -> Any:
    if name in saved:
        return saved[name].to(device, copy=True) if isinstance(saved[name], Tensor) else saved[name]
    if hasattr(value, "state_dict"):
        for key, tensor in _leaves(value, name):
            tensor.copy_(saved[key])
        return value
    parts = {
        key: _restored(part, f"{name}.{key}".lstrip("."), saved, device) for key, part in _parts(value, name).items()
    }
    if isinstance(value, list | tuple):
        return type(value)(parts.values())
    fields(value).update(parts)
    return value
