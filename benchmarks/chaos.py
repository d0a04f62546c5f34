"""A ring of six sites, of which one has an outage or makes a mistake every 20 seconds, and is then brought back.

    sudo .venv/bin/python benchmarks/chaos.py [--minutes 10] [--seed 0] [--experiment benchmarks/chaos-relay.toml]

A site is killed, frozen or cut off, gets a NaN in its gradient, uses 100 times its `lr`, or loses all its files.
The sites are network namespaces that this script makes and removes. Nothing is sent to any other address.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import defaultdict
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

import psutil
from namespaces import address, hosts, inside, plug
from safetensors.torch import load_file
from site_files import write_ring

from thinwire.report import read_results
from thinwire.store.checkpoints import read_newest_piece

SITES, PERIOD, SETTLED = 6, 20, 30
ROUND_OFF = 1e-5
EXPERIMENT = Path(__file__).with_suffix(".toml")
PATIENCE = tomllib.loads(EXPERIMENT.read_text())["network"]["patience"]
LONGEST_PAUSE = {"killed": 2, "frozen": PATIENCE + 2, "cut off": PATIENCE + 2, "NaN": 2, "lr": 2, "wiped": 2}


def thinwire_run(experiment, sites, out, steps, program=("-m", "thinwire")):
    options = ["--sites", sites, "--out", out, "--set", f"steps={steps}", "--resume"]
    options += ["--set", "eval_every=10"]  # a pause is measured between rows of metrics, so they must come often
    return [sys.executable, *program, "run", experiment, *map(str, options)]


class Site:
    def __init__(self, number, namespace, experiment, sites, out, steps, cleanup):
        self.namespace, self.folder, self._cleanup = namespace, out / f"s{number}", cleanup
        self.mistake = out.parent / f"{out.name}-mistake-{number}"
        program = EXPERIMENT.with_name("chaos_site.py"), self.mistake
        command = thinwire_run(experiment, sites, self.folder, steps, program)
        self._command = inside(namespace, *command, "--site", f"s{number}")
        self.memory = []
        """For each of its processes, the megabytes at each look after it had settled."""
        self.start()

    def start(self):
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        self.process = psutil.Popen(self._command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **quiet)
        self._cleanup.callback(self.end, self.process)
        self.step, self.stepped_at, self._back_at = self._last_step(), None, None
        self.memory.append([])

    @staticmethod
    def end(process):
        if process.poll() is None:
            process.kill()
            process.wait()

    def wipe(self):
        self.end(self.process)
        shutil.rmtree(self.folder)

    def mend_lr(self):
        """By now it should have stopped by itself."""
        self.mistake.unlink()
        if self.process.poll() is None:
            print(f"{self.folder.name} trained on with its large lr")
        else:
            self.start()

    def look(self):
        """The seconds since its last new row of metrics, or 0 if it has not begun to train."""
        now, step = time.monotonic(), self._last_step()
        if step > self.step:
            self.step, self.stepped_at, self._back_at = step, now, self._back_at or now
            if now > self._back_at + SETTLED:
                self.memory[-1].append(self.process.memory_info().rss / 1e6)
        return now - (self.stepped_at or now)

    def _last_step(self):
        path = self.folder / "metrics.csv"
        lines = path.read_bytes()[-2000:].split(b"\n")[1:-1] if path.exists() else []
        return int(lines[-1].split(b",")[2]) if lines else 0


def watch(sites, seconds):
    """The longest that any of them went without a new row."""
    until, longest = time.monotonic() + seconds, 0.0
    while time.monotonic() < until:
        longest = max(longest, *(site.look() for site in sites))
        time.sleep(0.05)
    return longest


def strike(victim, fault, others):
    """Returns the others' longest pause, in the whole period."""
    do, seconds, undo = {
        "killed": (lambda: victim.end(victim.process), 3, victim.start),
        "frozen": (lambda: victim.process.send_signal(signal.SIGSTOP), 2 * PATIENCE, victim.process.resume),
        "cut off": (lambda: plug(victim.namespace, False), 2 * PATIENCE, lambda: plug(victim.namespace, True)),
        "NaN": (lambda: victim.mistake.write_text("NaN"), 3, lambda: None),
        "lr": (lambda: victim.mistake.write_text("lr"), 8, victim.mend_lr),
        "wiped": (victim.wipe, 3, victim.start),
    }[fault]
    do()
    pause = watch(others, seconds)
    undo()
    return max(pause, watch(others, PERIOD - seconds))


