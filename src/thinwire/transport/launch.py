"""Starting several processes on this machine, which talk over loopback only."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from thinwire.cores import core_count
from thinwire.errors import InputError, RunError

STORE_FILE = "THINWIRE_STORE"
"""The variable that names the file in which the ranks meet. PyTorch's TCP store would listen on every interface."""
GRACE_SECONDS = 8
"""How long the other ranks may go on after one has failed, so that they can say what happened."""


def launch(command: Sequence[str], processes: int) -> int:
    """Run `command` once per rank, and return the job's exit status. No process outlives this call."""
    if sys.platform == "win32":
        raise InputError("--processes does not work on Windows. Leave it out to simulate the agents, or use WSL")
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for process in ranks:
            process.send_signal(number)

    old_handlers = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    with tempfile.TemporaryDirectory(prefix="thinwire-") as private_folder:
        try:
            for rank in range(processes):
                environment = _environment(rank, processes, Path(private_folder, "store"))
                # In its own process group a rank hears Ctrl-C once, from us, and not from the terminal too.
                # The pipe is for `end_with_launcher`.
                ranks.append(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, process_group=0))
            return _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.communicate()
            for number, handler in old_handlers.items():
                signal.signal(number, handler)


def is_launched() -> bool:
    """Whether this process is a rank that `launch` started."""
    return STORE_FILE in os.environ


def end_with_launcher() -> None:
    """Make this rank end if the launcher is killed. It learns of that as its standard input closes."""

    def watch() -> None:
        os.read(0, 1)  # the launcher never writes, so this returns only at the end
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _environment(rank: int, processes: int, store: Path) -> dict[str, str]:
    """Return a rank's variables: ours, those that `torchrun` would set, and a share of the cores unless one is set."""
    return {
        "OMP_NUM_THREADS": str(max(1, core_count() // processes)),
        **os.environ,
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        STORE_FILE: str(store),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Wait until all ranks have ended, or for GRACE_SECONDS after one has failed. Return the highest exit status."""
    deadline = float("inf")
    while True:
        statuses = [process.poll() for process in ranks]  # None for one that still runs
        if None not in statuses or time.monotonic() >= deadline:
            break
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.05)
    for rank, status in enumerate(statuses):
        if status is not None and status < 0:
            raise RunError(f"rank {rank} was ended by {signal.Signals(-status).name}. Run again with --resume")
    return max(status or 0 for status in statuses)
