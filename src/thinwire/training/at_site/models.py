"""The sites' mean model."""

from collections.abc import Callable

import torch
from torch import Tensor

from thinwire.objectives.flat import Layout
from thinwire.sites.averaging import LARGEST
from thinwire.sites.team import SiteTeam
from thinwire.training.replicas import pooled_buffers


def mean_over_sites(
    team: SiteTeam, x: Tensor, buffers: Layout, values: Tensor, is_stopped: Callable[[], bool] = bool
) -> tuple[Tensor, Tensor]:
    """The mean of the points `x`, and the buffers that go with it. `values` are this site's, in float64."""
    ours = {"x": x, "buffers": values, "squares": values.square(), LARGEST: torch.stack([values, -values])}
    mean = {name: tensor.to(x.device) for name, tensor in team.mean(ours, is_stopped).items()}
    highest, lowest = mean[LARGEST]
    middle = torch.where(highest == -lowest, highest, mean["buffers"])
    spread = torch.where(highest == -lowest, 0, mean["squares"] - middle.square()).clamp(min=0)
    return mean["x"], pooled_buffers(buffers, middle, spread, highest)
