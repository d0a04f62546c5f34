"""The memory and the CPU time that `tw.Relay` and `tw.Gossip` add to AdamW, on two processes with a language model.

    python benchmarks/real_size.py [--model distilbert/distilgpt2] [--device cuda]

Both ranks train plainly, then with each setting, in fresh processes. Once its memory is measured, each takes its steps
in turn with a second model that has no rounds. The machine's speed drifts by more than the rounds cost, and so that
drift hits both alike. The tokens are random. It needs the `text` extra.
"""

import argparse
import json
import sys
import time

import numpy as np
import torch
import transformers
from measure import peak

import thinwire as tw
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect
from thinwire.transport.launch import is_launched, launch

ROUND = 10
SETTINGS = [None, {"relay": True}, {"tracking": False}, {"tracking": False, "lag": 2}, {"tracking": True}]


class Training:
    def __init__(self, asked, keys):
        self.asked = asked
        self.model = transformers.AutoModelForCausalLM.from_pretrained(asked.model).to(asked.device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        settings = dict(keys or {})
        kind = tw.Relay if settings.pop("relay", False) else tw.Gossip
        self.rounds = kind(self.model, self.optimizer, tw.ring(2), **settings) if keys else None

    def step(self):
        """Return its CPU time and its time by the clock."""
        begin = np.array([time.process_time(), time.perf_counter()])
        shape = (self.asked.batch_size, self.asked.tokens)
        tokens = torch.randint(self.model.config.vocab_size, shape, device=self.asked.device)
        self.optimizer.zero_grad()
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        loss.item()  # waits for a GPU
        return [time.process_time(), time.perf_counter()] - begin


def measure(asked, keys):
    """Return the peak memory of the host and the GPU, in floats a parameter, a step's times, and their ratio."""
    ours = Training(asked, keys)
    for _ in range(ROUND + 2):  # the first round loads the kernels
        ours.step()
    if ours.rounds:
        ours.rounds.finish()
    unit = 4 * ours.model.num_parameters()
    memory = (peak() / unit, torch.cuda.max_memory_allocated() / unit)

    plain = Training(asked, None)
    plain.step()  # which makes its optimizer's state
    pairs = [(ours.step(), plain.step()) for _ in range(asked.rounds * ROUND)]
    (cpu, wall), (plain_cpu, _) = np.mean(pairs, 0)
    if ours.rounds:
        ours.rounds.finish()
    return *memory, wall, cpu, cpu / plain_cpu


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--keys", type=json.loads, nargs="+", default=SETTINGS, help="as JSON; null for none")
    asked = parser.parse_args()
    if not is_launched():
        sys.exit(max(launch([sys.executable, *sys.argv, "--keys", json.dumps(keys)], 2) for keys in asked.keys))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    team = Collectives(connect(300))
    host, gpu, wall, cpu, ratio = map(max, zip(*team.gather(measure(asked, *asked.keys)), strict=True))
    if team.leads:
        memory = f"{host:.2f} floats a parameter" + f", and {gpu:.2f} on the GPU" * bool(gpu)
        times = f"{wall:.3f} s, and {cpu:.3f} s of CPU time, which is {ratio:.2f} times that of the plain model"
        print(f"{asked.keys[0] or 'plain AdamW'}: {memory}; a step takes {times}")
