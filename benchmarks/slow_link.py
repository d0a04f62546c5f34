"""Seconds and bytes to 90% worst-agent test accuracy, on MNIST by class over ten hosts with slow links.

    sudo -E .venv/bin/python benchmarks/slow_link.py [--rate 2mbit] [--delay 25] [--hosts 10] [--gloo] [CONTENDER...]

The hosts are network namespaces that this script makes and removes. Nothing is sent to any other address.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from namespaces import address, hosts, inside
from site_files import write_ring


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=["local-relay", "local-gossip", "docom", "ddp", "powersgd"])
    parser.add_argument("--rate", default="2mbit", help="of each host's link, each way")
    parser.add_argument("--delay", type=float, default=0, help="one way between two hosts, in milliseconds")
    parser.add_argument("--hosts", type=int, default=10, help="on the ring; the contenders are tuned for ten")
    parser.add_argument("--runs", type=int, default=3, help="of each contender, for the median")
    parser.add_argument("--gloo", action="store_true", help="run thinwire's contenders over Gloo, and not as sites")
    args = parser.parse_args()
    job = {"WORLD_SIZE": str(args.hosts), "MASTER_ADDR": address(0), "MASTER_PORT": "29500"}
    job |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    with hosts(args.hosts, args.rate, args.delay) as names, tempfile.TemporaryDirectory() as folder:
        sites = "" if args.gloo else write_ring(Path(folder), [f"{address(host)}:7400" for host in range(args.hosts)])
        worker = [sys.executable, Path(__file__).with_name("slow_link_host.py"), sites, args.rate, args.delay]
        worker += [args.runs, *args.contenders]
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
