"""From the `[data]` table to this process's rows: read, agree, encode, share out, fill, scale."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.data.adopting import adopt_dictionary
from thinwire.data.agreement import (
    Agreement,
    DisagreementError,
    agree_on_schema,
    exchange_facts,
    from_shared_facts,
    message_of,
)
from thinwire.data.arrow import release_memory
from thinwire.data.encoding import encode_inputs
from thinwire.data.facts import describe_file
from thinwire.data.files import DataFile, Files, read_files
from thinwire.data.filling import fill_in, measure_fill
from thinwire.data.labels import count_classes, encode_labels
from thinwire.data.notes import note_tables
from thinwire.data.partitions import hold_out, partition_rows, partition_users
from thinwire.data.pooling import pool_fill, pool_scaling
from thinwire.data.rows import FIRST_RULES, RULES, Data, Gather, Rows, Schema, alone
from thinwire.data.samples import Samples, factorize
from thinwire.data.scaling import apply_scaling, measure_scaling
from thinwire.data.settings import SITE, DataSettings, is_own
from thinwire.errors import InputError
from thinwire.plugins import is_plugin


def load_data(
    settings: DataSettings,
    folder: Path,
    seed: int,
    local: Callable[[int], range] = range,
    gather: Gather = alone,
    sites: Sequence[str] = (),
    saved: Schema | None = None,
    rules: int = RULES,
) -> Data:
    """The data of this process's agents, the same to the last bit however many processes there are.

    Paths are relative to `folder`. `local` maps the number of agents to this process's block of them.
    Every process makes the same calls to `gather`, which carries the facts of `facts.py` and never rows. `sites` names
    the agents, if a sites file does. `saved` is the schema of a model that is to be trained further. `rules` are those
    with which a resumed run began.
    """
    seed = _data_seed(settings, seed)
    settings = _completed(settings, sites, saved)
    if is_plugin(settings.source):
        from thinwire.data.functions import load_datasets

        data = load_datasets(settings, folder, seed, local(settings.agents or 0), gather)
        if saved and saved.classes != data.schema.classes:
            raise InputError(f"the saved model has the classes {saved.classes}. Give the same in data.classes")
        return data

    files = read_files(settings, folder, seed, local, sites, rules)
    ours = [describe_file(file, settings, rules, saved is not None) for file in files.train + files.test]
    if sites and not settings.has_own_source:
        _require_one_source(files.checksum, settings, gather)
    agreement = exchange_facts(ours, settings, rules, gather)
    schema = agree_on_schema(agreement, files.train[0].samples, settings, saved)
    if schema.columns:
        note_tables([file.samples for file in files.train], [file.samples for file in files.test], schema, settings)
    train = _encode(files.train, schema, settings)
    test = _encode(files.test, schema, settings) if files.test else None

    if settings.has_own_source:
        shards = _own_shards(files, agreement, settings)
    else:
        shards = _shared_shards(files, train, settings, seed, sites)
    schema = replace(schema, sites=shards.sites)
    if settings.test_share:
        test = train

    if settings.has_own_source and agreement.rules != FIRST_RULES:
        schema = _pool_statistics(agreement, schema, settings, is_warm_start=saved is not None)
    else:
        schema = _measure_statistics(train, shards, schema, settings, gather, is_warm_start=saved is not None)
    if settings.missing == "fill":
        for part in filter(None, (train, test)):
            fill_in(part, schema)

    block = local(files.agents)
    mine = slice(None) if settings.has_own_source else slice(block.start, block.stop)
    if test is not None:
        test = apply_scaling(_select(test, shards.test[mine] if shards.test else None), schema)
    shared_test = not (shards.test or is_own(settings.test or ""))
    return Data(files.agents, apply_scaling(_select(train, shards.train[mine]), schema), test, shared_test, schema)


@dataclass(frozen=True)
class Preview:
    """What one site would tell the others."""

    facts: list[dict[str, Any]]  # about each file or Dataset, just as they would be sent
    checksum: int | None = None  # of the labels of a training file that all sites read
    class_rows: Counter[str] | None = None  # its training rows of each class, which only class weights need


def preview_facts(
    settings: DataSettings, folder: Path, seed: int, sites: Sequence[str], site: str, saved: Schema | None = None
) -> Preview:
    """Read one site's files as `load_data` does, and stop where that would first send something."""
    seed = _data_seed(settings, seed)
    settings = _completed(settings, sites, saved)
    agent = sites.index(site)
    if is_plugin(settings.source):
        from thinwire.data.functions import summarise_dataset

        return Preview([summarise_dataset(settings, folder, agent)])
    files = read_files(settings, folder, seed, lambda _: range(agent, agent + 1), sites, RULES)
    ours = [describe_file(file, settings, RULES, saved is not None) for file in files.train + files.test]
    facts = message_of(ours, settings, RULES)["files"] if settings.has_own_files else []
    train = files.train[0]
    if train.training_rows is None:
        return Preview(facts, checksum=files.checksum)
    return Preview(facts, class_rows=count_classes(train.samples.labels[train.training_rows]))


def _data_seed(settings: DataSettings, run_seed: int) -> int:
    return (run_seed if settings.seed is None else settings.seed) % 2**64


