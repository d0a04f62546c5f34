"""Which files a process reads, whose they are, and which reader each needs."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from thinwire.data import formats, leaf, private
from thinwire.data.labels import map_labels
from thinwire.data.libsvm import looks_like_libsvm, parse_libsvm
from thinwire.data.named_sets import NAMED_SETS, is_named, load_named
from thinwire.data.npz import read_npz
from thinwire.data.partitions import count_agents, hold_out
from thinwire.data.rows import FIRST_RULES
from thinwire.data.samples import Samples, Split, factorize, no_rows
from thinwire.data.settings import DataSettings, is_own, path_of
from thinwire.data.spellings import spelling_key
from thinwire.data.text import read_utf8
from thinwire.errors import InputError, unknown


@dataclass(frozen=True)
class DataFile:
    """A file's rows, and the part that the file plays."""

    samples: Samples
    is_test: bool
    min_rows: int  # the fewest rows that a fact about it may rest on
    agent: int | None = None  # whose file it is, unless all read it
    site: str | None = None  # that agent's name, if a sites file gives one
    # In an agent's own training file, the rows that it trains on and those that `data.test_share` holds out.
    training_rows: np.ndarray | None = None
    held_rows: np.ndarray | None = None
    # How many of each the others are told. Under privacy that includes the rows that cannot be used.
    training_count: int = 0
    held_count: int = 0


@dataclass(frozen=True)
class Files:
    """The files of one process."""

    agents: int  # over all processes
    train: list[DataFile]  # one for all, or one per local agent
    test: list[DataFile]  # likewise, or none
    checksum: int | None  # of the labels of a training file that all sites read, by which they compare their copies


def read_files(
    settings: DataSettings, folder: Path, seed: int, local: Callable[[int], range], sites: Sequence[str], rules: int
) -> Files:
    """Read the training and test files of the local agents."""
    min_rows = 1 if rules == FIRST_RULES else settings.min_rows
    agent_spellings: dict[str, str] = {}

    def shared_file(samples: Samples, is_test: bool) -> DataFile:
        if settings.site and rules != FIRST_RULES:
            samples = _with_agents_spelt_alike(samples, agent_spellings)
        # Sites that have their own training files may each keep their own rows under the test file's name.
        return DataFile(_with_labels_settled(samples, settings), is_test, min_rows if settings.has_own_source else 1)

    def own_file(pattern: str, agent: int, is_test: bool) -> DataFile:
        site = sites[agent] if sites else None
        samples, test_part = _read_source(path_of(pattern, agent, site), settings, folder, is_test)
        if is_test:
            return DataFile(_with_labels_settled(test_part or samples, settings), is_test, min_rows, agent, site)
        # Another site's file might bring no test rows, so a file's own are used only if data.test asks for them.
        file = DataFile(_with_labels_settled(samples, settings), is_test, min_rows, agent, site)
        return _with_rows_held_out(file, settings, seed, agent)

    checksum = None
    built_in_test = None
    if settings.has_own_source:
        agents = settings.agents or 0
        train = [own_file(settings.source, agent, is_test=False) for agent in local(agents)]
    else:
        samples, built_in_test = _read_source(settings.source, settings, folder, for_test=False)
        train = [shared_file(samples, is_test=False)]
        agents = count_agents(train[0].samples, settings.partition, settings.agents)
        if sites and not settings.is_private:
            checksum = zlib.crc32(str(samples.labels.tolist()).encode())

    if settings.test and is_own(settings.test):
        test = [own_file(settings.test, agent, is_test=True) for agent in local(agents)]
    elif settings.test:
        samples, test_part = _read_source(settings.test, settings, folder, for_test=True)
        test = [shared_file(test_part or samples, is_test=True)]
    elif built_in_test and not settings.test_share:
        test = [shared_file(built_in_test, is_test=True)]
    else:
        test = []
    return Files(agents, train, test, checksum)


def is_public(name: str, folder: Path) -> bool:
    """Whether a source stands for a named set. A file in `folder` goes before that."""
    return is_named(name) and not (folder / Path(name).expanduser()).is_file()


def _with_labels_settled(samples: Samples, settings: DataSettings) -> Samples:
    samples = map_labels(samples, settings)
    return private.without_unknown_labels(samples, settings) if settings.is_private else samples


