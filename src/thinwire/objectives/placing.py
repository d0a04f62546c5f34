"""Forwards to `devices`."""

from thinwire.objectives.devices import place

__all__ = ["place"]
