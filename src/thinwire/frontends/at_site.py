"""A model in its user's own loop, at a site."""

import zlib

import torch
from torch import Tensor, nn

from thinwire.errors import InputError, RunError
from thinwire.objectives.flat import Layout, saved_buffers
from thinwire.sites.team import SiteTeam
from thinwire.training.at_site.models import mean_over_sites
from thinwire.transport.tensors import raw_bytes


class AtSite:
    """Make it once the set-up is over. `weights` are the trained ones, and a point has the type `dtype`."""

    def __init__(self, team: SiteTeam, weights: Layout, dtype: torch.dtype) -> None:
        self._team, self._member, self._weights, self._dtype = team, team.member, weights, dtype
        self._has_begun = not team.is_founder
        team.seal()
        if not team.is_founder:
            team.begin(None, is_start=False)
            self.keep_up(0)

    @property
    def step(self) -> int:
        return self._member.step

    def begin(self) -> None:
        """Before the method starts. Until then the user may load other weights, or a state."""
        if self._team.is_in_lockstep and not self.step:
            if len(set(self._team.gather(zlib.crc32(raw_bytes(self._point()))))) > 1:
                raise InputError("the sites' weights have come to differ. Load them before you make the optimizer")
        elif not self._has_begun:
            self._team.begin(self._point, is_start=not self.step)
        self._has_begun = True

    def go_back_to(self, step: int) -> None:
        """The method's state has been replaced, which the links' copies do not follow."""
        self._member.step = step
        if self._has_begun and not self._team.is_in_lockstep:
            self._member.drop_all("it has loaded a state")

    @torch.no_grad()
    def keep_up(self, step: int) -> bool:
        """After a step. Returns whether the model has taken a neighbour's weights, where the method must start anew."""
        self._team.averaging.pass_over_missed()
        self._team.lacks_mean = step > 0
        _, x = self._team.keep_up(step, self._point)
        if x is not None:
            self._weights.load(x)
            self._member.point = self._point
            torch.clear_autocast_cache()
        return x is not None

    def mean(self, model: nn.Module, x: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The sites' mean point, and the values for `saved_buffers`. `x` is ours, if it is finer than the weights."""
        x = self._point() if x is None else x
        if not x.isfinite().all():
            raise RunError("this site's weights are not finite, so it took no part in the mean")
        buffers, self._team.lacks_mean = saved_buffers(model), False
        return mean_over_sites(self._team, x, buffers, buffers.flatten(torch.float64))

    def _point(self) -> Tensor:
        return self._weights.flatten(self._dtype)
