"""What the fork server of `forking.py` does once, so that no process that it starts has to."""

import gc
import subprocess
from importlib import import_module

import forking

subprocess.Popen = forking.Popen  # before torchrun imports that name
for module in ("torch._dynamo", "sklearn.datasets", "thinwire.api", "thinwire.cli", "thinwire.report.page"):
    import_module(module)
import_module("thinwire.privacy.accounting")._import_accountants()  # a plain import of Opacus would set up logging

# Numba sets itself up at its first call. This loop is not a parallel one, as those cannot be used again after a fork.
import_module("thinwire.kernels.random").make_keys(0, 0, 1, 0, 0)
gc.freeze()  # so that the collector does not make each fork copy all these pages
