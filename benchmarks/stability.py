"""Every gossip method with only `lr` given, with every built-in compressor, on five graphs of 16 and 64 agents.

    python benchmarks/stability.py [--model mlp] [--methods docom beer] [--compressors top-k:5%] [--graphs star]

The data is the digits, shrunk to 4 x 4 pixels and split by class. Prints what is unstable or refused, and exits with 1
if anything is unstable. A run is stable if it finishes, and

- the mean model's loss falls at least half as far as it does when all agents are linked and nothing is compressed;
- the consensus gap ends below that of agents who never talk;
- the gap in the second half of the run stays within twice its highest in the first.

A harsh compressor on a thin graph is slow, not unstable. So with `--retry STEPS`, a run that fails only the first
condition is run again for that many steps, and counts as "slow" if it then meets all three.
"""

import argparse
import sys
from collections import Counter
from functools import cache
from itertools import product

import networkx as nx
import torch
from sklearn.datasets import load_digits

import thinwire as tw
from thinwire.methods import METHODS

LR, RADIUS, BATCH_SIZE = 0.02, 10.0, 4
SLOW = "the loss falls too little"
GOSSIP = [name for name, method in METHODS.items() if method.family == "gossip"]
GRAPHS = ["ring", "star", "tree", "torus", "exponential"]
COMPRESSORS = [
    *("none", "top-k:20%", "top-k:5%,16-bit", "top-k:1%", "sign-top-k:10%,per-tensor", "sign-top-k:2%,dct", "sign"),
    *("rand-k:8,per-tensor", "rand-k:2%", "qsgd:4", "qsgd:1", "bits:2", "bits:1"),
]


class Alone(tw.Method):
    lr: float

    def init(self, x, objective, network):
        return tw.State(x=x)

    def step(self, s, t, objective, network):
        s.x -= self.lr * objective.gradient(s.x, t)


def digits(model, agents):
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    inputs = torch.nn.functional.avg_pool2d(pixels.view(-1, 8, 8).float() / 16, 2).flatten(1)
    shards = [(inputs[rows], labels[rows]) for rows in labels.argsort(stable=True).tensor_split(agents)]
    return tw.Problem(model, None, shards, l2=1e-3)


def graph_of(name, agents):
    return tw.Graph(nx.full_rary_tree(2, agents) if name == "tree" else name, agents)


def train(problem, method, graph, steps):
    """Whether it finished, its losses and its consensus gaps."""
    result = tw.run(problem, method, graph, steps=steps, eval_every=steps // 10)
    return result.status == "finished", *([row[key] for row in result.metrics] for key in ("loss", "consensus_gap"))


def defaults(names, compressors, lr):
    for name in names:
        kind = METHODS[name]
        given = {"lr": lr} if "lr" in kind.model_fields else {"radius": RADIUS}
        for more in [{"compressor": each} for each in compressors] if "compressor" in kind.model_fields else [{}]:
            yield " ".join([name, *more.values()]), kind(**given, **more, batch_size=BATCH_SIZE)


def verdicts(model, agents, graphs, names, compressors, steps, *, lr=LR, retry=0):
    """Each case with "stable", "slow", "unstable" or "refused", and why."""
    problem = digits(model, agents)

    @cache
    def yardsticks(steps):
        _, linked_losses, _ = train(problem, tw.DSGD(lr=lr, batch_size=BATCH_SIZE), "complete", steps)
        *_, lonely_gaps = train(problem, Alone(lr=lr, batch_size=BATCH_SIZE), "ring", steps)
        return linked_losses, lonely_gaps

    def judge(method, graph, steps):
        finished, losses, gaps = train(problem, method, graph_of(graph, agents), steps)
        if not finished:
            return ["it diverged"], f"within {steps} steps"
        linked_losses, lonely_gaps = yardsticks(steps)
        fall = (linked_losses[0] - losses[-1]) / (linked_losses[0] - linked_losses[-1])
        gap, growth = gaps[-1] / lonely_gaps[-1], max(gaps[6:]) / max(*gaps[:6], 1e-30)
        met = {SLOW: fall >= 0.5, "the gap is wide": gap < 1, "the gap grows": growth <= 2}
        figures = f"fall {fall:.2f}, gap {gap:.2g}, growth {growth:.2f} at {steps} steps"
        return [fault for fault, is_met in met.items() if not is_met], figures

    for graph, (label, method) in product(graphs, defaults(names, compressors, lr)):
        case = f"{label} on the {graph} of {agents}"
        try:
            faults, figures = judge(method, graph, steps)
        except tw.InputError as error:
            yield case, "refused", str(error)
            continue
        if is_slow := faults == [SLOW] and retry > steps:
            faults, figures = judge(method, graph, retry)
        yield case, "unstable" if faults else "slow" if is_slow else "stable", "; ".join([*faults, figures])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="softmax")
    parser.add_argument("--agents", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--graphs", nargs="+", default=GRAPHS)
    parser.add_argument("--methods", nargs="+", default=GOSSIP)
    parser.add_argument("--compressors", nargs="+", default=COMPRESSORS)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--retry", type=int, default=0, metavar="STEPS")
    parser.add_argument("--lr", type=float, default=LR)
    parser.add_argument("--all", action="store_true", help="print the stable cases too")
    asked, counts = parser.parse_args(), Counter()
    for agents in asked.agents:
        grid = asked.model, agents, asked.graphs, asked.methods, asked.compressors
        for case, verdict, why in verdicts(*grid, asked.steps, lr=asked.lr, retry=asked.retry):
            counts[verdict] += 1
            if asked.all or verdict != "stable":
                print(f"{verdict}: {case}: {why}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("stable", "slow", "refused", "unstable")))
    sys.exit(counts["unstable"] > 0)
