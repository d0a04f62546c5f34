"""Two sites with different weights and one uncompressed round, so the whole model crosses their link several times.

    sudo .venv/bin/python benchmarks/long_transfer.py [--millions 80] [--rate 100mbit] [--patience 5]

The sites are network namespaces that this script makes and removes. Nothing is sent to any other address.
"""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from namespaces import address, hosts, inside
from site_files import write_ring

import thinwire as tw

LR = 0.5
GRADIENTS = (1.0, 2.0)
"""Every entry of each site's gradient. They are of a like size, so that neither move is wild to the other site."""


def train(site, millions):
    def lap(what):
        laps[what] = time.monotonic() - began - sum(laps.values())

    logging.getLogger("thinwire").addHandler(warnings := BufferingHandler(1000))
    torch.manual_seed(site.agent)
    model = torch.nn.Linear(1000, round(1000 * millions), bias=False)
    optimizer, laps, began = torch.optim.SGD(model.parameters(), lr=LR), {}, time.monotonic()
    gossip = tw.Gossip(model, optimizer, site, local_steps=1, compressor="none", tracking=False)
    lap("the first site's weights")
    start = model.weight.detach().clone()
    model.weight.grad = torch.full_like(start, GRADIENTS[site.agent])
    optimizer.step()
    lap("a round")
    expected = start - LR * statistics.mean(GRADIENTS)
    error = (model.weight - expected).abs().max().item()
    gossip.finish()
    lap("the mean")
    times = ", ".join(f"{what} {seconds:.1f} s" for what, seconds in laps.items())
    closed = [record.getMessage() for record in warnings.buffer if "closed" in record.getMessage()]
    print(f"{site.name}: {times}; the round's result is off by {error:.1e}; {closed or 'no link closed'}")
    return bool(closed or error > 1e-6)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=float, default=80, help="of parameters")
    parser.add_argument("--rate", default="100mbit", help="of the link, each way")
    parser.add_argument("--patience", type=float, default=5)
    parser.add_argument("--site", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.site:
        with tw.Site(*args.site, patience=args.patience) as site:
            return train(site, args.millions)
    with hosts(2, args.rate) as names, tempfile.TemporaryDirectory() as folder:
        file, command = write_ring(Path(folder), [f"{address(n)}:7400" for n in (0, 1)]), [sys.executable, *sys.argv]
        sites = [
            subprocess.Popen(inside(name, *command, "--site", file, f"s{n}"), env=os.environ | {"OMP_NUM_THREADS": "1"})
            for n, name in enumerate(names)
        ]
        return max(site.wait() for site in sites)


if __name__ == "__main__":
    sys.exit(main())
