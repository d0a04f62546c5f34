"""Forwards to `models`."""

from thinwire.objectives.models import build_model

__all__ = ["build_model"]
