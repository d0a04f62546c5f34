"""The command line, `thinwire`. It reads options and prints, and leaves the work to `experiments` and `report`.

`main` runs the command, and turns an error into one line and an exit status: 2 for bad input, 1 for a run that
failed, and 143 after SIGTERM. Each command imports what it needs only when it runs, so that `--help` answers without
loading PyTorch.

| File | Job |
|---|---|
| `commands` | every command, with its options and its help. **Start here** |
| `training` | trains an experiment file's cases for `demo`, `run` and `reproduce`, and clears out earlier ones |
| `site_options` | the options that make this process a site, and what `inspect` shows of a site |
| `painters` | starts the workers that draw the report |
| `predicting` | writes a model's answers, for `predict` |
| `printing` | prints tables and reports in the terminal |
"""

import logging
import os
import signal
import sys

from thinwire.cli.commands import app
from thinwire.cli.printing import print_error, print_note
from thinwire.errors import InputError, RunError, StoppedError
from thinwire.log_lines import print_line
from thinwire.transport.launch import end_with_launcher, is_launched

STOPPED_BY_SIGTERM = 128 + signal.SIGTERM
"""The exit status that a shell would report, had the signal ended the process."""


class _NoteHandler(logging.Handler):
    """Prints the library's log as notes. A `StreamHandler` would miss that a progress bar redirects `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        print_note(record.getMessage())


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    logging.getLogger("thinwire").handlers = [_NoteHandler()]
    if is_launched():
        end_with_launcher()
    try:
        app(prog_name="thinwire")
    except InputError as error:
        # Ranks on one machine share a terminal, and one of them is enough to say what all know.
        rank_zero_says_it = error.known_to_all and is_launched() and os.environ["RANK"] != "0"
        if not rank_zero_says_it:
            print_error(error)
        sys.exit(2)
    except (RunError, OSError) as error:
        if isinstance(error, StoppedError) and error.by_sigterm:
            print_line(str(error))
            sys.exit(STOPPED_BY_SIGTERM)
        print_error(error)
        sys.exit(1)
