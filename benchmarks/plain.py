"""Three methods as they are usually written: a Python loop over the agents, in PyTorch or, for linear models, NumPy.

Each starts where a fresh `Run` stands, on its data and with its draws, and yields the point after every step. So
`speed.py` can see that both compute the same before it times them.
"""

from copy import deepcopy
from itertools import count

import numpy as np
import torch
from scipy.special import expit
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from thinwire.kernels import linear, random


def shards_of(objective):
    return [objective.task.train.take(i, slice(0, size)) for i, size in enumerate(objective.sizes)]


def by_autograd(task):
    model = deepcopy(task.module)

    def gradient(x, inputs, labels):
        vector_to_parameters(x, model.parameters())
        model.zero_grad()
        task.loss(model(inputs), labels).backward()
        return parameters_to_vector(parameter.grad for parameter in model.parameters())

    return gradient


def logistic(x, inputs, labels):
    return (expit(inputs @ x) - labels) @ inputs / len(labels)


def sigmoid_linear(x, inputs, labels):
    p = expit(inputs @ x.reshape(-1, inputs.shape[1]).T)
    slopes = p * (1 - p)
    slopes[np.arange(len(labels)), labels] *= -1
    return (slopes.T @ inputs).ravel() / len(labels)


def batch_gradients(run):
    """`gradients(X, t)`, which gives each agent's on its batch of step t."""
    objective, task = run.objective, run.objective.task
    closed_form = {linear.LOGISTIC: logistic, linear.SIGMOID: sigmoid_linear}.get(task.link)
    gradient, shards = closed_form or by_autograd(task), shards_of(objective)
    if closed_form:
        shards = [(inputs.numpy(), labels.numpy()) for inputs, labels in shards]

    def gradients(X, t):
        G = task.l2 * X
        rows, points = (G.numpy(), X.numpy()) if closed_form else (G, X)
        for i, batch in enumerate(objective.rows_at(t, run.method.batch_size)):
            rows[i] += gradient(points[i], shards[i][0][batch], shards[i][1][batch])
        return G

    return gradients


def top_five_percent(rows):
    kept = rows.abs().topk(rows.shape[1] // 20, sorted=False).indices
    return torch.zeros_like(rows).scatter_(1, kept, rows.gather(1, kept))


def mixing_matrix(run):
    return torch.tensor(run.network.graph.matrix.toarray(), dtype=run.x.dtype)


def docom(run):
    method, gradients = run.method, batch_gradients(run)
    X, V, Y = (rows.clone() for rows in (run.state.x, run.state.v, run.state.y))
    X_hat, Y_hat, M = X.clone(), torch.zeros_like(Y), mixing_matrix(run) - torch.eye(len(X))
    for t in count(1):
        before = gradients(X, t)
        X -= method.lr(t) * Y
        X_hat += top_five_percent(X - X_hat)
        X += method.consensus_step(t) * M @ X_hat
        estimate = gradients(X, t) + (1 - method.beta(t)) * (V - before)
        Y += estimate - V
        V = estimate
        Y_hat += top_five_percent(Y - Y_hat)
        Y += method.consensus_step(t) * M @ Y_hat
        yield X


def dsgd(run):
    X, W, gradients = run.x.clone(), mixing_matrix(run), batch_gradients(run)
    for t in count(1):
        X = W @ X - run.method.lr(t) * gradients(X, t)
        yield X


def cfgd(run):
    """With `rand-k:1`. Each agent works out its whole fractional gradient, and then sends one entry."""
    objective, rule, D, x = run.objective, run.method.caputo, run.step_size, run.x.clone()
    shards = [(inputs.numpy(), labels.float().numpy()) for inputs, labels in shards_of(objective)]

    def penalty_slope(x):
        return 2 * objective.task.nonconvex * x / (1 + x * x) ** 2

    def fractional_gradient(x, inputs, labels):
        scores, result = inputs @ x, np.zeros_like(x)
        reach = rule.mu * (logistic(x, inputs, labels) + penalty_slope(x))
        for node, weight in zip(*(values.tolist() for values in rule.quadrature), strict=True):
            errors = expit(scores[:, None] + inputs * node * reach) - labels[:, None]
            result += weight * ((inputs * errors).mean(0) + penalty_slope(x + node * reach))
        return result

    for t in count(1):
        mean, picks = np.zeros_like(x.numpy()), random.subsets(objective.keys(t, random.MESSAGE), len(x), 1)
        for shard, j in zip(shards, picks, strict=True):
            mean[j] += len(x) / len(shards) * fractional_gradient(x.numpy(), *shard)[j]
        x -= D @ torch.from_numpy(mean)
        yield x


LOOPS = {"docom": docom, "dsgd": dsgd, "cfgd-1": cfgd}
