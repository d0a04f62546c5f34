"""Forwards to `shards`."""

from thinwire.objectives.shards import Collated, are_sets

__all__ = ["Collated", "are_sets"]
