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

from thinwire.errors import InputError, RunError

STORE_FILE = "THINWIRE_STORE"  # a file, as PyTorch's TCP store listens on every interface
GRACE_SECONDS = 8


def launch(command: Sequence[str], processes: int) -> int:
    """Run `command` once per rank, and return the job's exit status. No process outlives this call."""
    if sys.platform == "win32":
        raise InputError("--processes does not work on Windows. Leave it out to simulate the agents, or use WSL")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    with tempfile.TemporaryDirectory(prefix="thinwire-") as private:
        shared = {"OMP_NUM_THREADS": str(max(1, cores // processes)), **os.environ}
        shared |= {
            "WORLD_SIZE": str(processes),
            "LOCAL_WORLD_SIZE": str(processes),
            STORE_FILE: str(Path(private, "store")),
        }
        shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        try:
            for rank in map(str, range(processes)):
                environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
                # In its own process group a rank hears Ctrl-C once, from us, and not from the terminal too.
                ranks.append(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, process_group=0))
            return _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.communicate()
            for number, handler in before.items():
                signal.signal(number, handler)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    deadline = float("inf")
    while None in (statuses := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(statuses):  # the others get a moment to say what happened
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.05)
    for rank, status in enumerate(statuses):
        if status and status < 0:
            raise RunError(f"rank {rank} was ended by {signal.Signals(-status).name}. Run again with --resume")
    return max(status or 0 for status in statuses)


def is_launched() -> bool:
    return STORE_FILE in os.environ


def end_with_launcher() -> None:
    """In a launched rank: if the launcher is killed, its end of our standard input closes, and we end too."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
