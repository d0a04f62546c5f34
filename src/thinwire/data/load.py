"""From the `[data]` table to this process's rows: read, agree, share out, fill, scale."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.data.adopting import adopt_classes, adopt_inputs
from thinwire.data.arrow import release_memory
from thinwire.data.codes import agree_on_codes
from thinwire.data.features import agree_on_features, encode_inputs
from thinwire.data.filling import agree_on_fill, fill_in
from thinwire.data.labels import agree_on_classes, encode_labels, map_labels
from thinwire.data.notes import note_tables
from thinwire.data.partitions import count_agents, hold_out, partition_rows, partition_users
from thinwire.data.rows import Data, Gather, Rows, Schema, alone
from thinwire.data.samples import Samples, Split, factorize
from thinwire.data.scaling import agree_on_scaling, apply_scaling
from thinwire.data.settings import DataSettings
from thinwire.data.sources import read_source
from thinwire.errors import InputError
from thinwire.plugins import is_plugin

AGENT, SITE = "{agent}", "{site}"


def load_data(
    settings: DataSettings,
    folder: Path,
    seed: int,
    local: Callable[[int], range] = range,
    gather: Gather = alone,
    sites: Sequence[str] = (),
    saved: Schema | None = None,
) -> Data:
    """The data of this process's agents, the same to the last bit however many processes there are.

    Paths are relative to `folder`. `local` maps the number of agents to this process's block of them.
    Every process makes the same calls to `gather`, which carries summaries and never rows. `sites` names the
    agents, if a sites file does. `saved` is the schema of a model that is to be trained further.
    """
    seed = (seed if settings.seed is None else settings.seed) % 2**64
    own_files = _is_own(settings.source)
    if sites:
        if settings.agents not in (None, len(sites)):
            raise InputError(f"data.agents is {settings.agents}, but the sites file has {len(sites)} sites. Remove it")
        settings = settings.model_copy(update={"agents": len(sites)})
    elif SITE in f"{settings.source} {settings.test}":
        raise InputError(f"{SITE} in a path stands for a site's name, so it needs a sites file. Give one with --sites")
    if (own_files or is_plugin(settings.source)) and settings.agents is None:
        raise InputError(f"data.agents is missing. Say how many agents {settings.source} serves, as in agents = 10")
    if is_plugin(settings.source):
        from thinwire.data.functions import load_datasets

        data = load_datasets(settings, folder, seed, local(settings.agents or 0), gather)
        if saved and saved.classes != data.schema.classes:
            raise InputError(f"the saved model has the classes {saved.classes}. Give the same in data.classes")
        return data

    files = _read_files(settings, folder, local, sites)
    if sites and not own_files:
        _require_one_source(files.train[0], settings, gather)
    # Processes that all read the same files have nothing to tell each other.
    peers = gather if own_files or files.own_tests else alone
    train_peers = gather if own_files else alone
    schema = agree_on_features(files.train + files.test, settings, peers)
    if settings.label_map:
        mapped = map_labels(files.train + files.test, settings, peers)
        files = replace(files, train=mapped[: len(files.train)], test=mapped[len(files.train) :])
    if schema.columns:
        note_tables(files.train, files.test, schema, settings, peers)
    schema = adopt_inputs(schema, saved, settings) if saved else schema
    if settings.task == "classification":
        classes = agree_on_classes(files.train, train_peers)
        schema = replace(schema, classes=adopt_classes(classes, saved) if saved else classes)
    train = _encode(files.train, schema)
    test = _encode(files.test, schema) if files.test else None
    if schema.columns and schema.classes:  # only now, so that no label leaves a site unless it stands for a class
        agree_on_codes(files.train + files.test, peers)

    # `shards` holds the row numbers in `train` of each agent that this process has read, and `mine` picks its own.
    block = local(files.agents)
    agents_read, mine = (block, slice(None)) if own_files else (range(files.agents), slice(block.start, block.stop))
    test_shards = None
    if own_files:
        shards = np.split(np.arange(len(train.targets)), np.cumsum(train.sizes)[:-1])
    elif settings.partition == "by-user":
        schema, shards, test_shards = _by_user(files, schema, sites)
    else:
        shards = partition_rows(settings.partition, train.targets, files.agents, np.random.default_rng([seed, 0]))
    if settings.test_share:
        pairs = [hold_out(rows, settings.test_share, seed, a) for a, rows in zip(agents_read, shards, strict=True)]
        test, shards, test_shards = train, [kept for kept, _ in pairs], [held for _, held in pairs]
        if not any(peers(any(map(len, test_shards)))):
            raise InputError(f"data.test_share = {settings.test_share} holds out no row of any agent. Raise it")
    groups = shards if own_files else [np.sort(np.concatenate(shards))]
    if settings.missing == "fill":
        blocks = (train.inputs if len(rows) == len(train.inputs) else train.inputs[rows] for rows in groups)
        schema = schema if schema.fill else agree_on_fill(blocks, schema, train_peers)
        for part in filter(None, (train, test)):
            fill_in(part, schema)
    if settings.standardize and not saved:
        schema = agree_on_scaling([train.inputs[rows] for rows in groups], schema, train_peers)

    if test is not None:
        test = apply_scaling(_select(test, test_shards[mine] if test_shards else None), schema)
    shared_test = not (test_shards or files.own_tests)
    return Data(files.agents, apply_scaling(_select(train, shards[mine]), schema), test, shared_test, schema)


@dataclass(frozen=True)
class _Files:
    agents: int
    train: list[Samples]  # one for all, or one per local agent
    test: list[Samples]  # likewise, or none
    own_tests: bool  # whether `test` is one per local agent


def _is_own(path: str) -> bool:
    return AGENT in path or SITE in path


def _require_one_source(samples: Samples, settings: DataSettings, gather: Gather) -> None:
    """Each site would else take its own file for everyone's, and keep only a share of it."""
    checksum = zlib.crc32(str(samples.labels.tolist()).encode())
    if set(gather(checksum)) != {checksum}:
        raise InputError(
            f"the sites are to share out the rows of {settings.source}, but their copies differ. If each has its own "
            f'data, put {SITE} in the path, as in "data/{SITE}.csv"'
        )


