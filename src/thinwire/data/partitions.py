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
    """Return the partition's name, and its ALPHA or else NaN."""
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
    """Return the number of agents that share a file. More agents than it has rows or users are refused."""
    most = len(samples)
    unit = "training rows"
    if partition == "by-user":
        if samples.users is None:
            raise InputError(
                f"data.partition is by-user, but {samples.origin} has no users. "
                "Name a table's site column with data.site, or choose another partition"
            )
        most = len(set(samples.users.tolist()))
        unit = "users or sites"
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
    """Return the row numbers of each agent, under any partition but `by-user`."""
    name, alpha = parse_partition(partition)
    if name == "iid":
        return np.array_split(rng.permutation(len(targets)), agents)
    if name == "contiguous":
        return np.array_split(np.arange(len(targets)), agents)
    classes, codes = np.unique(targets, return_inverse=True)
    by_class = _rows_of_each(codes, len(classes))
    if name == "dirichlet":
        return _dirichlet(by_class, agents, alpha, rng)
    if len(classes) == agents:
        return by_class
    return np.array_split(np.concatenate(by_class), agents)


def partition_users(users: np.ndarray, known: list[str], agents: int) -> list[np.ndarray] | None:
    """Cut the `known` users evenly among the agents, and return the row numbers of each agent.

    `users` has the user of each row. If one of them is not known, the result is None.
    """
    agent_of = {}
    for agent, positions in enumerate(np.array_split(np.arange(len(known)), agents)):
        for position in positions:
            agent_of[known[position]] = agent
    names, codes = factorize(users)
    if any(name not in agent_of for name in names):
        return None
    agent_of_each_row = np.array([agent_of[name] for name in names])[codes]
    return _rows_of_each(agent_of_each_row, agents)


def hold_out(rows: np.ndarray, share: float, seed: int, agent: int) -> tuple[np.ndarray, np.ndarray]:
    """Split one agent's rows at random into training and test rows. At least one row stays for training."""
    count = min(round(share * len(rows)), len(rows) - 1)
    is_held = np.random.default_rng([seed, 1, agent]).permutation(len(rows)) < count
    return rows[~is_held], rows[is_held]


def _rows_of_each(owners: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the row numbers of each of `count` owners, given the owner of each row."""
    rows_by_owner = np.argsort(owners, kind="stable")
    ends = np.cumsum(np.bincount(owners, minlength=count))
    return np.split(rows_by_owner, ends[:-1])


def _dirichlet(by_class: list[np.ndarray], agents: int, alpha: float, rng: np.random.Generator) -> list[np.ndarray]:
    """Share the rows of each class out in proportions that are drawn from a Dirichlet distribution."""
    owners = np.empty(sum(map(len, by_class)), np.int64)
    for rows in by_class:
        edges = np.cumsum(rng.dirichlet(np.full(agents, alpha)))[:-1]
        # The random offset keeps rounding from always giving a rare class to the same agents.
        positions = (np.arange(len(rows)) + rng.random()) / len(rows)
        owners[rng.permutation(rows)] = np.searchsorted(edges, positions, side="right")

    # Drawing again until nobody is empty may never end, so each empty agent takes a row from the fullest. To find
    # those rows, each agent's are piled up in random order, and the highest of all are taken.
    height = np.empty_like(owners)
    for rows in _rows_of_each(owners, agents):
        height[rng.permutation(rows)] = np.arange(len(rows))
    empty = np.flatnonzero(np.bincount(owners, minlength=agents) == 0)
    highest_first = np.argsort(-height, kind="stable")
    owners[highest_first[: len(empty)]] = empty
    return _rows_of_each(owners, agents)