def finished(sites):
    statuses = [site.process.wait() for site in sites]
    if any(statuses):
        sys.exit(f"the sites ended with the statuses {statuses}")
    return [read_results(site.folder).rows[-1] for site in sites]


def shared_points_differ_by(sites):
    """Return the largest difference between the sites' relayed points in their last checkpoints, if they have any."""
    saved = [read_newest_piece(next((site.folder / "checkpoints").iterdir())).tensors for site in sites]
    points = [tensors["state.shared.point"] for tensors in saved if "state.shared.point" in tensors]
    return max((float((point - points[0]).abs().max()) for point in points), default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--experiment", type=Path, default=EXPERIMENT)
    parser.add_argument("--out", type=Path, help="keep the sites' folders here")
    args = parser.parse_args()
    pick, pauses = random.Random(args.seed), defaultdict(list)
    with hosts(SITES, "100mbit") as names, tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        file, out = write_ring(Path(scratch), [f"{address(n)}:7400" for n in range(SITES)]), args.out or Path(scratch)

        def start_all(folder, steps):
            return [
                Site(number, name, args.experiment, file, out / folder, steps, cleanup)
                for number, name in enumerate(names)
            ]

        trial = finished(start_all("trial", 1500))[0]
        pace = trial["step"] / trial["seconds"]
        sites = start_all("broken", steps := round(pace * 60 * args.minutes))
        while not all(site.stepped_at for site in sites):
            watch(sites, 1)
        faults_to_come = cycle(pick.sample(list(LONGEST_PAUSE), len(LONGEST_PAUSE)))
        while max(site.step for site in sites) < steps - 1.5 * PERIOD * pace:
            victim, fault = pick.choice(sites), next(faults_to_come)
            pauses[fault].append(strike(victim, fault, [site for site in sites if site is not victim]))
        accuracy = finished(sites)[0]["test_accuracy"]
        subprocess.run(thinwire_run(args.experiment, file, out / "unbroken", steps), check=True, capture_output=True)
        unbroken = read_results(out / "unbroken").rows[-1]["test_accuracy"]
        first, *others = (load_file(next((site.folder / "models").iterdir())) for site in sites)
        difference = shared_points_differ_by(sites)
    faults = sum(map(len, pauses.values()))
    memory = max((sizes for site in sites for sizes in site.memory if sizes), key=lambda sizes: max(sizes) - sizes[0])
    is_one = all(other[name].equal(first[name]) for other in others for name in first)
    print(f"{faults} faults in {faults * PERIOD / 60:.1f} minutes, and {steps:,} steps")
    for fault, seconds in pauses.items():
        print(f"{fault} {len(seconds)} times: the others paused for at most {max(seconds):.2f} s")
    print(f"the process that grew most went from {memory[0]:.0f} to {max(memory):.0f} MB")
    print(f"one model: {is_one}. Test accuracy {accuracy:.2%}, and {unbroken:.2%} in an unbroken simulation")
    if difference is not None:
        print(f"before the mean, the shared points differed by at most {difference:.1e}")
        is_one &= difference < ROUND_OFF
    is_prompt = all(max(seconds) <= LONGEST_PAUSE[fault] for fault, seconds in pauses.items())
    return not (is_one and is_prompt and abs(accuracy - unbroken) <= 0.01 and faults * PERIOD >= 60 * args.minutes)


if __name__ == "__main__":
    sys.exit(main())
