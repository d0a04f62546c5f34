"""What the contenders of `peers.py` share: the model, the data, a client's training, and the clock."""

import json
import os
import socket
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn
from torch.nn.functional import cross_entropy

CLIENTS = 100
ROWS = 600
CORES = len(os.sched_getaffinity(0))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(784, 100)
        self.output = nn.Linear(100, 10)

    def forward(self, images):
        return self.output(torch.sigmoid(self.hidden(images)))


@dataclass(frozen=True)
class Work:
    """One contender's job. In each round, every client goes once through its rows, in order."""

    folder: str
    rounds: int
    batch_size: int
    lr: float
    driver: int  # the id of the driver's process, whose descendants are the contender

    @classmethod
    def from_driver(cls):
        if "PEERS_WORK" not in os.environ or [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise SystemExit("a contender runs only in a network namespace with nothing but loopback. Run peers.py")
        return cls(**json.loads(os.environ["PEERS_WORK"]))

    @property
    def local_steps(self):
        return ROWS // self.batch_size

    def read(self, name):
        with np.load(Path(self.folder, f"{name}.npz")) as arrays:
            return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def rows(self, name):
        """Return the inputs and labels of a client, given its number, or of `"test"`."""
        arrays = self.read(name)
        return arrays["inputs"], arrays["labels"]

    def starting_model(self, network=Network):
        model = network()
        model.load_state_dict(self.read("start"))
        return model

    def train_client(self, model, inputs, labels):
        optimizer = torch.optim.SGD(model.parameters(), lr=self.lr)
        for batch, targets in zip(inputs.split(self.batch_size), labels.split(self.batch_size), strict=True):
            optimizer.zero_grad()
            cross_entropy(model(batch), targets).backward()
            optimizer.step()

    def end_round(self, number):
        """Note the clocks after the first round and the last. Rounds count from 1."""
        # The CPU's clock is slow to read, so it is read outside the stretch that the wall clock spans.
        if number == 1:
            cpu = self._cpu_seconds()
            self._report("first", cpu=cpu, wall=time.monotonic())
        if number == self.rounds:
            wall = time.monotonic()
            self._report("last", cpu=self._cpu_seconds(), wall=wall)

    def finish(self, model):
        """Test the final model, and leave its accuracy and weights for the driver."""
        inputs, labels = self.rows("test")
        with torch.no_grad():
            accuracy = (model(inputs).argmax(1) == labels).float().mean().item()
        self._report("result", accuracy=accuracy)
        save_weights(Path(self.folder, "final.npz"), model)

    def _cpu_seconds(self):
        total = 0.0
        for process in psutil.Process(self.driver).children(recursive=True):
            try:
                times = process.cpu_times()
            except psutil.NoSuchProcess:
                continue
            total += times.user + times.system + times.children_user + times.children_system
        return total

    def _report(self, name, **values):
        Path(self.folder, f"{name}.json").write_text(json.dumps(values))


def save_weights(file, model):
    np.savez(file, **{name: weights.numpy() for name, weights in model.state_dict().items()})


# Ray sends a main script's functions anew with each message, so a cache lasts only if it is in an imported module.
@cache
def kept_rows(work, client):
    return work.rows(client)


@cache
def kept_model(work):
    return work.starting_model()
