"""What the tests of privacy share."""

import math

import torch
from scipy.optimize import brentq
from scipy.stats import norm

import thinwire as tw


def gaussian_epsilon(mu, delta):
    """The exact ε of telling N(0, 1) from N(mu, 1), by Balle and Wang's formula. It owes nothing to Opacus."""

    def excess(epsilon):
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu) - delta

    return brentq(excess, 0, 200)


def inputs_as_gradients(shards, **options):
    """A problem that starts at zero, and in which each row's gradient is that row."""
    model = torch.nn.Linear(shards[0].shape[1], 1, bias=False, dtype=shards[0].dtype)
    torch.nn.init.zeros_(model.weight)
    pairs = [(rows, torch.zeros(len(rows))) for rows in shards]
    return tw.Problem(model, lambda output, _: output.mean(), pairs, **options)


def blobs(agents=3, rows=200, **options):
    """Two classes that a line tells apart, under the built-in softmax."""
    generator = torch.Generator().manual_seed(0)
    shards = []
    for _ in range(agents):
        labels = torch.randint(2, (rows,), generator=generator)
        shards.append((torch.randn(rows, 5, generator=generator).double() + 2 * labels[:, None] - 1, labels))
    return tw.Problem("softmax", None, shards, **options)


def spent(summary):
    """Each run's `privacy`, in the order of the methods and seeds."""
    return [run["privacy"] for method in summary["methods"].values() for run in method["runs"]]
