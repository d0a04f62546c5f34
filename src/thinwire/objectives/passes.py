"""Forwards to `chunking`."""

from thinwire.objectives.chunking import even_parts

__all__ = ["even_parts"]
