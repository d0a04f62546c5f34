"""What the fork server of `forking.py` does once, so that no process that it starts has to."""

import gc
import subprocess
import tempfile
from importlib import import_module
from pathlib import Path

import forking

subprocess.Popen = forking.Popen  # before torchrun imports that name
for module in ("torch._dynamo", "sklearn.datasets", "thinwire.api", "thinwire.cli", "thinwire.report.page"):
    import_module(module)

support = import_module("support")
with tempfile.TemporaryDirectory() as folder:  # Numba sets itself up in a first run
    support.train_file(support.write_experiment(Path(folder), steps=2), out=Path(folder, "out"))
gc.freeze()  # so that the collector does not make each fork copy all these pages
