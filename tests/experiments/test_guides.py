import os
import re
import sys
from pathlib import Path

from support import ROOT, finish

from thinwire.report import read_results


def test_the_guides_commands(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    output = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "guide.md").read_text(), re.DOTALL):
        if language == "sh":
            output += finish(["bash", "-ec", text], cwd=tmp_path, env=environment)
        else:
            (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text)
    assert [int(share) > 93 for share in re.findall(r"(\d+)% correct", output)] == [True, True]
    for name in ("patients", "network", "python"):
        assert "<img" in (tmp_path / "runs" / name / "report.html").read_text()
        assert read_results(tmp_path / "runs" / name).rows[-1]["accuracy"] > 0.9
