"""CEDAS."""

import logging
from typing import Self

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.errors import InputError
from thinwire.exchange.gossip import CompressedGossip
from thinwire.exchange.network import Network
from thinwire.methods.base import Facts, State
from thinwire.methods.gossip.compressed import CompressedMethod
from thinwire.objectives.objective import Objective
from thinwire.stepsizes.consensus import diffusion_step, probe_parts

log = logging.getLogger("thinwire")


class CEDAS(CompressedMethod):
    """Compressed exact diffusion. α is `alpha`. It starts from `X = X0 - η g(X0)` and `Z = 0`.

        H  = X - η g(X)
        P  = Xh + Q(H - Z - Xh);   Xh = Xh + α (P - Xh)
        Z  = Z - γ/2 M P
        X  = H - Z

    `Z` is a velocity, so it swings ever wider if `P` lags behind `H - Z`, as it does when Q is a contraction. With
    `unbiased`, Q is the compressor's unbiased form, or if it has none, the compressor divided by α. Then α is at most
    δ, which is `1 / (1 + ω)` for an unbiased compressor. That limit is the default.

    Huang and Pu, 2023.
    """

    name = "cedas"

    alpha: float | None = Field(default=None, gt=0, le=1)
    unbiased: bool | None = None

    _in_unbiased_form: bool = PrivateAttr(False)
    _gain: float = PrivateAttr(1.0)
    """What Q multiplies the messages by."""

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        network.require_fixed("its gossip drives a velocity, which swings ever wider if flows come late or seldom")
        self._check_compressors(network)  # first, as γ follows from α, and α from the compressor
        return CompressedMethod.prepare(self._with_form(network.context), x, objective, network)

    def automatic_step(self, compressor: Compressor, network: Network) -> float:
        if self.unbiased and self.alpha:
            return diffusion_step(compressor, network.context, network.graph, self.alpha)
        return super().automatic_step(compressor, network)

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        x_hat = CompressedGossip(network, self.compressor, x, unbiased=self._in_unbiased_form, tracker=False)
        return State(x=x - self.lr(0) * objective.gradient(x, 0), z=torch.zeros_like(x), x_hat=x_hat)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        assert self.alpha is not None
        h = s.x - self.lr(t) * objective.gradient(s.x, t)
        s.x_hat.send(h - s.z, rate=self.alpha * self._gain)
        mixed_p = s.x_hat.mixed
        mixed_p += (1 - self.alpha) * self._gain * s.x_hat.mixed_increment
        s.z -= self.consensus_step(t) / 2 * mixed_p
        s.x = h - s.z

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        return {"alpha": f"{self.alpha:.4g}" + ", with Q as a contraction" * (not self.unbiased)}

    def _with_form(self, context: Context) -> Self:
        """With α and the form of Q settled."""
        limit = self.compressor.as_contraction(context).delta(context) or 1.0
        alpha, has_unbiased_form = self.alpha or limit, self.compressor.omega(context) is not None
        is_within, unbiased = alpha <= limit * (1 + 1e-9), self.unbiased
        if unbiased is None:  # a given α keeps the contraction, unless it suits a form that is unbiased as it stands
            unbiased = self.alpha is None or (has_unbiased_form and is_within)
            if not unbiased and limit * (1 + alpha) < 1:
                log.warning("with %s and alpha = %g, CEDAS may diverge. Leave out alpha", self.compressor, alpha)
        if unbiased:
            _require_whole_entries(self.compressor, context)
            if not is_within:
                raise InputError(f"with unbiased = true, {self.compressor} needs alpha <= {limit:.4g}. Leave out alpha")
        ready = self.model_copy(update={"alpha": alpha, "unbiased": unbiased})
        ready._in_unbiased_form = unbiased and has_unbiased_form
        ready._gain = 1 / alpha if unbiased and not has_unbiased_form else 1.0
        return ready


def _require_whole_entries(compressor: Compressor, context: Context) -> None:
    """No fixed factor makes up for a lag that grows with the entry, as it does where entries share one magnitude."""
    if any(part.omega is None and part.delta < part.entries / 2 for part in probe_parts(compressor, context)):
        raise InputError(
            f"{compressor} can pass on only a small part of a large entry, and that makes CEDAS diverge. Use top-k, "
            "rand-k or qsgd, or keep this compressor and use docom, beer or choco-sgd"
        )
