"""distilgpt2 with `tw.Relay` at two real sites on this machine: one sharded over two ranks, and one whole.

    python benchmarks/sharded_site.py TEXT [--model distilbert/distilgpt2]

The sites start from different weights, the sharded one restarts with nothing, and the run is short. So the whole model
travels three times: at the start, at the rejoin and at `finish`. Each rank prints how far its memory rose in each of
those, in floats for each parameter of the whole model. That counts what the process alone holds, and not the spooled
files that the system may drop. It also prints the CPU time of one round.
"""

import argparse
import ctypes
import gc
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from site_files import write_ring
from torch.distributed.fsdp import fully_shard

import thinwire as tw
from thinwire.transport.tensors import checksum

STEPS = 30
RESTART_AT = 12
TOKENS = 64


def own_memory():
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


@contextmanager
def watching(name, rises, unit):
    """Note how far the memory rises in the block above where it begins or ends, whichever is higher."""

    def settled():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return own_memory()

    def watch():
        while not is_over.wait(0.002):
            seen.append(own_memory())

    is_over = threading.Event()
    seen = [before := settled()]
    watcher = threading.Thread(target=watch)
    watcher.start()
    yield
    is_over.set()
    watcher.join()
    rises[name] = round((max(seen) - max(before, settled())) / unit, 2)


def train(asked):
    is_sharded = asked.site == "s1"
    rank = int(os.environ["RANK"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(asked.model)
    rows = torch.tensor(tokenizer(asked.text.read_text()[:200_000], verbose=False)["input_ids"]).unfold(
        0, TOKENS, TOKENS
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(asked.model)
    unit = 4 * model.num_parameters()
    if is_sharded:
        dist.init_process_group("gloo", f"file://{asked.folder}/group", rank=rank, world_size=2)
        for weights in model.parameters():
            weights.data.mul_(0.5)
        for module in (*model.transformer.h, model):
            fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    settings = {"group": dist.group.WORLD if is_sharded else None, "lag": 1}
    draws = torch.Generator().manual_seed(rank + is_sharded)
    rises = {}
    cpu_times = {}

    @torch.no_grad()
    def held_out_loss():
        model.eval()
        return sum(model(row[None], labels=row[None]).loss.item() for row in rows[:8]) / 8

    def train_to(step):
        model.train()
        while site.step < step:
            batch = rows[8 + torch.randint(len(rows) - 8, (1 if is_sharded else 2,), generator=draws)]
            model(batch, labels=batch).loss.backward()
            began = time.process_time()
            optimizer.step()
            cpu_times[site.step] = time.process_time() - began
            optimizer.zero_grad()

    site = tw.Site(asked.folder / "sites.toml", asked.site, patience=60)
    with watching("start", rises, unit):
        relay = tw.Relay(model, optimizer, site, **settings)
    before = held_out_loss()
    train_to(RESTART_AT)
    if is_sharded:
        site.close()
        with watching("rejoin", rises, unit):
            relay = tw.Relay(model, optimizer, site, **settings)
    train_to(STEPS)
    with watching("finish", rises, unit):
        relay.finish()
    site.close()
    last = model.transformer.ln_f.weight
    mark = checksum(last.full_tensor() if is_sharded else last)
    print(f"{asked.site}, rank {rank}: held-out loss {before:.3f} -> {held_out_loss():.3f}, checksum {mark}, {rises}")
    # With a lag of 1, a round is sent in one step and applied in the next.
    a_round = cpu_times[STEPS - 5] + cpu_times[STEPS - 4] - cpu_times[STEPS - 3] - cpu_times[STEPS - 2]
    print(f"{asked.site}, rank {rank}: a round takes {a_round:.2f} s of CPU time")


def main(asked):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            addresses = [f"127.0.0.1:{free.getsockname()[1]}" for free in (one, other)]
        write_ring(Path(scratch), addresses)
        processes = []
        for site, rank in (("s0", 0), ("s1", 0), ("s1", 1)):
            environment = os.environ | {"RANK": str(rank), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            command = [sys.executable, *sys.argv, "--folder", scratch, "--site", site]
            processes.append(subprocess.Popen(command, env=environment))
        statuses = [process.wait() for process in processes]
    print(f"{time.monotonic() - began:.0f} s in all")
    return any(statuses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--site", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.exit(train(asked) if asked.site else main(asked))