def _read_files(settings: DataSettings, folder: Path, local: Callable[[int], range], sites: Sequence[str]) -> _Files:
    def path_of(pattern: str, agent: int) -> str:
        return pattern.replace(AGENT, str(agent)).replace(SITE, sites[agent] if sites else SITE)

    def read_each(pattern: str, agents: int, for_test: bool = False) -> list[Split]:
        names = (path_of(pattern, agent) for agent in local(agents)) if _is_own(pattern) else [pattern]
        return [read_source(name, settings, folder, for_test) for name in names]

    agents = settings.agents or 0
    splits = read_each(settings.source, agents)
    train, built_in = [samples for samples, _ in splits], splits[0][1]
    if _is_own(settings.source):
        built_in = None  # another site's file might bring no test rows, so data.test has to ask for them
    else:
        agents = count_agents(train[0], settings.partition, settings.agents)
    if settings.test:
        tests = [test or whole for whole, test in read_each(settings.test, agents, for_test=True)]
        return _Files(agents, train, tests, own_tests=_is_own(settings.test))
    return _Files(agents, train, [built_in] if built_in and not settings.test_share else [], own_tests=False)


def _by_user(
    files: _Files, schema: Schema, names: Sequence[str]
) -> tuple[Schema, list[np.ndarray], list[np.ndarray] | None]:
    """Training shards, and test shards too if every test row belongs to a known user."""
    users = files.train[0].users
    assert users is not None
    sites = factorize(users)[0]
    sites = list(names) if set(sites) == set(names) else sites
    test_users = files.test[0].users if files.test and not files.own_tests else None
    test_shards = None if test_users is None else partition_users(test_users, sites, files.agents)
    return replace(schema, sites=tuple(sites)), partition_users(users, sites, files.agents) or [], test_shards


def _encode(files: list[Samples], schema: Schema) -> Rows:
    targets = np.concatenate([encode_labels(samples, schema.classes) for samples in files])
    inputs = _stack([encode_inputs(samples, schema) for samples in files])
    if schema.columns:
        _free_columns(files)
    return Rows(inputs, targets, np.array([len(samples) for samples in files], np.int64))


def _free_columns(tables: list[Samples]) -> None:
    """Make room for the copy that is shared out."""
    for samples in tables:
        samples.inputs.clear()
    release_memory()


def _stack(blocks: list[Any]) -> Any:
    if len(blocks) == 1:
        return blocks[0]
    if isinstance(blocks[0], np.ndarray):
        return np.concatenate(blocks)
    from scipy.sparse import vstack

    return vstack(blocks, format="csr")


def _select(rows: Rows, shards: list[np.ndarray] | None) -> Rows:
    """A writable copy of the given shards, or of all rows."""
    if shards is None:
        return replace(rows, inputs=rows.inputs.copy())
    order = np.concatenate(shards)
    return Rows(rows.inputs[order], rows.targets[order], np.array([len(shard) for shard in shards], np.int64))
