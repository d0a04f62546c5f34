"""What the fork server of `forking.py` does once, so that no process that it starts has to."""

import gc
import tempfile
from pathlib import Path

import torch._dynamo  # noqa: F401, as the first optimizer imports it
from support import train_file, write_experiment

import thinwire.api
import thinwire.cli
import thinwire.report.page  # noqa: F401

with tempfile.TemporaryDirectory() as folder:  # Numba sets itself up in a first run
    train_file(write_experiment(Path(folder), steps=2), out=Path(folder, "out"))
gc.freeze()  # so that the collector does not make each fork copy all these pages
