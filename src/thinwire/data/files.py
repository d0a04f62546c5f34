"""Which files a process reads, and whose they are."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from thinwire.data.labels import map_labels
from thinwire.data.partitions import count_agents, hold_out
from thinwire.data.rows import FIRST_RULES
from thinwire.data.samples import Samples, factorize
from thinwire.data.settings import DataSettings, is_own, path_of
from thinwire.data.sources import read_source
from thinwire.data.spellings import spelling_key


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
    site_names: dict[str, str] = {}

    def shared(samples: Samples, is_test: bool) -> DataFile:
        if settings.site and rules != FIRST_RULES:
            samples = _with_sites_spelt_alike(samples, site_names)
        # Sites that have their own training files may each keep their own rows under the test file's name.
        return DataFile(map_labels(samples, settings), is_test, min_rows if settings.has_own_source else 1)

    def read_own(pattern: str, agent: int, is_test: bool) -> DataFile:
        site = sites[agent] if sites else None
        whole, test_part = read_source(path_of(pattern, agent, site), settings, folder, is_test)
        if is_test:
            return DataFile(map_labels(test_part or whole, settings), True, min_rows, agent, site)
        # Another site's file might bring no test rows, so a file's own are used only if data.test asks for them.
        kept, held = hold_out(np.arange(len(whole)), settings.test_share, seed, agent)
        return DataFile(map_labels(whole, settings), False, min_rows, agent, site, kept, held)

    checksum = None
    if settings.has_own_source:
        agents = settings.agents or 0
        train = [read_own(settings.source, agent, is_test=False) for agent in local(agents)]
        built_in_test = None
    else:
        samples, built_in_test = read_source(settings.source, settings, folder)
        train = [shared(samples, is_test=False)]
        agents = count_agents(train[0].samples, settings.partition, settings.agents)
        if sites:
            checksum = zlib.crc32(str(samples.labels.tolist()).encode())

    if settings.test and is_own(settings.test):
        test = [read_own(settings.test, agent, is_test=True) for agent in local(agents)]
    elif settings.test:
        whole, test_part = read_source(settings.test, settings, folder, for_test=True)
        test = [shared(test_part or whole, is_test=True)]
    elif built_in_test and not settings.test_share:
        test = [shared(built_in_test, is_test=True)]
    else:
        test = []
    return Files(agents, train, test, checksum)


def _with_sites_spelt_alike(samples: Samples, first_spellings: dict[str, str]) -> Samples:
    """The file with each value of its site column spelt as it first was. `first_spellings` gains the new ones."""
    if samples.users is None or not isinstance(samples.inputs, dict):
        return samples
    names, codes = factorize(samples.users)
    spelt = [first_spellings.setdefault(spelling_key(name), name) for name in names]
    return replace(samples, users=np.array(spelt, object)[codes])
