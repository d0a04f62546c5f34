"""Finds a method's settings by what they do, whatever they are called.

Tuning, `inspect`, PyTorch's schedulers and the advice after a divergence serve every method, including a user's. So
they ask for a *role*, such as "step_size", and get the setting that has it: `lr` as a rule, or the one that the
method's `setting_roles` names.
"""

from typing import Any, Literal, Protocol

Role = Literal[
    "step_size",
    "step_scale",  # multiplies a step size that theory sets
    "step_matrix",  # a matrix step size. If it is given, none is worked out
    "gossip_step",  # how far an agent moves towards its neighbours
    "gradient_weight",  # the weight of the new gradient in a running estimate
    "curvature_weight",  # unless it is 0, the method needs second derivatives
    "first_batch",  # the size of the batch for the first gradient
    "compressor",
    "local_steps",  # the steps between two rounds
    # These match the keys of PyTorch's parameter groups.
    "weight_decay",
    "momentum",
    "one_minus_momentum",
    "betas",
    "eps",
    "local_update",  # "sgd", "momentum" or "adamw", which decides which of those keys are in use
]
Roles = dict[Role, str]

USUAL_NAMES: Roles = {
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
    """What this module needs of a `Method`, which it cannot import, as `Method` imports the roles."""

    @property
    def setting_roles(self) -> Roles: ...


def name_for(method: HasRoles, role: Role) -> str:
    """Return the name of the method's setting with this role, or "" if it has none."""
    name = (USUAL_NAMES | method.setting_roles).get(role, "")
    return name if hasattr(method, name) else ""


def value_for(method: HasRoles, role: Role) -> Any:
    """Return the value of the method's setting with this role, or None if it has none."""
    return getattr(method, name_for(method, role), None)


def step_setting(method: HasRoles) -> str:
    """Return the name of the setting that scales the method's steps, or "" if there is none.

    That is its step size, or where theory sets the step size, the factor on it.
    """
    if value_for(method, "step_size"):
        return name_for(method, "step_size")
    if value_for(method, "step_scale"):
        return name_for(method, "step_scale")
    return ""


def round_steps(method: HasRoles) -> int:
    """Return the number of steps from one of the method's rounds to the next."""
    local_steps = value_for(method, "local_steps")
    return max(1, local_steps) if isinstance(local_steps, int) else 1
