"""The problem that methods are checked on: logistic regression on 60 rows, with smoothness near 1.

The rows are sorted by class, so the agents' data differs as much as it can.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import root
from scipy.special import expit

ROWS = 60
FEATURES = 8
L2 = 0.1

Shard = tuple[np.ndarray, np.ndarray]
"""The inputs and the labels of some rows."""


def rows() -> Shard:
    """Return all rows, which are the same at every call."""
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(ROWS, FEATURES)) * np.linspace(0.7, 1.4, FEATURES)
    weights = generator.normal(size=FEATURES)
    noise = generator.normal(size=ROWS)
    labels = (inputs @ weights + noise > 0).astype(np.int64)
    order = np.argsort(labels, kind="stable")
    return inputs[order], labels[order]


def shards(agents: int) -> list[Shard]:
    """Return the rows in equal parts, one for each agent."""
    inputs, labels = rows()
    return list(zip(np.split(inputs, agents), np.split(labels, agents), strict=True))


def optimum(shards: Sequence[Shard]) -> np.ndarray:
    """Return the optimum for shards of equal size. It is found by SciPy, so as not to rely on the code under test."""
    inputs = np.concatenate([inputs for inputs, _ in shards])
    labels = np.concatenate([labels for _, labels in shards])

    def gradient(x: np.ndarray) -> np.ndarray:
        return inputs.T @ (expit(inputs @ x) - labels) / len(labels) + L2 * x

    return root(gradient, np.zeros(FEATURES), tol=1e-14).x


def require(condition: object, message: str) -> None:
    """Raise `AssertionError` unless the condition holds. Unlike `assert`, this also works under `python -O`."""
    if not condition:
        raise AssertionError(message)
