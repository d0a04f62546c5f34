"""LEAF's synthetic tasks (Caldas et al., 2018), at the size of the DoCoM paper."""

import numpy as np

from thinwire.data.samples import Samples, Split

SEED, TASKS, FEATURES, CLASSES = 931231, 25, 1000, 5


def leaf_synthetic() -> Split:
    sizes = np.minimum(np.random.RandomState(SEED).lognormal(3, 2, TASKS).astype(int) + 5, 1000)
    rng = np.random.RandomState(SEED)
    weights = rng.normal(size=(FEATURES + 1, CLASSES))
    centre = rng.normal(rng.normal())
    deviations = np.arange(1, FEATURES + 1) ** -0.6
    inputs, labels = [], []
    for size in sizes:
        rng.random_sample()  # LEAF draws the task's cluster here, though there is only one
        rows = rng.normal(rng.normal(rng.normal(), 1, FEATURES), deviations, (size, FEATURES))
        scores = (weights[0] + rows @ weights[1:]) * rng.normal(centre, 0.1)
        inputs.append(rows)
        labels.append(np.argmax(scores + rng.normal(0, 0.1, scores.shape), axis=1))
    users = np.repeat(np.arange(TASKS), sizes).astype(str)
    samples = Samples("leaf-synthetic", np.concatenate(inputs), np.concatenate(labels), users, classes=CLASSES)
    training = np.concatenate([np.arange(size) < size * 3 // 5 for size in sizes])
    return samples.take(training), samples.take(~training)
