"""Checks for a method or a compressor of your own. Every built-in one passes them.

Together they are the *contract*: what the rest of the library relies on. Each check runs your part on a small problem,
and raises `AssertionError` with what went wrong, so it can be a test by itself.

| File | Job |
|---|---|
| `methods` | `check_method` and `check_conditions`: a method finds the optimum, and repeats and resumes exactly |
| `processes` | `check_processes`: it gives the same results on any number of processes |
| `compressors` | `check_compressor`: a compressor keeps to the length and the error that it states |
| `problem` | the small problem that methods are checked on |
"""

from thinwire.testing.compressors import check_compressor
from thinwire.testing.methods import check_conditions, check_method
from thinwire.testing.processes import check_processes

__all__ = ["check_compressor", "check_conditions", "check_method", "check_processes"]
