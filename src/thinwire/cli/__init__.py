"""The command line. Each command imports what it needs when it runs, so that `--help` answers at once."""

import logging
import os
import sys

from thinwire.cli.commands import app
from thinwire.errors import InputError, RunError
from thinwire.transport.launch import end_with_launcher, is_launched


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"note: {record.getMessage()}", file=sys.stderr)  # looked up now, as a progress bar redirects it


def main() -> None:
    logging.getLogger("thinwire").handlers = [_Notes()]
    if is_launched():
        end_with_launcher()
    try:
        app(prog_name="thinwire")
    except (InputError, RunError) as error:
        # Ranks on one machine share a terminal, and one of them is enough to say what all know.
        if not (is_launched() and isinstance(error, InputError) and error.known_to_all and os.environ["RANK"] != "0"):
            print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
