"""Loads heavy modules as quickly as can be, in the processes that thinwire owns: the command line and its workers."""

import atexit
import gc
import os
import sys
from importlib import import_module

SPINS = "20000"
"""How long OpenMP's threads look for more work before they sleep: a few tenths of a millisecond.

That bridges the gaps within a step. By default they spin 15 times as long, and keep a thread that shares their core
from catching up.
"""


def load(module: str) -> None:
    """Import a module that loads PyTorch or Matplotlib, unless that has been done.

    Those make some 400,000 objects that live to the end. The garbage collector would search them again and again.
    """
    if module in sys.modules:
        return
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", SPINS)
    gc.disable()
    try:
        import_module(module)
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)  # and once more as the interpreter ends
