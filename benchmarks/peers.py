"""The same FedAvg work in thinwire's simulator, Apple's pfl, Flower's simulation and a plain PyTorch loop.

    pip install -e ".[peers]"
    python benchmarks/peers.py [--rounds N] [--batch-size N] [--lr X] [CONTENDER ...]

100 clients hold 600 rows of MNIST each, and train a 784-100-10 sigmoid network with plain SGD, one pass a round. All
contenders start from the same weights and take the same batches, so they must end at the same model.

Each is a fresh process, timed after an untimed job that fills the caches of files and of compiled code. The figures for
a round leave out the first round. CPU time and memory are summed over all of a contender's processes.

Ray looks for a cloud's metadata service even with its telemetry off. So every contender runs in a network namespace
with nothing but loopback, which takes Linux, `unshare` and iproute2.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import psutil
import torch
from peers_work import CLIENTS, CORES, ROWS, Network, Work, save_weights

from thinwire.data import DataSettings, load_data

HERE = Path(__file__).resolve().parent
TORCHRUN = ["-m", "torch.distributed.run", f"--nproc-per-node={CORES}", "--master-addr=127.0.0.1"]
CONTENDERS = {
    "thinwire": [HERE / "peers_thinwire.py"],
    "plain": [HERE / "peers_plain.py"],
    "pfl": [HERE / "peers_pfl.py"],
    "pfl-torchrun": [*TORCHRUN, HERE / "peers_pfl.py"],
    "flower": [HERE / "peers_flower.py"],
}
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"']
VARIABLES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes Ray take loopback as its address
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}
SECONDS_BETWEEN_SAMPLES = 0.25
ACCURACY_TOLERANCE = 0.002
WEIGHT_TOLERANCE = 1e-3  # as a share of the distance from the starting weights


@dataclass(frozen=True)
class Outcome:
    job_seconds: float
    round_seconds: float
    round_cpu_seconds: float
    peak_bytes: int
    accuracy: float
    move: torch.Tensor  # the final weights minus the starting ones


def isolated(*command):
    return [*ISOLATED, "sh", *map(str, command)]


def require_isolation():
    try:
        subprocess.run(isolated("true"), check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit("cannot make a network namespace. That takes unshare, iproute2 and user namespaces") from error


def versions(contenders):
    packages = ["thinwire", "torch"]
    if any(name.startswith("pfl") for name in contenders):
        packages += ["pfl"]
    if "flower" in contenders:
        packages += ["flwr", "ray"]
    try:
        return ", ".join(f"{package} {version(package)}" for package in packages)
    except PackageNotFoundError as error:
        raise SystemExit(f'{error.name} is missing. Run pip install -e ".[peers]"') from error


def write_inputs(folder):
    """Write each client's rows, the test set and the starting weights."""
    data = load_data(DataSettings(source="mnist", agents=CLIENTS, partition="iid"), Path(), seed=0)
    scale, shift = data.schema.pixel_scale

    def write(name, pixels, labels):
        inputs = pixels.reshape(len(pixels), -1) * scale + shift
        np.savez(folder / f"{name}.npz", inputs=inputs.astype(np.float32), labels=labels)

    for client in range(CLIENTS):
        rows = slice(client * ROWS, (client + 1) * ROWS)
        write(client, data.train.inputs[rows], data.train.targets[rows])
    write("test", data.test.inputs, data.test.targets)
    torch.manual_seed(0)
    save_weights(folder / "start.npz", Network())


@contextmanager
def watching_descendants():
    """Yield a list that fills with samples of their summed PSS. Afterwards, end those that still run."""
    samples = []
    seen = set()
    done = threading.Event()

    def watch():
        while not done.wait(SECONDS_BETWEEN_SAMPLES):
            total = 0
            for process in psutil.Process().children(recursive=True):
                seen.add(process)
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    total += process.memory_full_info().pss
            samples.append(total)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()
        for process in seen:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def run(name, work):
    folder = Path(work.folder)
    log = folder / "log.txt"
    variables = os.environ | VARIABLES | {"PEERS_WORK": json.dumps(asdict(work))}
    variables |= {"RAY_TMPDIR": work.folder, "FLWR_HOME": work.folder}
    command = isolated(sys.executable, *CONTENDERS[name])
    with log.open("w") as output, watching_descendants() as memory:
        began = time.perf_counter()
        job = subprocess.run(command, env=variables, stdout=output, stderr=subprocess.STDOUT, check=False)
        seconds = time.perf_counter() - began
    if job.returncode or not (folder / "result.json").exists():
        raise SystemExit(f"{log.read_text()[-4000:]}\n{name} failed")

    def take(report):
        file = folder / f"{report}.json"
        values = json.loads(file.read_text())
        file.unlink()
        return values

    first = take("first")
    last = take("last")
    start = work.read("start")
    final = work.read("final")
    return Outcome(
        job_seconds=seconds,
        round_seconds=(last["wall"] - first["wall"]) / (work.rounds - 1),
        round_cpu_seconds=(last["cpu"] - first["cpu"]) / (work.rounds - 1),
        peak_bytes=max(memory),
        accuracy=take("result")["accuracy"],
        move=torch.cat([(final[key] - start[key]).flatten() for key in start]),
    )


def require_same_result(outcomes):
    (first_name, first), *others = outcomes.items()
    for name, outcome in others:
        gap = ((outcome.move - first.move).norm() / first.move.norm()).item()
        if not (abs(outcome.accuracy - first.accuracy) <= ACCURACY_TOLERANCE and gap <= WEIGHT_TOLERANCE):
            raise SystemExit(
                f"{name} and {first_name} did not do the same work: their accuracies are {outcome.accuracy:.4f} and "
                f"{first.accuracy:.4f}, and their weights differ by {gap:.2g} of the distance moved"
            )


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", help=f"any of {', '.join(CONTENDERS)}; all by default")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=20)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--no-warm-up", action="store_true", help="skip the untimed job")
    options = parser.parse_args()
    if unknown := set(options.contenders) - set(CONTENDERS):
        parser.error(f"unknown contender {min(unknown)}. Choose from {', '.join(CONTENDERS)}")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, as the first is left out")
    if options.batch_size < 1 or ROWS % options.batch_size:
        parser.error(f"--batch-size must divide a client's {ROWS} rows")
    return options


def main():
    options = parse_options()
    contenders = options.contenders or list(CONTENDERS)
    require_isolation()
    print(f"{versions(contenders)}, on {CORES} cores")
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        work = Work(folder, options.rounds, options.batch_size, options.lr, driver=os.getpid())
        write_inputs(Path(folder))
        print(f"{work.rounds} rounds of {work.local_steps} local steps on {work.batch_size} rows, at lr {work.lr}\n")
        print("| Contender | Whole job, s | Round, s | Round, CPU s | Peak PSS, MB | Test accuracy |")
        print("|---|---|---|---|---|---|", flush=True)
        for name in contenders:
            if not options.no_warm_up:
                run(name, replace(work, rounds=2))
            outcome = run(name, work)
            outcomes[name] = outcome
            print(
                f"| {name} | {outcome.job_seconds:.1f} | {outcome.round_seconds:.3f} | {outcome.round_cpu_seconds:.3f} "
                f"| {outcome.peak_bytes / 1e6:.0f} | {outcome.accuracy:.4f} |",
                flush=True,
            )
    require_same_result(outcomes)


if __name__ == "__main__":
    main()
