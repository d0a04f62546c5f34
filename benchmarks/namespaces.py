"""Test hosts on one machine: network namespaces on a bridge, behind slow links. Needs root and iproute2."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path


def address(host):
    return f"10.77.0.{host + 1}"


def inside(namespace, *command):
    return ["ip", "netns", "exec", namespace, *map(str, command)]


def run(namespace, command):
    subprocess.run(inside(namespace, *command.split()), check=True, capture_output=True)


@contextmanager
def hosts(count, rate, delay_ms=0):
    """Yields the hosts' namespaces. Each has `eth0`, limited to `rate` each way, and reaches only the others.

    `delay_ms` is the one-way delay between two hosts; each one's link adds half.
    """
    switch, *names = (f"thinwire-{os.getpid()}-{name}" for name in ("switch", *range(count)))
    with ExitStack() as cleanup:
        for name in (switch, *names):
            subprocess.run(["ip", "netns", "add", name], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name], check=False)
            run(name, "ip link set lo up")
        run(switch, "ip link add hub up type bridge")
        for host, name in enumerate(names):
            # Without segmentation offload, the interface counts every packet's headers.
            peer = f"peer eth0 netns {name} address {_mac(host)} gso_max_segs 1"
            run(switch, f"ip link add port{host} up master hub type veth {peer}")
            run(name, f"ip address add {address(host)}/24 dev eth0")
            run(name, "ip link set eth0 up")
            for other in set(range(count)) - {host}:
                run(name, f"ip neighbour add {address(other)} lladdr {_mac(other)} dev eth0")
            for namespace, device in ((name, "eth0"), (switch, f"port{host}")):
                run(namespace, f"tc qdisc add dev {device} root tbf rate {rate} burst 3200 latency 2s")
            if delay_ms:
                _delay(switch, host, delay_ms / 2, cleanup)
        yield names


def plug(namespace, is_in):
    """A host that is unplugged is told nothing: its packets vanish."""
    prefix, _, host = namespace.rpartition("-")
    run(f"{prefix}-switch", f"ip link set port{host} {'master hub' if is_in else 'nomaster'}")


def _mac(host):
    return f"02:00:00:00:00:{host + 1:02x}"


def _delay(switch, host, milliseconds, cleanup):
    """Pass a host's link through VDE's wirefilter, which unlike netem needs no kernel module."""
    if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
        raise SystemExit("link delay needs the packages vde-switch and vde-wirefilter")
    near, far, socket = f"near{host}", f"far{host}", Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "hub")
    run(switch, f"ip link add side{host} up type bridge")
    run(switch, f"ip link set port{host} master side{host}")
    for tap, bridge in ((near, f"side{host}"), (far, "hub")):
        run(switch, f"ip tuntap add {tap} mode tap")
        run(switch, f"ip link set {tap} up master {bridge}")

    def start(*command):
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = cleanup.enter_context(subprocess.Popen(inside(switch, *command), **quiet))
        cleanup.callback(process.kill)

    start("vde_switch", "--hub", "--tap", near, "--sock", socket)
    deadline = time.monotonic() + 10
    while not (socket / "ctl").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    start("wirefilter", "-v", f"{socket}:tap://{far}", "-d", milliseconds)
