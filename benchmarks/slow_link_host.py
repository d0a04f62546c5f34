"""One host of `slow_link.py`. Every contender runs in the same loop, and evaluation is off the clock and the count."""

import logging
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from slow_link_contenders import CONTENDERS

import thinwire as tw
from thinwire.data import DataSettings, load_data
from thinwire.objectives.models import mlp
from thinwire.objectives.shards import Pool
from thinwire.report import Link

TARGET = 0.9


def race(contender, graph, train, test):
    torch.manual_seed(0)
    model = mlp((1, 28, 28), 10)
    module, optimizer = contender.make(model, graph)
    torch.manual_seed(dist.get_rank())

    def closure_on(rows):
        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(module(train[0][rows]), train[1][rows])
            loss.backward()
            return loss

        return closure

    steps, seconds, compute, queued, sent, worst = 0, 0.0, 0.0, 0.0, 0, torch.zeros(())
    while worst < TARGET and steps < contender.most_steps:
        dist.barrier()
        start, cpu, queue, before = time.perf_counter(), time.thread_time(), seconds_in_queue(), interface_bytes()
        if not steps and contender.first_batch:
            optimizer.start(closure_on(torch.arange(len(train[1]))[: contender.first_batch]))
        for _ in range(contender.eval_every):
            optimizer.step(closure_on(torch.randint(len(train[1]), (contender.batch_size,))))
        steps, seconds = steps + contender.eval_every, seconds + time.perf_counter() - start
        compute, queued = compute + time.thread_time() - cpu, queued + seconds_in_queue() - queue
        dist.barrier()  # the last messages may still be in the link's queue
        sent += interface_bytes() - before
        with torch.no_grad():
            worst = (model(test[0]).argmax(1) == test[1]).float().mean()
        dist.all_reduce(worst, dist.ReduceOp.MIN)
    totals = torch.tensor([seconds, compute, queued, sent, getattr(optimizer, "bytes_sent", 0)], dtype=torch.float64)
    dist.all_reduce(totals)
    return steps, worst.item(), *(totals / dist.get_world_size()).tolist()


def seconds_in_queue():
    """How long this thread has been ready to run while other hosts had the cores."""
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def interface_bytes():
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent


def main():
    sites, rate, delay, runs, *names = sys.argv[1:]
    logging.getLogger("thinwire").addFilter(lambda record: "its own model" not in record.msg)  # no race takes the mean
    dist.init_process_group("gloo")
    rank, settings = dist.get_rank(), DataSettings(source="mnist", agents=dist.get_world_size(), partition="by-class")
    data = load_data(settings, Path(), 0, lambda _: range(rank, rank + 1))
    pools = (Pool(rows, torch.float32, data.schema.pixel_scale) for rows in (data.train, data.test))
    train, test = (pool.take(0, slice(0, pool.sizes[0])) for pool in pools)
    for name in names:
        contender, results = CONTENDERS[name], []
        for _ in range(int(runs)):
            with tw.Site(sites, f"s{rank}") if sites else nullcontext("ring") as graph:
                results.append(race(contender, graph, train, test))
            dist.barrier()
        steps, worst, seconds, compute, queued, sent, payload = map(statistics.median, zip(*results, strict=True))
        each = ", ".join(f"{result[2]:.1f}" for result in results)
        line = f"{name:12} {worst:.1%} at step {steps}: {seconds:.1f} s ({each}), {sent / 1e6:.2f} MB at the interface"
        if payload:
            row = {"seconds": compute, "bytes_per_agent": payload, "rounds": steps * contender.rounds}
            estimate = Link.parse(rate, f"{delay}ms").seconds(row, neighbours=min(2, dist.get_world_size() - 1))
            line += f", {payload / 1e6:.2f} MB counted, {compute:.1f} s of compute, {estimate:.1f} s estimated"
            line += f", and {queued:.1f} s of waiting for a core"
        if rank == 0:
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
