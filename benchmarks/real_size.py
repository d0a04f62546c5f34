"""The memory and the CPU time that `tw.Relay` and `tw.Gossip` add to AdamW, on two processes with a language model.

    python benchmarks/real_size.py [--model distilbert/distilgpt2] [--device cuda]

Both ranks train plainly, then with each setting, in fresh processes. The tokens are random. It needs the `text` extra.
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


def measure(asked, keys):
    """The peak of the host's memory and of the GPU's, in floats a parameter, and a step's times."""
    model = transformers.AutoModelForCausalLM.from_pretrained(asked.model).to(asked.device).train()
    optimizer, unit = torch.optim.AdamW(model.parameters(), 1e-4), 4 * model.num_parameters()
    settings = dict(keys or {})
    kind = tw.Relay if settings.pop("relay", False) else tw.Gossip
    gossip = kind(model, optimizer, tw.ring(2), **settings) if keys else None

    def step():
        begin = np.array([time.process_time(), time.perf_counter()])
        tokens = torch.randint(model.config.vocab_size, (asked.batch_size, asked.tokens), device=asked.device)
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        loss.item()  # waits for a GPU
        return [time.process_time(), time.perf_counter()] - begin

    # The first round loads the kernels. Gossip sends in step 8 of each ten, and the relay in steps 3 and 8.
    seconds = np.array([step() for _ in range(ROUND + 2 + asked.rounds * ROUND)])[ROUND + 2 :].reshape(-1, ROUND, 2)
    if gossip:
        gossip.finish()
    cpu, wall = seconds.mean((0, 1))
    return (
        peak() / unit,
        torch.cuda.max_memory_allocated() / unit,
        wall,
        cpu,
        cpu / seconds[:, [0, 1, 3, 4, 5, 6], 0].mean(),
    )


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
        times = f"{wall:.3f} s, and {cpu:.3f} s of CPU time, which is {ratio:.2f} times that of steps with no round"
        print(f"{asked.keys[0] or 'plain AdamW'}: {memory}; a step takes {times}")
