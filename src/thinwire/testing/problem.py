"""The contract's problem: logistic regression on 60 rows sorted by class, with smoothness near 1."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import root
from scipy.special import expit

L2 = 0.1


def rows() -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(60, 8)) * np.linspace(0.7, 1.4, 8)
    labels = (inputs @ generator.normal(size=8) + generator.normal(size=60) > 0).astype(np.int64)
    order = np.argsort(labels, kind="stable")
    return inputs[order], labels[order]


def shards(agents: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return list(zip(*(np.split(part, agents) for part in rows()), strict=True))


def optimum(shards: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Of shards of one size, found without the library's own gradients."""
    inputs, labels = map(np.concatenate, zip(*shards, strict=True))
    return root(lambda x: inputs.T @ (expit(inputs @ x) - labels) / len(labels) + L2 * x, np.zeros(8), tol=1e-14).x


def require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)
