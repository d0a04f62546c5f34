"""A user's script on 2 and 3 processes, against the simulator."""

import os
import sys

import pytest
import torch
from distributed import rank_script
from support import ROOT, start_rank, wait_for

from thinwire.testing.processes import require_same_metrics

pytestmark = pytest.mark.slow


def test_run_and_optimizer_on_real_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    models, loops = rank_script.every_model(), rank_script.every_loop()
    rows, assessment = rank_script.pooled_measures()
    for size in (2, 3):
        command = [sys.executable, rank_script.__file__, tmp_path / "found.pt"]
        for status, errors in wait_for([start_rank(command, rank, size, tmp_path / str(size)) for rank in range(size)]):
            assert status == 0, errors
        found = torch.load(tmp_path / "found.pt", weights_only=True)
        for name, expected in models.items():
            require_same_metrics(expected["metrics"], found["models"][name]["metrics"], f"with {name} on {size}")
            torch.testing.assert_close(found["models"][name]["weights"], expected["weights"], rtol=1e-9, atol=1e-12)
            assert found["models"][name]["asked"] == ([0, 1] if size == 2 else [0])
        require_same_metrics(rows, found["pooled"][0], f"with pooled measures on {size}")
        assert (rows[-1]["step"], found["pooled"][1]) == (4, assessment)
        assert [message[:26] for message in found["divergence"]] == ["agent 2 diverged at step 3", "finished"]
        assert "All must load the same step" in found["refusal"]
        assert "row 3 of agent 2's data has NaN" in found["bad row"]
        assert found["wrong"]["loaded later"] == ([[pytest.approx(5)] * 2],) * 2
        assert all("wrapped in DistributedDataParallel" in found["wrong"][key] for key in ("wrapped", "wrapped later"))
        assert "the ranks' weights differ" in found["wrong"]["edited under a server"]
    for name, expected in loops.items():
        tolerance = {} if name == "bfloat16" else {"rtol": 1e-9, "atol": 1e-12}
        torch.testing.assert_close(
            found["loops"][name], expected, **tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )
