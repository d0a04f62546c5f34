"""Reads an `Optimizer`'s parameter groups as its method's settings, so that PyTorch's schedulers work.

A group starts with the method's own values, under PyTorch's names. Whatever differs from those at a step is laid over
the method. Where the groups differ from each other, a setting becomes a row with a value for each of the `d` entries.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.methods.base import Method
from thinwire.methods.roles import Role, name_for, step_setting, value_for
from thinwire.methods.schedule import Schedule, base_value
from thinwire.parameters import Layout

Group = dict[str, Any]

Setting = Tensor | float
"""One number for the whole model, or one for each of its values."""

NEUTRAL_VALUES: dict[str, Any] = {
    "momentum": 0,
    "dampening": 0,
    "nesterov": False,
    "amsgrad": False,
    "centered": False,
    "lr_decay": 0,
    **dict.fromkeys(("betas", "eps", "alpha", "rho", "momentum_decay", "decoupled_weight_decay")),
}
"""Keys of PyTorch's optimizers, each with the value at which it does nothing. Other keys are the user's own."""
ROLES_OF_UPDATE: dict[str, list[Role]] = {"sgd": [], "momentum": ["momentum"], "adamw": ["betas", "eps"]}


class StepSettings(NamedTuple):
    method: Method
    sign: Setting
    """Multiplies the gradient, and is -1 in a group that maximizes."""
    weight_decay: Setting
    """To be added to the gradient. It is 0 for a method that applies the decay itself."""


def group_defaults(method: Method) -> Group:
    """Return the method's own values, under the names that PyTorch's schedulers know."""
    step_key = step_setting(method)
    defaults = {
        "lr": base_value(getattr(method, step_key)) if step_key else 1.0,
        "weight_decay": value_for(method, "weight_decay") or 0.0,
        "maximize": False,
    }
    for key, role in _further_keys(method).items():
        value = value_for(method, role)
        defaults[key] = 1 - base_value(value) if role == "one_minus_momentum" else value
    return defaults


class ParameterGroups:
    """Reads the groups as they are now. Make one for each step, as schedulers and users may change them at any time."""

    def __init__(self, groups: list[Group], defaults: Group, layout: Layout, dtype: torch.dtype) -> None:
        for group in groups:
            _require_all_used(group, defaults)
        group_of = {parameter: group for group in groups for parameter in group["params"]}
        self._groups = [group_of[parameter] for parameter in layout.tensors.values()]
        """The group of each parameter tensor."""
        self._defaults = defaults
        self._layout = layout
        self._dtype = dtype

    def settings(self, method: Method) -> StepSettings:
        """Return the method with the groups' values laid over it, and what is left to do to the gradient."""
        changes: dict[str, Any] = {}
        if step_key := step_setting(method):
            changes[step_key] = _scaled(getattr(method, step_key), self._read("lr") / self._defaults["lr"])
        elif self._is_changed("lr"):
            raise InputError(f"{method.name} has no lr, so a group's or a scheduler's cannot apply. Remove it")
        for key, role in _further_keys(method).items():
            if self._is_changed(key):
                changes[name_for(method, role)] = self._as_setting(method, key, role)
        weight_decay = self._read("weight_decay")
        if decay_key := name_for(method, "weight_decay"):
            changes[decay_key] = weight_decay
            weight_decay = 0.0
        sign = 1 - 2 * self._read("maximize")
        return StepSettings(method.model_copy(update=changes), sign, weight_decay)

    def _as_setting(self, method: Method, key: str, role: Role) -> Any:
        """Return the groups' values of a key in the form that the method's setting has."""
        if key == "betas":
            return tuple(self._spread([float(group[key][i]) for group in self._groups]) for i in range(2))
        if role != "one_minus_momentum":
            return self._read(key)
        momentum = self._read(key)
        if isinstance(momentum, Tensor) or not 0 <= momentum < 1:
            name = name_for(method, role)
            raise InputError(
                f"{method.name}'s momentum is 1 - {name}. It must be in [0, 1), and the same in all groups"
            )
        return _scaled(value_for(method, role), (1 - momentum) / (1 - self._defaults[key]))

    def _is_changed(self, key: str) -> bool:
        return any(group[key] != self._defaults[key] for group in self._groups)

    def _read(self, key: str) -> Setting:
        return self._spread([float(group[key]) for group in self._groups])

    def _spread(self, values: list[float]) -> Setting:
        """Turn a number for each parameter tensor into one for all if they agree, and else into a row of `d`."""
        if len(set(values)) == 1:
            return values[0]
        pairs = zip(self._layout.tensors.values(), values, strict=True)
        return torch.cat([p.new_full((p.numel(),), value, dtype=self._dtype) for p, value in pairs])


def _require_all_used(group: Group, defaults: Group) -> None:
    """Refuse a key that would take effect in one of PyTorch's optimizers, and has none with this method."""
    for key, value in group.items():
        if key in NEUTRAL_VALUES and key not in defaults and value != NEUTRAL_VALUES[key]:
            raise InputError(
                f"a parameter group has {key} = {value!r}, which this method does not use. Remove it. ChocoSGD "
                'takes momentum with local="momentum", and betas and eps with local="adamw"'
            )


def _further_keys(method: Method) -> dict[str, Role]:
    """Return the keys that a group has beside `lr`, `weight_decay` and `maximize`, each with its setting's role."""
    if name_for(method, "one_minus_momentum"):
        return {"momentum": "one_minus_momentum"}
    roles = ROLES_OF_UPDATE.get(value_for(method, "local_update"), ["momentum", "betas", "eps"])
    return {role: role for role in roles if isinstance(value_for(method, role), float | tuple)}


def _scaled(setting: Any, scale: Setting) -> Any:
    if not isinstance(setting, Schedule):
        return setting * scale
    fields = {key: getattr(setting, key) for key in Schedule.model_fields}
    return _Scaled.model_construct(**fields, inner=setting, scale=scale)


class _Scaled(Schedule):
    """A schedule times a scale, which may be a row and so cannot go into its `value`."""

    inner: Any
    scale: Any

    def __call__(self, t: int) -> float:
        return self.inner(t) * self.scale

    def factor(self, t: int) -> float:
        return self.inner.factor(t) * self.scale