def _completed(settings: DataSettings, sites: Sequence[str], saved: Schema | None) -> DataSettings:
    """The settings with the number of agents from the sites file, and the dictionary of a saved model."""
    if sites:
        if settings.agents not in (None, len(sites)):
            raise InputError(f"data.agents is {settings.agents}, but the sites file has {len(sites)} sites. Remove it")
        settings = settings.model_copy(update={"agents": len(sites)})
    elif SITE in f"{settings.source} {settings.test}":
        raise InputError(f"{SITE} in a path stands for a site's name, so it needs a sites file. Give one with --sites")
    if (settings.has_own_source or is_plugin(settings.source)) and settings.agents is None:
        raise InputError(f"data.agents is missing. Say how many agents {settings.source} serves, as in agents = 10")
    return adopt_dictionary(settings, saved) if saved else settings


def _require_one_source(checksum: int | None, settings: DataSettings, gather: Gather) -> None:
    """Each site would else take its own file for everyone's, and keep only a share of it."""
    if set(gather(checksum)) != {checksum}:
        raise InputError(
            f"the sites are to share out the rows of {settings.source}, but their copies differ. If each has its own "
            f'data, put {SITE} in the path, as in "data/{SITE}.csv"'
        )


@dataclass(frozen=True)
class _Shards:
    """The row numbers of each agent whose rows this process has read."""

    train: list[np.ndarray]
    test: list[np.ndarray] | None  # None if test rows are not shared out
    sites: tuple[str, ...] | None = None  # the users or sites of `by-user`


def _own_shards(files: Files, agreement: Agreement, settings: DataSettings) -> _Shards:
    """The shards where each agent has its own file, and the files lie one after another."""
    train = []
    held = []
    start = 0
    for file in files.train:
        assert file.training_rows is not None
        assert file.held_rows is not None
        train.append(start + file.training_rows)
        held.append(start + file.held_rows)
        start += len(file.samples)
    if settings.test_share and not any(file.holds_out for file in agreement.files):
        raise _nothing_held_out(settings)
    return _Shards(train, held if settings.test_share else None)


def _shared_shards(files: Files, train: Rows, settings: DataSettings, seed: int, names: Sequence[str]) -> _Shards:
    """The shards where one file is shared out among all agents."""
    if settings.partition == "by-user":
        shards = _by_user(files, names)
    else:
        rng = np.random.default_rng([seed, 0])
        shards = _Shards(partition_rows(settings.partition, train.targets, files.agents, rng), None)
    if not settings.test_share:
        return shards
    pairs = [hold_out(rows, settings.test_share, seed, agent) for agent, rows in enumerate(shards.train)]
    if not any(len(held) for _, held in pairs):
        raise _nothing_held_out(settings)
    return replace(shards, train=[kept for kept, _ in pairs], test=[held for _, held in pairs])


def _nothing_held_out(settings: DataSettings) -> InputError:
    return DisagreementError(f"data.test_share = {settings.test_share} holds out no row of any agent. Raise it")


def _by_user(files: Files, names: Sequence[str]) -> _Shards:
    """Training shards, and test shards too if every test row belongs to a known user."""
    users = files.train[0].samples.users
    assert users is not None
    sites = factorize(users)[0]
    sites = list(names) if set(sites) == set(names) else sites
    test_users = files.test[0].samples.users if files.test and files.test[0].agent is None else None
    test_shards = None if test_users is None else partition_users(test_users, sites, files.agents)
    return _Shards(partition_users(users, sites, files.agents) or [], test_shards, tuple(sites))


def _pool_statistics(agreement: Agreement, schema: Schema, settings: DataSettings, is_warm_start: bool) -> Schema:
    """The schema with the fill and the scaling that follow from the sites' facts. A saved model keeps its own."""
    with from_shared_facts():
        if settings.missing == "fill" and not schema.fill:
            schema = pool_fill(agreement.files, schema, settings)
        if settings.standardize and not is_warm_start:
            schema = pool_scaling(agreement.files, schema, settings)
    return schema


def _measure_statistics(
    train: Rows, shards: _Shards, schema: Schema, settings: DataSettings, gather: Gather, is_warm_start: bool
) -> Schema:
    """The schema with the fill and the scaling of the encoded training rows. A saved model keeps its own.

    This is for a file that all read, and under the first rules for the sites' own files, whose sums then travel.
    """
    if settings.has_own_source:
        groups = shards.train
    else:
        groups = [np.sort(np.concatenate(shards.train))]
        gather = alone
    if settings.missing == "fill" and not schema.fill:
        blocks = (train.inputs if len(rows) == len(train.inputs) else train.inputs[rows] for rows in groups)
        schema = measure_fill(blocks, schema, gather)
    if settings.standardize and not is_warm_start:
        if settings.missing == "fill":
            fill_in(train, schema)
        schema = measure_scaling([train.inputs[rows] for rows in groups], schema, gather)
    return schema


def _encode(files: list[DataFile], schema: Schema, settings: DataSettings) -> Rows:
    parts = [file.samples for file in files]
    targets = np.concatenate([encode_labels(samples, schema.classes, bool(settings.classes)) for samples in parts])
    inputs = _stack([encode_inputs(samples, schema, settings.missing == "fill") for samples in parts])
    if schema.columns:
        _free_columns(parts)
    return Rows(inputs, targets, np.array([len(samples) for samples in parts], np.int64))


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
