"""From the `[data]` table to this process's rows: read, agree, encode, share out, fill and scale."""

from collections import Counter
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.data import private
from thinwire.data.agreement.exchange import DisagreementError, SharedFacts, exchange_facts, make_message
from thinwire.data.agreement.facts import FileFacts, describe_file
from thinwire.data.agreement.warm_start import with_saved_dictionary
from thinwire.data.encoder import Encoder
from thinwire.data.files import DataFile, Files, is_public, read_files
from thinwire.data.labels import count_classes
from thinwire.data.notes import note_tables
from thinwire.data.partitions import hold_out, partition_rows, partition_users
from thinwire.data.rows import FIRST_RULES, RULES, Data, Gather, Rows, Schema, alone
from thinwire.data.samples import Samples, factorize
from thinwire.data.settings import SITE, DataSettings, is_own
from thinwire.data.tables.threads import release_memory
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
    """Load the data of this process's agents. It is the same to the last bit however many processes there are.

    Args:
        settings: the `[data]` table.
        folder: what its paths are relative to.
        seed: the run's seed, which applies unless the settings have their own.
        local: given the number of agents, returns this process's block of them.
        gather: carries facts about the files to the other processes, and never rows. All make the same calls to it.
        sites: the names of the agents, if a sites file gives them.
        saved: the schema of a model that is to be trained further.
        rules: those with which a resumed run began.

    Example:
        >>> from pathlib import Path
        >>> from thinwire.data import DataSettings, load_data
        >>> data = load_data(DataSettings(source="breast-cancer", agents=3), Path(), seed=0)
        >>> data.train.sizes.tolist(), data.schema.input_shape
        ([190, 190, 189], (30,))
    """
    seed = _data_seed(settings, seed)
    settings = _complete_settings(settings, folder, sites, saved)
    if is_plugin(settings.source):
        from thinwire.data.torch_datasets import load_datasets

        data = load_datasets(settings, folder, seed, local(settings.agents or 0), gather)
        if saved and saved.classes != data.schema.classes:
            raise InputError(f"the saved model has the classes {saved.classes}. Give the same in data.classes")
        return data

    # Read the files, and agree on the inputs and the classes.
    files = read_files(settings, folder, seed, local, sites, rules)
    ours = _describe_files(files, settings, rules, saved)
    if sites and not settings.has_own_source:
        _require_same_source(files.checksum, settings, gather)
    facts = exchange_facts(ours, settings, rules, gather)
    encoder = Encoder.fit(facts, files.train[0].samples, settings, saved)
    if encoder.schema.columns:
        note_tables(_samples_of(files.train), _samples_of(files.test), encoder.schema, settings)

    # Encode all rows, and decide whose they are.
    train = _encode_files(files.train, encoder)
    test = _encode_files(files.test, encoder) if files.test else None
    if settings.has_own_source:
        shards = _shards_of_own_files(files, facts, settings)
    else:
        shards = _shards_of_one_file(files, train.targets, settings, seed, sites)
    if settings.test_share:
        test = train  # the test shards are then the held-out rows of the training files

    # The fill and the scaling rest on the training rows of all agents.
    if not settings.has_own_source:
        training_rows = np.sort(np.concatenate(shards.train))
        encoder = encoder.measure_statistics(train.inputs, [training_rows], alone)
    elif facts.rules == FIRST_RULES:
        encoder = encoder.measure_statistics(train.inputs, shards.train, gather)
    else:
        encoder = encoder.pool_statistics(facts)

    # Keep the rows of the local agents.
    if not settings.has_own_source:
        shards = shards.of_agents(local(files.agents))
    if test is not None:
        test = _finish_rows(test, shards.test, encoder)
    return Data(
        agents=files.agents,
        train=_finish_rows(train, shards.train, encoder),
        test=test,
        shared_test=shards.test is None and not is_own(settings.test or ""),
        schema=replace(encoder.schema, sites=shards.users),
        counted_rows=np.array([file.training_count for file in files.train]) if settings.has_own_source else None,
    )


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
    settings = _complete_settings(settings, folder, sites, saved)
    agent = sites.index(site)
    if is_plugin(settings.source):
        from thinwire.data.torch_datasets import summarise_dataset

        return Preview([summarise_dataset(settings, folder, agent)])
    files = read_files(settings, folder, seed, lambda _: range(agent, agent + 1), sites, RULES)
    ours = _describe_files(files, settings, RULES, saved)
    facts = make_message(ours, settings, RULES)["files"] if settings.has_own_files else []
    train = files.train[0]
    if train.training_rows is None:
        return Preview(facts, checksum=files.checksum)
    return Preview(facts, class_rows=count_classes(train.samples.labels[train.training_rows]))


# Before the exchange


def _data_seed(settings: DataSettings, run_seed: int) -> int:
    seed = run_seed if settings.seed is None else settings.seed
    return seed % 2**64


def _complete_settings(
    settings: DataSettings, folder: Path, sites: Sequence[str], saved: Schema | None
) -> DataSettings:
    """Add the number of agents from the sites file, and the dictionary of a saved model."""
    if sites:
        if settings.agents not in (None, len(sites)):
            raise InputError(f"data.agents is {settings.agents}, but the sites file has {len(sites)} sites. Remove it")
        settings = settings.model_copy(update={"agents": len(sites)})
    elif SITE in settings.source or SITE in (settings.test or ""):
        raise InputError(f"{SITE} in a path stands for a site's name, so it needs a sites file. Give one with --sites")
    if (settings.has_own_source or is_plugin(settings.source)) and settings.agents is None:
        raise InputError(f"data.agents is missing. Say how many agents {settings.source} serves, as in agents = 10")
    if saved:
        settings = with_saved_dictionary(settings, saved)
    return _fit_for_privacy(settings, folder, sites) if settings.is_private else settings


