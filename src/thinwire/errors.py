"""The errors that users see. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class ThinwireError(Exception):
    known_to_all = False
    """Whether the other processes of the run have been told."""


class InputError(ThinwireError, ValueError):
    """A setting, a file or an argument is wrong. The message names the cause and the remedy."""


class RunError(ThinwireError, RuntimeError):
    """A run with good settings could not go on: a peer was lost, say, or the disk is full."""


class LostError(RunError):
    """This site cannot go on without those that it has lost."""


class StoppedError(RunError):
    """A job was asked to stop, and has saved what it could."""

    by_sigterm = False
    """Whether a service manager or a scheduler asked for that. Then it is no failure."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> InputError:
    """Make the error for a name that is not among the valid ones. It suggests the nearest."""
    names = list(valid)
    nearest = get_close_matches(name.lower(), names, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return InputError(f"unknown {kind} {name!r}. {hint}Choose from: {', '.join(names)}")
