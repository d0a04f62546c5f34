"""A private step of `mlp` on MNIST with ten agents, against a loop over the agents with Opacus in each of its modes.

    python benchmarks/private_step.py [BATCH_SIZE ...]

Both take a step of DSGD on a ring: a Poisson sample, clipped gradients, noise, the update and one round of mixing.
Opacus gets rows that are already scaled, no DataLoader, and PyTorch's ordinary generator, which is its quickest.
"""

import statistics
import sys
import time
import warnings

import numpy as np
import torch
from measure import instance_of, milliseconds_per_step
from opacus.grad_sample import GradSampleModuleFastGradientClipping, wrap_model
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

from thinwire.objectives.models import mlp
from thinwire.training.run import Run

AGENTS = 10
LR = 0.1
CLIP = 1.0
MODES = ("ghost", "hooks", "ew", "functorch")
TURNS = 7
SECONDS_A_TURN = 0.5
LEAST_RATIO = 3


class OpacusAgent:
    def __init__(self, mode, inputs, labels, batch_size, noise):
        self.inputs = inputs
        self.labels = labels
        self.rate = batch_size / len(labels)
        model = mlp((1, 28, 28), 10)
        self.parameters = list(model.parameters())
        optimizer = torch.optim.SGD(self.parameters, lr=LR)
        options = {"noise_multiplier": noise, "max_grad_norm": CLIP, "expected_batch_size": batch_size}
        self.loss = torch.nn.CrossEntropyLoss()
        if mode == "ghost":
            self.model = GradSampleModuleFastGradientClipping(model, max_grad_norm=CLIP, use_ghost_clipping=True)
            self.optimizer = DPOptimizerFastGradientClipping(optimizer, **options)
            self.loss = DPLossFastGradientClipping(self.model, self.optimizer, self.loss)
        else:
            self.model = wrap_model(model, grad_sample_mode=mode)
            self.optimizer = DPOptimizer(optimizer, **options)

    def step(self):
        rows = (torch.rand(len(self.labels)) < self.rate).nonzero()[:, 0]
        self.optimizer.zero_grad(set_to_none=True)
        self.loss(self.model(self.inputs[rows]), self.labels[rows]).backward()
        self.optimizer.step()


class OpacusLoop:
    def __init__(self, mode, instance, batch_size, noise):
        shards = instance.task.train
        data = [shards.take(agent, np.arange(size)) for agent, size in enumerate(shards.sizes)]
        self.agents = [OpacusAgent(mode, *rows, batch_size, noise) for rows in data]
        identity = torch.eye(AGENTS)
        self.ring = (identity + identity.roll(1, 0) + identity.roll(-1, 0)) / 3

    def milliseconds_per_step(self, steps):
        began = time.perf_counter()
        for _ in range(steps):
            for agent in self.agents:
                agent.step()
            self._mix()
        return 1000 * (time.perf_counter() - began) / steps

    @torch.no_grad()
    def _mix(self):
        for layers in zip(*(agent.parameters for agent in self.agents), strict=True):
            mixed = self.ring @ torch.stack(layers).flatten(1)
            for layer, values in zip(layers, mixed, strict=True):
                layer.copy_(values.view_as(layer))


def compare(batch_size):
    """Time all in turns, and return how many times as fast thinwire is as Opacus's best mode."""
    method = {"name": "dsgd", "lr": LR, "batch_size": batch_size}
    privacy = {"epsilon": 1, "clip": CLIP}
    instance, method = instance_of("mnist", AGENTS, "by-class", {"name": "mlp"}, method, privacy=privacy, steps=5000)
    run = Run(method, instance)
    noise = run.private_objective.allowance.grants[0].noise_multiplier
    timers = {"thinwire": lambda steps: milliseconds_per_step(run, steps)}
    for mode in MODES:
        timers[f"Opacus, {mode}"] = OpacusLoop(mode, instance, batch_size, noise).milliseconds_per_step
    steps = {}
    for name, timer in timers.items():
        timer(1)
        steps[name] = max(1, int(1000 * SECONDS_A_TURN / timer(1)))
    times = {name: [] for name in timers}
    for _ in range(TURNS):
        for name, timer in timers.items():
            times[name].append(timer(steps[name]))
    medians = {name: statistics.median(each) for name, each in times.items()}
    ratio = min(value for name, value in medians.items() if name != "thinwire") / medians["thinwire"]
    listed = "; ".join(f"{name} {value:.1f} ms" for name, value in medians.items())
    print(
        f"batches of {batch_size}, {torch.get_num_threads()} threads: {listed}. thinwire is {ratio:.1f} times as fast"
    )
    return ratio


def main():
    warnings.simplefilter("ignore")  # Opacus's hooks warn of inputs that need no gradient
    first, *_ = [compare(int(size)) for size in sys.argv[1:] or (16, 64, 256)]
    sys.exit(0 if first >= LEAST_RATIO else 1)


if __name__ == "__main__":
    main()