def _fit_for_privacy(settings: DataSettings, folder: Path, sites: Sequence[str]) -> DataSettings:
    """Refuse what the settings alone show not to be private. The readers see to the rest."""
    if is_plugin(settings.source):
        private.require_stated_classes(settings)
    elif sites and not settings.has_own_source and not is_public(settings.source, folder):
        raise InputError(
            f"under privacy each site needs its own file, as they could not compare their copies of {settings.source}. "
            f'Put {SITE} in the path, as in "data/{SITE}.csv"'
        )
    return private.with_gaps_filled(settings)  # a saved model may have brought the dictionary


def _describe_files(files: Files, settings: DataSettings, rules: int, saved: Schema | None) -> list[FileFacts]:
    return [describe_file(file, settings, rules, is_warm_start=saved is not None) for file in files.train + files.test]


def _require_same_source(checksum: int | None, settings: DataSettings, gather: Gather) -> None:
    """Refuse sites whose copies of one training file differ. Each would keep only a share of what may be its own."""
    if set(gather(checksum)) != {checksum}:
        raise InputError(
            f"the sites are to share out the rows of {settings.source}, but their copies differ. If each has its own "
            f'data, put {SITE} in the path, as in "data/{SITE}.csv"'
        )


# Whose rows they are


@dataclass(frozen=True)
class _Shards:
    """The row numbers of each agent whose rows this process has read."""

    train: list[np.ndarray]
    test: list[np.ndarray] | None = None  # None if test rows are not shared out
    users: tuple[str, ...] | None = None  # those of the partition `by-user`

    def of_agents(self, agents: range) -> "_Shards":
        block = slice(agents.start, agents.stop)
        return replace(self, train=self.train[block], test=None if self.test is None else self.test[block])


def _shards_of_own_files(files: Files, facts: SharedFacts, settings: DataSettings) -> _Shards:
    """Give each local agent the rows of its own file. The encoded files lie one after another."""
    train = []
    held = []
    start = 0
    for file in files.train:
        assert file.training_rows is not None
        assert file.held_rows is not None
        train.append(start + file.training_rows)
        held.append(start + file.held_rows)
        start += len(file.samples)
    if not settings.test_share:
        return _Shards(train)
    if not any(file.holds_out for file in facts.files):
        raise _nothing_held_out(settings)
    return _Shards(train, held)


def _shards_of_one_file(
    files: Files, targets: np.ndarray, settings: DataSettings, seed: int, sites: Sequence[str]
) -> _Shards:
    """Share the rows of one file out among all agents."""
    if settings.partition == "by-user":
        shards = _shards_by_user(files, sites)
    else:
        rng = np.random.default_rng([seed, 0])
        shards = _Shards(partition_rows(settings.partition, targets, files.agents, rng))
    if not settings.test_share:
        return shards
    train = []
    held = []
    for agent, rows in enumerate(shards.train):
        training_rows, held_rows = hold_out(rows, settings.test_share, seed, agent)
        train.append(training_rows)
        held.append(held_rows)
    if not any(map(len, held)):
        raise _nothing_held_out(settings)
    return replace(shards, train=train, test=held)


def _shards_by_user(files: Files, sites: Sequence[str]) -> _Shards:
    """Give each agent whole users. The test rows are shared out too, if every one belongs to a known user."""
    user_of_each_row = files.train[0].samples.users
    assert user_of_each_row is not None
    users, _ = factorize(user_of_each_row)
    if set(users) == set(sites):  # each site then gets the rows that bear its name
        users = list(sites)
    train = partition_users(user_of_each_row, users, files.agents)
    assert train is not None
    test = None
    if files.test and files.test[0].agent is None and files.test[0].samples.users is not None:
        test = partition_users(files.test[0].samples.users, users, files.agents)
    return _Shards(train, test, tuple(users))


def _nothing_held_out(settings: DataSettings) -> InputError:
    return DisagreementError(f"data.test_share = {settings.test_share} holds out no row of any agent. Raise it")


# Applying the encoder


def _samples_of(files: list[DataFile]) -> list[Samples]:
    return [file.samples for file in files]


def _encode_files(files: list[DataFile], encoder: Encoder) -> Rows:
    """Encode the files one after another. A table's own columns are gone afterwards."""
    parts = _samples_of(files)
    targets = np.concatenate([encoder.encode_labels(samples) for samples in parts])
    inputs = _stack([encoder.encode_inputs(samples) for samples in parts])
    if encoder.schema.columns:  # make room for the copy that is shared out
        for samples in parts:
            samples.inputs.clear()
        release_memory()
    return Rows(inputs, targets, _sizes(parts))


def _stack(blocks: list[Any]) -> Any:
    if len(blocks) == 1:
        return blocks[0]
    if isinstance(blocks[0], np.ndarray):
        return np.concatenate(blocks)
    from scipy.sparse import vstack

    return vstack(blocks, format="csr")


def _finish_rows(rows: Rows, shards: list[np.ndarray] | None, encoder: Encoder) -> Rows:
    """Return a writable copy of the given shards, or of all rows, that is filled and scaled."""
    if shards is None:
        return replace(rows, inputs=encoder.fill_and_scale(rows.inputs.copy()))
    order = np.concatenate(shards)
    return Rows(encoder.fill_and_scale(rows.inputs[order]), rows.targets[order], _sizes(shards))


def _sizes(parts: Sequence[Sized]) -> np.ndarray:
    return np.array([len(part) for part in parts], np.int64)