def _with_rows_held_out(file: DataFile, settings: DataSettings, seed: int, agent: int) -> DataFile:
    """Split an agent's own file into training and test rows.

    Under privacy the rows that cannot be used take part, so that none of them shifts another row to the other side.
    """
    is_kept = file.samples.kept_rows if settings.is_private else np.ones(len(file.samples), bool)
    training, held = hold_out(np.arange(len(is_kept)), settings.test_share, seed, agent)
    # Those two number the file's rows. The samples lack the unusable ones, and so are numbered otherwise.
    sample_of_row = np.cumsum(is_kept) - 1
    usable_training = training[is_kept[training]]
    usable_held = held[is_kept[held]]
    return replace(
        file,
        training_rows=sample_of_row[usable_training],
        held_rows=sample_of_row[usable_held],
        training_count=len(training),
        held_count=len(held),
    )


def _with_agents_spelt_alike(samples: Samples, first_spellings: dict[str, str]) -> Samples:
    """Spell each value of a table's agent column as it was first spelt. `first_spellings` gains the new values."""
    if samples.users is None or not isinstance(samples.inputs, dict):
        return samples
    names, codes = factorize(samples.users)
    spelt = [first_spellings.setdefault(spelling_key(name), name) for name in names]
    return replace(samples, users=np.array(spelt, object)[codes])


def _read_source(name: str, settings: DataSettings, folder: Path, for_test: bool) -> Split:
    """Read the file or the named set that `name` stands for."""
    path = folder / Path(name).expanduser()
    is_bare_name = name == Path(name).stem
    if is_public(name, folder):
        # A set that is its own test set too must keep those rows out of training.
        has_other_test = settings.test_share or (settings.test and settings.test.lower() != name.lower())
        train, test = load_named(name, wants_test=for_test or not has_other_test)
    elif is_bare_name and not path.exists():
        raise InputError(f"{path} does not exist, and it is an {unknown('data set', name, NAMED_SETS)}")
    else:
        if settings.is_private:
            private.require_stated_classes(settings)
        train, test = _read_file(path, settings, for_test)
    if not len(train):
        raise no_rows(train.origin)
    _require_finite(train)
    if test is None or not len(test):
        return train, None
    _require_finite(test)
    return train, test


def _read_file(path: Path, settings: DataSettings, for_test: bool) -> Split:
    suffix = formats.checked_suffix(path)
    if path.is_dir() or suffix in formats.LEAF:
        return leaf.read_leaf(path)
    if suffix in formats.NPZ:
        return read_npz(path, settings, for_test)
    text = None
    if suffix not in formats.TABLES:  # then it is LIBSVM or a text table, which its content may have to decide
        text = read_utf8(path, settings.encoding)
        if suffix in formats.LIBSVM or looks_like_libsvm(text):
            if settings.is_private:
                private.require_stated_width(settings, str(path))
            return parse_libsvm(text.decode(), path), None

    # These load PyArrow, which the formats above do without.
    from thinwire.data.tables.csv_reader import parse_csv
    from thinwire.data.tables.readers import parquet_columns, read_table
    from thinwire.data.tables.training import training_samples

    if suffix in formats.PARQUET and leaf.FEMNIST_COLUMNS.issubset(parquet_columns(path)):
        return leaf.read_femnist_parquet(path), None
    table = read_table(path, suffix, settings) if text is None else parse_csv(text, path, settings)
    return training_samples(table, settings, for_test), None


def _require_finite(samples: Samples) -> None:
    """Refuse NaN and infinity in arrays. The readers of tables and of LIBSVM files check their own inputs."""
    remedy = "the value is not finite. Correct it or remove the row"
    if cell := _first_not_finite(samples.inputs):
        row, column = cell
        raise InputError(f"{samples.where(row)}, column {column + 1}: {remedy}")
    if cell := _first_not_finite(samples.labels):
        row, _ = cell
        raise InputError(f"{samples.where(row)}, label: {remedy}")


def _first_not_finite(values: object) -> tuple[int, int] | None:
    """Return the row and the column of the first such value, if `values` is an array of floats and has any."""
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f" or np.isfinite(values).all():
        return None
    row, column = np.argwhere(~np.isfinite(values.reshape(len(values), -1)))[0]
    return row, column
