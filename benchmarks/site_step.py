"""The CPU time of a DoCoM step at a real site, with a model so small that only the fixed costs count.

    python benchmarks/site_step.py [--sites 4] [--steps 3000]

The sites form a ring on this machine, over TLS. Each prints the time of all its threads.
"""

import argparse
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from site_files import write_ring

import thinwire as tw

FEATURES = 14


def train(folder, name, steps):
    inputs = torch.randn(200, FEATURES)
    problem = tw.Problem("logistic", None, [(inputs, (inputs[:, 0] > 0).long())])
    times = []
    with tw.Site(folder / "sites.toml", name) as site:
        method = tw.DoCoM(lr=0.03, compressor="top-k:25%")
        tw.run(
            problem,
            method,
            site,
            steps=steps,
            eval_every=steps // 6,
            callback=lambda _: times.append(time.process_time()),
        )
    # The first stretch loads the kernels, and the last ends with the mean.
    print(f"{name}: {1000 * (times[5] - times[1]) / (4 * (steps // 6)):.2f} ms of CPU time a step")


def main(sites):
    with tempfile.TemporaryDirectory() as scratch:
        with ExitStack() as ports:
            free = [ports.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(sites)]
            addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in free]
        write_ring(Path(scratch), addresses)
        command = [sys.executable, *sys.argv, "--folder", scratch, "--site"]
        processes = [subprocess.Popen([*command, f"s{number}"]) for number in range(sites)]
        return max(process.wait() for process in processes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--site", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    sys.exit(train(asked.folder, asked.site, asked.steps) if asked.site else main(asked.sites))
