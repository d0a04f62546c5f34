"""Forwards to `predictions`."""

from thinwire.objectives.predictions import Answers, read_answers

__all__ = ["Answers", "read_answers"]
