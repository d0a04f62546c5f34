import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from thinwire.data import DataSettings, cache, load_data, named_sets

REAL_DATA = os.environ.get("THINWIRE_DATA")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """An empty cache, and addresses that no download can follow."""
    monkeypatch.delenv("THINWIRE_DATA", raising=False)
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(named_sets, "LIBSVM_URL", "offline://libsvm/")
    monkeypatch.setattr(named_sets, "FEMNIST_URL", "offline://femnist/")
    for name, known in named_sets.IMAGE_SETS.items():
        monkeypatch.setitem(named_sets.IMAGE_SETS, name, replace(known, url=f"offline://{name}/"))


@pytest.fixture
def real_data(offline, monkeypatch):
    if not REAL_DATA:
        pytest.skip("THINWIRE_DATA is not set")
    monkeypatch.setenv("THINWIRE_DATA", REAL_DATA)
    return Path(REAL_DATA)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def load(tmp_path):
    """Loads from the test's folder; by default for one agent, in file order."""

    def load(source, run_seed=0, **keys):
        defaults = {} if "site" in keys else {"agents": 1, "partition": "contiguous"}
        return load_data(DataSettings(source=source, **defaults | keys), tmp_path, run_seed)

    return load


@pytest.fixture
def load_sites(write, tmp_path):
    """Loads one table for each site, in one process. What that sends is added to `load_sites.sent`."""

    def load_sites(*tables, saved=None, **keys):
        for agent, text in enumerate(tables):
            write(f"site-{agent}.csv", text)
        settings = DataSettings(source="site-{agent}.csv", agents=len(tables), **keys)
        return load_data(settings, tmp_path, 0, gather=gather, saved=saved)

    def gather(value):
        load_sites.sent.append(json.loads(json.dumps(value)))
        return load_sites.sent[-1:]

    load_sites.sent = []
    return load_sites


@pytest.fixture
def load_apart(tmp_path):
    """Loads as several processes would, on a thread each. Returns their data, and the JSON that they exchanged."""

    def load_apart(processes, folders=None, **keys):
        barrier = threading.Barrier(processes, timeout=20)
        slots = [""] * processes
        sent = []

        def process(rank):
            def local(agents):
                block = np.array_split(np.arange(agents), processes)[rank]
                return range(block[0], block[-1] + 1)

            def gather(value):
                slots[rank] = json.dumps(value)
                sent.append(slots[rank])
                barrier.wait()
                values = [json.loads(slot) for slot in slots]
                barrier.wait()
                return values

            return load_data(DataSettings(**keys), folders[rank] if folders else tmp_path, 0, local, gather)

        with ThreadPoolExecutor(processes) as pool:
            return list(pool.map(process, range(processes))), "".join(sent)

    return load_apart
