import os
import re
import sys
from pathlib import Path

import torch
from sites.setting import events, free_address, saved_model
from support import ROOT, finish

from thinwire.report import read_results


def follow(page, folder):
    """Save its files and run its commands. Returns their output."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    output = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            output += finish(["bash", "-ec", text], cwd=folder, env=environment)
        elif text.startswith("# "):
            (folder / text.splitlines()[0].removeprefix("# ")).write_text(text)
    return output


def test_the_guides_commands(tmp_path):
    output = follow((ROOT / "docs" / "guide.md").read_text(), tmp_path)
    assert [int(share) > 93 for share in re.findall(r"(\d+)% correct", output)] == [True, True]
    for name in ("patients", "network", "python"):
        assert "<img" in (tmp_path / "runs" / name / "report.html").read_text()
        assert read_results(tmp_path / "runs" / name).rows[-1]["accuracy"] > 0.9


def test_from_nothing_to_three_sites(tmp_path):
    page = (ROOT / "docs" / "sites.md").read_text().replace("127.0.0.1:7400", free_address())
    assert re.search(r"middle\s+works", follow(page, tmp_path))
    runs = tmp_path / "runs"
    trial, north, *others = (saved_model(runs / name) for name in ("trial", "north", "middle", "south"))
    torch.testing.assert_close(others, [north, north], rtol=0, atol=0)
    torch.testing.assert_close(north, trial, rtol=0, atol=0.01)  # top-k amplifies float32's round-off
    assert read_results(runs / "trial").rows[-1]["accuracy"] > 0.9
    assert events(runs / "north")[-1]["time"][:10] in (runs / "north" / "report.html").read_text()
