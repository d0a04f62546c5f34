"""How many threads a run takes. The suite itself has one, so each case runs in a new interpreter."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
from support import finish

from thinwire import cores

SCRIPT = """
import json, numba, torch, thinwire as tw
from thinwire.training import threads

class Watched(tw.DoCoM):
    def step(self, *arguments):
        seen.add((torch.get_num_threads(), numba.get_num_threads()))
        super().step(*arguments)

def run(model, features, free):
    global seen
    seen = set()
    threads._watch.free = lambda: free
    torch.manual_seed(0)
    shards = [(torch.randn(40, features), torch.arange(40) % 2) for _ in range(4)]
    loss = None if isinstance(model, str) else torch.nn.functional.cross_entropy
    result = tw.run(tw.Problem(model, loss, shards), Watched(lr=0.01), "ring", steps=3)
    return [*seen, result.points.double().sum().item()]

torch.set_num_threads(2)
own = torch.nn.Sequential(torch.nn.Linear(500, 200), torch.nn.GELU(), torch.nn.Linear(200, 2))
cases = {"small": ("softmax", 5), "compiled": ("mlp", 500), "pytorch": (own, 500)}
found = {name: [run(*case, free) for free in (2, 1)] for name, case in cases.items()}
print(json.dumps(found | {"after": [torch.get_num_threads(), numba.get_num_threads()]}))
"""


@pytest.mark.slow
def test_threads_follow_the_work_and_the_free_cores_but_results_do_not():
    found = json.loads(finish([sys.executable, "-c", SCRIPT], env=os.environ | {"NUMBA_NUM_THREADS": "2"}))
    assert found.pop("after") == [2, 2]
    used = {name: [threads for threads, _ in runs] for name, runs in found.items()}
    assert used == {"small": [[1, 1], [1, 1]], "compiled": [[1, 2], [1, 1]], "pytorch": [[2, 2], [2, 2]]}
    assert all(idle == busy for (_, idle), (_, busy) in found.values())


@pytest.mark.parametrize(("others", "ours", "free"), [(0, 0, 4), (0.1, 3.9, 4), (0.6, 3.4, 3), (2, 1, 2), (4, 0, 1)])
def test_only_the_load_of_other_processes_takes_cores_away(monkeypatch, others, ours, free):
    now = 0.0

    def cpu_times(percpu):
        return [SimpleNamespace(user=now * (others + ours) / 4, system=0.0)] * 4 + [SimpleNamespace(user=now, system=0)]

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(cores.psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: now, process_time=lambda: now * ours))
    watch = cores.CoreWatch()
    assert watch.free() == 4
    now = 1.0
    assert watch.free() == free


def test_reading_images_leaves_pytorchs_threads_as_they_are():
    script = """
import torch
from thinwire.kernels.combine import rescaled
rescaled(torch.ones(9, dtype=torch.uint8), 0.5, 1.0, torch.float32)
print(torch.get_num_threads())
"""
    assert finish([sys.executable, "-c", script], env=os.environ | {"NUMBA_NUM_THREADS": "2"}).strip() == "1"
