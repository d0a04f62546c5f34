"""A method that fails on cue. `FAULT` holds the kind, the rank and the step, as in "kill 1 25"."""

import os
import signal
import time

import thinwire as tw
from thinwire.store import tensor_files


class Faulty(tw.DoCoM):
    def step(self, s, t, objective, network):
        kind, *cue = os.environ.get("FAULT", "none").split()
        if cue == [os.environ.get("RANK"), str(t)] and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            FAULTS[kind]()
        super().step(s, t, objective, network)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_the_next_save():
    def save_half(tensors, path, metadata):
        path.write_bytes(b"half a file")
        time.sleep(1)  # the other ranks finish their parts
        os.kill(os.getppid(), signal.SIGKILL)  # the launcher that the test started
        die()

    tensor_files.save_file = save_half


FAULTS = {
    "kill": die,
    "hang": lambda: time.sleep(1000),
    "save": die_in_the_next_save,
    "terminate": lambda: os.kill(os.getppid(), signal.SIGTERM) or time.sleep(1),
}
