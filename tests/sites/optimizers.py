"""Small optimizers that keep a copy of the weights, or wrap another, in the ways that published ones do."""

import torch
from torch.optim import SGD, Optimizer

LR = 0.02


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Stepwise(Optimizer):
    """Calls `update` for each weight. Most subclasses take the steps of plain SGD, each in its own way."""

    def __init__(self, params, lr=LR):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in weights_of(self):
            self.update(weight, self.state[weight], self.param_groups[0]["lr"])


class MasterInState(Stepwise):
    def update(self, weight, state, lr):
        master = state.setdefault("master", weight.to(torch.float64, copy=True))
        weight.copy_(master.sub_(weight.grad, alpha=lr))


class Anchored(Stepwise):
    """Dual averaging: the start, less the sum of all gradients."""

    def update(self, weight, state, lr):
        start = state.setdefault("start", weight.clone())
        total = state.setdefault("total", torch.zeros_like(weight)).add_(weight.grad)
        weight.copy_(start - lr * total)


class MastersInList(Stepwise):
    def __init__(self, params, lr=LR):
        super().__init__(params, lr)
        self.masters = [weight.detach().clone() for weight in weights_of(self)]

    def update(self, weight, state, lr):
        (master,) = (master for master in self.masters if master.shape == weight.shape)
        weight.copy_(master.sub_(weight.grad, alpha=lr))


class FlatMaster(Optimizer):
    """It takes the model, so no stand-in can be made of it."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": LR})
        self.flat = torch.cat([weight.detach().flatten() for weight in weights_of(self)])

    @torch.no_grad()
    def step(self):
        weights = weights_of(self)
        self.flat -= LR * torch.cat([weight.grad.flatten() for weight in weights])
        for weight, part in zip(weights, self.flat.split([weight.numel() for weight in weights]), strict=True):
            weight.copy_(part.view_as(weight))


class ScheduleFree(Stepwise):
    """Gradients are taken between the iterate `z` and its average, which `eval` turns the weights into."""

    BETA = 0.9

    def update(self, weight, state, lr):
        z = state.setdefault("z", weight.clone())
        state["steps"] = state.get("steps", 0) + 1
        share = 1 / state["steps"]
        weight.lerp_(z, share).add_(weight.grad, alpha=lr * (self.BETA * (1 - share) - 1))
        z.sub_(weight.grad, alpha=lr)

    @torch.no_grad()
    def eval(self):
        for weight in weights_of(self):
            weight.lerp_(self.state[weight]["z"], 1 - 1 / self.BETA)


class ScaledCopy(Stepwise):
    """Its point is there only as a multiple, as in FTRL."""

    def update(self, weight, state, lr):
        scaled = state.setdefault("scaled", -weight / lr).add_(weight.grad)
        weight.copy_(-lr * scaled)


class FromZero(Stepwise):
    """Dual averaging that knows no start."""

    def update(self, weight, state, lr):
        weight.copy_(-lr * state.setdefault("total", torch.zeros_like(weight)).add_(weight.grad))


class SelfTuning(Optimizer):
    """Its step size grows with the way that it has come: by the weights if it `measures`, and else by its own steps."""

    def __init__(self, params, measures):
        super().__init__(params, {"d": 1e-6, "measures": measures})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            if group["measures"]:
                way = state.setdefault("start", weight.clone()) - weight
            else:
                way = state.setdefault("way", torch.zeros_like(weight)).add_(weight.grad.sign(), alpha=group["d"])
            if weight.grad.any():
                group["d"] = max(group["d"], min(float(way.abs().max()), LR))
            weight.sub_(weight.grad.sign(), alpha=group["d"])


class Wrapper(Optimizer):
    """It shares the groups of the optimizer inside it, and does not call its parent's constructor."""

    def __init__(self, inner):
        self._wrapped = inner
        self.param_groups = inner.param_groups

    def step(self):
        self._wrapped.step()


class PlainWrapper:
    """It is no `Optimizer`, and keeps the one inside it in a list."""

    def __init__(self, inner):
        self.parts = [inner]

    @property
    def param_groups(self):
        return self.parts[0].param_groups

    def step(self):
        self.parts[0].step()


class Lookahead(Wrapper):
    """Every fourth step, the slow weights go a share `alpha` of the way to the fast ones, which start again there."""

    def __init__(self, inner, alpha=0.5):
        super().__init__(inner)
        self.alpha = alpha
        self.steps = 0
        self.slow = {weight: weight.detach().clone() for weight in weights_of(inner)}

    @torch.no_grad()
    def step(self):
        super().step()
        self.steps += 1
        if self.steps % 4 == 0:
            for weight, slow in self.slow.items():
                weight.copy_(slow.lerp_(weight, self.alpha))


class Averaging(Wrapper):
    """It keeps a running average of the weights."""

    def __init__(self, inner):
        super().__init__(inner)
        self.average = [weight.detach().clone() for weight in weights_of(inner)]

    @torch.no_grad()
    def step(self):
        super().step()
        for average, weight in zip(self.average, weights_of(self), strict=True):
            average.lerp_(weight, 0.05)


class Both(Optimizer):
    """One optimizer for the matrices and one for the rest."""

    def __init__(self, model):
        self.parts = [SGD([model.weight], LR), SGD([model.bias], LR)]
        self.param_groups = [group for part in self.parts for group in part.param_groups]
