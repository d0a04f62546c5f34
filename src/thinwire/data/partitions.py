"""Sharing the rows of one data set among agents."""

import math

import numpy as np

from thinwire.data.samples import Samples, factorize
from thinwire.errors import InputError, unknown

PARTITIONS = {
    "iid": "shuffled, then cut evenly",
    "contiguous": "cut evenly in file order",
    "by-class": "one class each if there are as many agents as classes, else sorted by label and cut evenly",
    "dirichlet:ALPHA": "each class shared in Dirichlet proportions; a small ALPHA gives very different agents",
    "by-user": "whole users, writers or sites in file order, one or several to an agent",
}


def parse_partition(text: str) -> tuple[str, float]:
    """The partition's name, and ALPHA if it has one."""
    name, _, argument = text.partition(":")
    if name != "dirichlet":
        if text not in PARTITIONS:
            raise unknown("partition", text, PARTITIONS)
        return name, math.nan
    try:
        alpha = float(argument)
    except ValueError:
        alpha = math.nan
    if not 1e-6 <= alpha <= 1e9:
        raise InputError(f"partition {text!r} needs an ALPHA from 1e-6 to 1e9, as in 'dirichlet:0.5'")
    return name, alpha


def count_agents(samples: Samples, partition: str, agents: int | None) -> int:
    """The number of agents, once it is clear that each can have a row."""
    most, unit = len(samples), "training rows"
    if partition == "by-user":
        if samples.users is None:
            raise InputError(
                f"data.partition is by-user, but {samples.origin} has no users. "
                "Name a table's site column with data.site, or choose another partition"
            )
        most, unit = len(set(samples.users.tolist())), "users or sites"
        agents = agents or most
    if agents is None:
        raise InputError(f"data.agents is missing. Say how many agents share {samples.origin}, as in agents = 10")
    if agents > most:
        raise InputError(
            f"data.agents = {agents:,} is more agents than the {most:,} {unit} of {samples.origin}. "
            f"Use at most {most:,}"
        )
    return agents


def partition_rows(partition: str, targets: np.ndarray, agents: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The row numbers of each agent, under any partition but `by-user`."""
    name, alpha = parse_partition(partition)
    if name == "iid":
        return np.array_split(rng.permutation(len(targets)), agents)
    if name == "contiguous":
        return np.array_split(np.arange(len(targets)), agents)
    classes, codes = np.unique(targets, return_inverse=True)
    by_class = _group(codes, len(classes))
    if name == "dirichlet":
        return _dirichlet(by_class, agents, alpha, rng)
    return by_class if len(classes) == agents else np.array_split(np.concatenate(by_class), agents)


def partition_users(users: np.ndarray, known: list[str], agents: int) -> list[np.ndarray] | None:
    """The row numbers of each agent when `known` is cut evenly, or None if some row is a stranger's."""
    agent_of = {known[user]: agent for agent, group in enumerate(_cut(len(known), agents)) for user in group}
    names, codes = factorize(users)
    if not agent_of.keys() >= set(names):
        return None
    return _group(np.array([agent_of[name] for name in names])[codes], agents)


def hold_out(rows: np.ndarray, share: float, seed: int, agent: int) -> tuple[np.ndarray, np.ndarray]:
    """One agent's training and test rows. At least one row stays for training."""
    count = min(round(share * len(rows)), len(rows) - 1)
    held = np.random.default_rng([seed, 1, agent]).permutation(len(rows)) < count
    return rows[~held], rows[held]


def _cut(count: int, parts: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), parts)


def _group(owners: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=count))[:-1])


def _dirichlet(by_class: list[np.ndarray], agents: int, alpha: float, rng: np.random.Generator) -> list[np.ndarray]:
    owners = np.empty(sum(map(len, by_class)), np.int64)
    for rows in by_class:
        edges = np.cumsum(rng.dirichlet(np.full(agents, alpha)))[:-1]
        # The random offset keeps rounding from always giving a rare class to the same agents.
        positions = (np.arange(len(rows)) + rng.random()) / len(rows)
        owners[rng.permutation(rows)] = np.searchsorted(edges, positions, side="right")
    # Drawing again until nobody is empty may never end, so each empty agent takes a row from the fullest.
    depth = np.empty_like(owners)
    for rows in _group(owners, agents):
        depth[rng.permutation(rows)] = np.arange(len(rows))
    empty = np.flatnonzero(np.bincount(owners, minlength=agents) == 0)
    owners[np.argsort(-depth, kind="stable")[: len(empty)]] = empty
    return _group(owners, agents)
