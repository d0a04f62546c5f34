"""The grid behind the all-reduce contenders of `slow_link.py`: steps to 90% accuracy on 10,000 training images.

All-reduce averages exactly and PowerSGD is linear, so one process on ten hosts' batches takes the same steps.
"""

import itertools
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from slow_link_contenders import all_reduce

from thinwire.data import DataSettings, load_data
from thinwire.objectives.models import mlp
from thinwire.objectives.shards import Pool

OPTIMIZERS = [
    *((torch.optim.SGD, {"lr": lr}) for lr in (0.5, 1.0, 2.0, 3.0)),
    *((torch.optim.SGD, {"lr": lr, "momentum": m}) for lr in (0.5, 1.0, 2.0) for m in (0.5, 0.8)),
    *((torch.optim.Adam, {"lr": lr, "betas": (0.7, 0.99)}) for lr in (0.005, 0.01, 0.02)),
]


def steps_needed(make, inputs, labels, batch_size, most=100):
    torch.manual_seed(0)
    model = mlp((1, 28, 28), 10)
    module, optimizer = make(model)
    for step in range(1, most + 1):
        rows = torch.randint(len(labels), (10 * batch_size,))
        optimizer.zero_grad()
        F.cross_entropy(module(inputs[rows]), labels[rows]).backward()
        optimizer.step()
        with torch.no_grad():
            if step % 5 == 0 and (model(inputs[:10_000]).argmax(1) == labels[:10_000]).float().mean() >= 0.9:
                return step
    return f"over {most}"


if __name__ == "__main__":
    data = load_data(DataSettings(source="mnist", agents=1), Path(), 0)
    train = Pool(data.train, torch.float32, data.schema.pixel_scale).take(0, slice(0, 60_000))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        for rank, (kind, settings) in itertools.product((None, 1, 2), OPTIMIZERS):
            steps = steps_needed(all_reduce(kind, rank, **settings), *train, batch_size=112)
            print(f"PowerSGD rank {rank}" if rank else "DDP", kind.__name__, settings, steps, flush=True)
        dist.destroy_process_group()
