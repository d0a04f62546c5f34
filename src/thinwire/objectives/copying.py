"""Forwards to `module_copies`."""

from thinwire.objectives.module_copies import Memo, copy_measure, copy_module, ready_for_use

__all__ = ["Memo", "copy_measure", "copy_module", "ready_for_use"]
