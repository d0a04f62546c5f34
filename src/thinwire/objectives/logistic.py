"""Forwards to `smoothness`."""

from thinwire.objectives.smoothness import LogisticSmoothness

__all__ = ["LogisticSmoothness"]
