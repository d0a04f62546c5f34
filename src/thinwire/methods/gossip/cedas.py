"""CEDAS: exact diffusion with compressed messages."""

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
    """Compressed exact diffusion.

    Each agent learns a correction `Z`, which cancels the pull of its own data away from the common optimum. That does
    the work of a gradient tracker, with one compressed stream in place of two.

    η is `lr`, γ is `consensus_step`, α is `alpha` and Q is `compressor`. The rows of `X` are the agents' points, `Xh`
    holds their public copies, `g` gives their gradients, and `M = W - I` for the mixing matrix `W`. From the common
    point `X0` it starts with `X = X0 - η g(X0)`, `Xh = X0` and `Z = 0`.

        H  = X - η g(X)
        P  = Xh + Q(H - Z - Xh)
        Xh = Xh + α (P - Xh)
        Z  = Z - γ/2 M P
        X  = H - Z

    Gossip changes `Z`, and `Z` moves `X` at every step, as a velocity does. So the agents swing ever wider if `P` lags
    behind `H - Z`, as it does when Q is a contraction. `unbiased` removes that lag: Q is then the compressor's unbiased
    form, or if it has none, the compressor divided by α. This needs α to be at most the compressor's δ, which is
    `1 / (1 + ω)` for an unbiased one. By default α is that limit, and `unbiased` is true.

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = CEDAS(lr=0.1, compressor="top-k:1")
        >>> thinwire.run(problem, method, "ring", steps=100).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    Reference:
        Huang and Pu, "CEDAS: A Compressed Decentralized Stochastic Gradient Method with Improved Convergence", 2023.
    """

    name = "cedas"

    alpha: float | None = Field(default=None, gt=0, le=1)
    unbiased: bool | None = None

    _in_unbiased_form: bool = PrivateAttr(False)
    """Whether the stream uses the compressor's unbiased form, rather than its contraction."""
    _gain: float = PrivateAttr(1.0)
    """What the stream's messages are multiplied by to give Q: `1 / α` if that stands in for an unbiased form."""

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        network.require_fixed("its gossip drives a velocity, which swings ever wider if flows come late or seldom")
        # The order matters, as α follows from the compressor, and γ from α.
        self._check_compressors(network)
        with_alpha = self._with_alpha_and_form(network.context)
        return CompressedMethod.prepare(with_alpha, x, objective, network)

    def automatic_step(self, compressor: Compressor, network: Network) -> float:
        if self.unbiased and self.alpha:
            return diffusion_step(compressor, network.context, network.graph, self.alpha)
        return super().automatic_step(compressor, network)

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        x_hat = CompressedGossip(network, self.compressor, x, unbiased=self._in_unbiased_form, tracker=False)
        first_x = x - self.lr(0) * objective.gradient(x, 0)
        return State(x=first_x, z=torch.zeros_like(x), x_hat=x_hat)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        assert self.alpha is not None
        h = s.x - self.lr(t) * objective.gradient(s.x, t)
        s.x_hat.send(h - s.z, rate=self.alpha * self._gain)
        # Xh has just moved by α Q(...), so P is the new Xh plus the remaining (1 - α) Q(...).
        mixed_p = s.x_hat.mixed
        mixed_p += (1 - self.alpha) * self._gain * s.x_hat.mixed_increment
        s.z -= self.consensus_step(t) / 2 * mixed_p
        s.x = h - s.z

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        remark = "" if self.unbiased else ", with Q as a contraction"
        return {"alpha": f"{self.alpha:.4g}{remark}"}

    def _with_alpha_and_form(self, context: Context) -> Self:
        """Return a copy with `alpha` and `unbiased` filled in, or refuse a pair of them that would diverge."""
        delta = self.compressor.as_contraction(context).delta(context) or 1.0
        has_unbiased_form = self.compressor.omega(context) is not None
        alpha = self.alpha or delta
        is_at_most_delta = alpha <= delta * (1 + 1e-9)

        unbiased = self.unbiased
        if unbiased is None:
            # A user who gives α gets the contraction, unless the compressor is itself unbiased and α suits that.
            unbiased = self.alpha is None or (has_unbiased_form and is_at_most_delta)
            if not unbiased and delta * (1 + alpha) < 1:
                log.warning("with %s and alpha = %g, CEDAS may diverge. Leave out alpha", self.compressor, alpha)
        if unbiased:
            _require_whole_entries(self.compressor, context)
            if not is_at_most_delta:
                raise InputError(f"with unbiased = true, {self.compressor} needs alpha <= {delta:.4g}. Leave out alpha")

        prepared = self.model_copy(update={"alpha": alpha, "unbiased": unbiased})
        prepared._in_unbiased_form = unbiased and has_unbiased_form
        prepared._gain = 1 / alpha if unbiased and not has_unbiased_form else 1.0
        return prepared


def _require_whole_entries(compressor: Compressor, context: Context) -> None:
    """Refuse a biased compressor that may pass on only a small part of an entry that it sends.

    That happens where entries share one magnitude, as with `sign`. The lag then grows with the entry, and no fixed
    gain makes up for it.
    """
    if any(part.omega is None and part.delta < part.entries / 2 for part in probe_parts(compressor, context)):
        raise InputError(
            f"{compressor} can pass on only a small part of a large entry, and that makes CEDAS diverge. Use top-k, "
            "rand-k or qsgd, or keep this compressor and use docom, beer or choco-sgd"
        )
