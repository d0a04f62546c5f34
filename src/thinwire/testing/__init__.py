"""The contract that every built-in method and compressor passes, for your own.

Each check raises `AssertionError` with what went wrong, so it can be a test by itself.
"""

from thinwire.testing.compressors import check_compressor
from thinwire.testing.methods import check_conditions, check_method
from thinwire.testing.processes import check_processes

__all__ = ["check_compressor", "check_conditions", "check_method", "check_processes"]
