"""Seconds and bytes to 90% worst-agent test accuracy, on MNIST by class over ten hosts with slow links.

    sudo -E .venv/bin/python benchmarks/slow_link.py [--rate 2mbit] [--delay 25] [CONTENDER...]

The hosts are network namespaces that this script makes and removes. Nothing is sent to any other address.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from namespaces import address, hosts, inside

HOSTS = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=["docom", "beer", "ddp", "powersgd", "docom-paper"])
    parser.add_argument("--rate", default="2mbit", help="of each host's link, each way")
    parser.add_argument("--delay", type=float, default=0, help="one way between two hosts, in milliseconds")
    args = parser.parse_args()
    worker = [sys.executable, Path(__file__).with_name("slow_link_host.py"), args.rate, args.delay, *args.contenders]
    job = {"WORLD_SIZE": str(HOSTS), "MASTER_ADDR": address(0), "MASTER_PORT": "29500"}
    job |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    with hosts(HOSTS, args.rate, args.delay) as names:
        ranks = [
            subprocess.Popen(inside(name, *worker), env=os.environ | job | {"RANK": str(rank)})
            for rank, name in enumerate(names)
        ]
        try:
            return any(rank.wait() for rank in ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


if __name__ == "__main__":
    sys.exit(main())
