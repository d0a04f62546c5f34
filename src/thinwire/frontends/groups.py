"""PyTorch's parameter groups, as a method's settings."""

from typing import Any

import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.methods.base import Method
from thinwire.methods.roles import Role, name_for, step_setting, value_for
from thinwire.methods.schedule import Schedule, base_value
from thinwire.parameters import Layout

Group = dict[str, Any]

UNUSED = {"momentum": 0, "dampening": 0, "nesterov": False, "amsgrad": False, "centered": False, "lr_decay": 0}
UNUSED |= dict.fromkeys(("betas", "eps", "alpha", "rho", "momentum_decay", "decoupled_weight_decay"))  # type: ignore[arg-type]
"""Keys of PyTorch's optimizers, each with the value at which it does nothing. Other keys are the user's own."""


def group_defaults(method: Method) -> Group:
    """The method's own values, under the names that PyTorch's schedulers know."""
    knob, decay = step_setting(method), value_for(method, "weight_decay") or 0.0
    defaults = {"lr": base_value(getattr(method, knob)) if knob else 1.0, "weight_decay": decay, "maximize": False}
    for key, role in _roles(method).items():
        value = value_for(method, role)
        defaults[key] = 1 - base_value(value) if role == "one_minus_momentum" else value
    return defaults


class Groups:
    """Schedulers and users may change a group at any time, so it is read at every step."""

    def __init__(self, groups: list[Group], defaults: Group, layout: Layout, dtype: torch.dtype) -> None:
        group_of = {parameter: group for group in groups for parameter in group["params"]}
        self._groups = [group_of[parameter] for parameter in layout.tensors.values()]
        self._defaults, self._layout, self._dtype = defaults, layout, dtype
        for key, value in ((key, value) for group in groups for key, value in group.items()):
            if key in UNUSED and key not in defaults and value != UNUSED[key]:
                raise InputError(
                    f"a parameter group has {key} = {value!r}, which this method does not use. Remove it. ChocoSGD "
                    'takes momentum with local="momentum", and betas and eps with local="adamw"'
                )

    def settings(self, method: Method) -> tuple[Method, Tensor | float, Tensor | float]:
        """The method for this step, the sign of its gradient, and the weight decay that it leaves to the gradient."""
        changes: dict[str, Any] = {}
        if knob := step_setting(method):
            changes[knob] = _scaled(getattr(method, knob), self._each("lr") / self._defaults["lr"])
        elif self._differs("lr"):
            raise InputError(f"{method.name} has no lr, so a group's or a scheduler's cannot apply. Remove it")
        for key, role in _roles(method).items():
            if self._differs(key):
                changes[name_for(method, role)] = self._changed(method, key, role)
        decay = self._each("weight_decay")
        if name := name_for(method, "weight_decay"):
            changes[name], decay = decay, 0.0
        return method.model_copy(update=changes), 1 - 2 * self._each("maximize"), decay

    def _changed(self, method: Method, key: str, role: Role) -> Any:
        if key == "betas":
            return tuple(self._spread([float(group[key][i]) for group in self._groups]) for i in range(2))
        if role != "one_minus_momentum":
            return self._each(key)
        if isinstance(momentum := self._each(key), Tensor) or not 0 <= momentum < 1:
            name = name_for(method, role)
            raise InputError(
                f"{method.name}'s momentum is 1 - {name}. It must be in [0, 1), and the same in all groups"
            )
        return _scaled(value_for(method, role), (1 - momentum) / (1 - self._defaults[key]))

    def _differs(self, key: str) -> bool:
        return any(group[key] != self._defaults[key] for group in self._groups)

    def _each(self, key: str) -> Tensor | float:
        return self._spread([float(group[key]) for group in self._groups])

    def _spread(self, values: list[float]) -> Tensor | float:
        """One number if the parameter tensors agree, and else one for each of the `d` values."""
        if len(set(values)) == 1:
            return values[0]
        pairs = zip(self._layout.tensors.values(), values, strict=True)
        return torch.cat([p.new_full((p.numel(),), value, dtype=self._dtype) for p, value in pairs])


def _roles(method: Method) -> dict[str, Role]:
    """The role of the method's setting for each further key of a group."""
    if name_for(method, "one_minus_momentum"):
        return {"momentum": "one_minus_momentum"}
    updates: dict[str, list[Role]] = {"sgd": [], "momentum": ["momentum"], "adamw": ["betas", "eps"]}
    used = updates.get(value_for(method, "local_update"), updates["momentum"] + updates["adamw"])
    return {role: role for role in used if isinstance(value_for(method, role), float | tuple)}


def _scaled(setting: Any, scale: Tensor | float) -> Any:
    if not isinstance(setting, Schedule):
        return setting * scale
    return _Scaled.model_construct(
        **{key: getattr(setting, key) for key in Schedule.model_fields}, inner=setting, scale=scale
    )


class _Scaled(Schedule):
    inner: Any
    scale: Any

    def __call__(self, t: int) -> float:
        return self.inner(t) * self.scale

    def factor(self, t: int) -> float:
        return self.inner.factor(t) * self.scale
