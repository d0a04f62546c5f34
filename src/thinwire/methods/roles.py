"""Code that serves all methods asks for a setting by its role, and the method says which one that is."""

from typing import Any, Literal, Protocol

Role = Literal[
    "step_size",
    "step_scale",  # multiplies a step size that theory sets
    "step_matrix",  # given, it spares the search for one
    "gossip_step",
    "gradient_weight",  # of the new gradient in a running estimate
    "curvature_weight",  # unless it is 0, the method needs second derivatives
    "first_batch",
    "compressor",
    "local_steps",  # between two rounds
    # These answer to the keys of PyTorch's parameter groups.
    "weight_decay",
    "momentum",
    "one_minus_momentum",
    "betas",
    "eps",
    "local_update",  # "sgd", "momentum" or "adamw": which of those are in use
]
Roles = dict[Role, str]

USUAL: Roles = {
    "step_size": "lr",
    "step_scale": "step_scale",
    "gossip_step": "consensus_step",
    "gradient_weight": "beta",
    "first_batch": "initial_batch_size",
    "compressor": "compressor",
    "local_steps": "local_steps",
    "weight_decay": "weight_decay",
    "momentum": "momentum",
    "betas": "decays",
    "eps": "eps",
    "local_update": "local",
}
"""A setting with one of these names has its role, unless the method's `setting_roles` give that to another."""


class HasRoles(Protocol):
    @property
    def setting_roles(self) -> Roles: ...


def name_for(method: HasRoles, role: Role) -> str:
    """The name of the method's setting with this role, or "" if it has none."""
    name = (USUAL | method.setting_roles).get(role, "")
    return name if hasattr(method, name) else ""


def value_for(method: HasRoles, role: Role) -> Any:
    """That setting's value, or None."""
    return getattr(method, name_for(method, role), None)


def step_setting(method: HasRoles) -> str:
    """The one that scales the method's steps: its step size, or the scale where theory sets that."""
    roles: tuple[Role, ...] = ("step_size", "step_scale")
    return next((name_for(method, role) for role in roles if value_for(method, role)), "")


def round_steps(method: HasRoles) -> int:
    """The steps from one of a method's rounds to the next."""
    local_steps = value_for(method, "local_steps")
    return max(1, local_steps) if isinstance(local_steps, int) else 1
