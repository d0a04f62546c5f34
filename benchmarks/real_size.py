"""The memory and the CPU time that `tw.Gossip` adds to AdamW, on two processes that train all of a language model.

    python benchmarks/real_size.py [--model distilbert/distilgpt2] [--device cuda]

Both ranks train plainly, then with each setting, in fresh processes. The tokens are random. It needs the `text` extra.
"""

import argparse
import json
import sys
import time

import torch
import transformers
from measure import peak

import thinwire as tw
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect
from thinwire.transport.launch import is_launched, launch

ROUND = 10
SETTINGS = [None, {"tracking": False}, {"tracking": False, "lag": 2}, {"tracking": True}]


def measure(asked, keys):
    """The peak of the host's memory and of the GPU's, in floats a parameter, and a step's CPU and wall-clock time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(asked.model).to(asked.device).train()
    optimizer, unit = torch.optim.AdamW(model.parameters(), 1e-4), 4 * model.num_parameters()
    gossip = tw.Gossip(model, optimizer, tw.ring(2), local_steps=ROUND, **keys) if keys else None

    def train(steps):
        for _ in range(steps):
            tokens = torch.randint(model.config.vocab_size, (asked.batch_size, asked.tokens), device=asked.device)
            optimizer.zero_grad()
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
        loss.item()  # waits for a GPU
        return time.process_time(), time.perf_counter()

    begin, end = train(ROUND + 2), train(asked.rounds * ROUND)  # the first round loads the kernels
    if gossip:
        gossip.finish()
    seconds = [(late - early) / (asked.rounds * ROUND) for early, late in zip(begin, end, strict=True)]
    return peak() / unit, torch.cuda.max_memory_allocated() / unit, *seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--keys", type=json.loads, nargs="+", default=SETTINGS, help="Gossip's, as JSON; null for none")
    asked = parser.parse_args()
    if not is_launched():
        sys.exit(max(launch([sys.executable, *sys.argv, "--keys", json.dumps(keys)], 2) for keys in asked.keys))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    team = Collectives(connect(300))
    host, gpu, cpu, wall = map(max, zip(*team.gather(measure(asked, *asked.keys)), strict=True))
    if team.leads:
        memory = f"{host:.2f} floats a parameter" + f", and {gpu:.2f} on the GPU" * bool(gpu)
        print(f"{asked.keys[0] or 'plain AdamW'}: {memory}; a step takes {wall:.3f} s, and {cpu:.3f} s of CPU time")
