import os
import shutil
from pathlib import Path

import pytest
from support import THINWIRE, finish, write_experiment

import thinwire


@pytest.mark.slow
def test_a_run_needs_to_write_neither_to_the_install_nor_to_a_home(tmp_path, new_interpreters):
    install = tmp_path / "install" / "thinwire"
    shutil.copytree(Path(thinwire.__file__).parent, install, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not bind root, but nobody can make a folder where a file is.
    (install / "kernels" / "__pycache__").touch()
    (tmp_path / "home").touch()
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("XDG_", "NUMBA_CACHE", "MPL"))}
    environment = kept | {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(install.parent)}
    experiment = write_experiment(tmp_path, method=[{"name": "dsgd", "lr": 0.1}])
    finish([*THINWIRE, "run", experiment, "--out", tmp_path / "out"], env=environment)
    assert (tmp_path / "out" / "report.html").exists()
