"""A run's results over all sites, in the made-up world."""

import numpy as np
import pytest
import torch
from sites.setting import LINE, RING, graph_of, results, write_sites
from sklearn.metrics import roc_auc_score
from torch import nn

import thinwire as tw
from thinwire.sites.frames import Kind
from thinwire.sites.messages import PoolSum, note_and_tensors

METHOD = tw.GNSD(lr=0.05, batch_size="full")


def rows(seed, count, classes=2):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator, dtype=torch.float64) + seed % 4 / 2
    scores = inputs[:, :classes] + torch.randn(count, classes, generator=generator)
    return inputs, (scores.argmax(1) if classes > 1 else scores)


def classifying(agents, test="own", classes=2, model=None, **options):
    torch.manual_seed(0)
    shards = [rows(agent, 20 + 15 * agent, classes) for agent in agents]
    own_tests = [rows(100 + agent, 30 + agent, classes) for agent in agents]
    tests = {"own": own_tests, "shared": rows(99, 60, classes), None: None}
    loss = nn.functional.cross_entropy if classes > 1 else nn.functional.mse_loss
    options = {"metrics": ["auc", "f1"] if classes > 1 else ["rmse"]} | options
    return tw.Problem(model or nn.Linear(4, classes).double(), loss, shards, test=tests[test], **options)


def start_sites(world, folder, neighbours, problem_of, method=METHOD, **settings):
    path = write_sites(folder, neighbours)

    def train(name):
        site = tw.Site(path, name, patience=2)
        return tw.run(problem_of([site.agent]), method, site, steps=10, timeout=20, **settings)

    return {name: world.start(name, lambda name=name: train(name)) for name in neighbours}


def entry_of(result):
    ((entry,),) = (method["runs"] for method in result.summary["methods"].values())
    return entry


def the_same_entry(processes):
    first, *others = (entry_of(result)["pooled"] for result in results(*processes))
    assert all(other == first for other in others)
    return first


def numbers_of(scores):
    numbers = {key: value for key, value in scores.items() if key not in ("sites", "site", "assessment")}
    return {f"{key} {end}": each for key, value in numbers.items() for end, each in enumerate(np.ravel(value))}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"test": "shared"},
        {"test": None},
        {"classes": 3},
        {"classes": 1},
        {"weighting": "size", "l2": 0.1},
        {"metrics": {"spread": lambda output, target: output.abs().mean()}},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("method", [METHOD, tw.Alone(lr=0.05, batch_size="full")], ids=lambda method: method.name)
def test_sites_get_the_simulators_results(world, tmp_path, options, method):
    processes = start_sites(world, tmp_path, LINE, lambda agents: classifying(agents, **options), method)
    world.run()
    pooled = the_same_entry(processes.values())
    simulated = entry_of(tw.run(classifying(range(3), **options), method, graph_of(LINE), steps=10))

    assert pooled["sites"] == list(LINE)
    assert numbers_of(pooled).keys() == numbers_of(simulated["pooled"]).keys()
    for key, value in numbers_of(pooled).items():
        assert value == pytest.approx(numbers_of(simulated["pooled"])[key], abs=0.002 if "auc" in key else 1e-9), key
    by_site = pooled["assessment"].pop("sites")
    expected = simulated["assessment"].pop("sites")
    assert [scores["site"] for scores in by_site] == list(LINE)
    assert list(map(numbers_of, by_site)) == [pytest.approx(numbers_of(scores)) for scores in expected]
    assert pooled["assessment"] == simulated["assessment"]


class Squeezed(nn.Linear):
    """Its scores all lie within a hair of each other, or far beyond the fixed bins."""

    def __init__(self, scale, shift):
        super().__init__(4, 2, dtype=torch.float64)
        self.scale, self.shift = scale, shift

    def forward(self, inputs):
        return self.scale * super().forward(inputs) + torch.tensor([0, self.shift])


@pytest.mark.parametrize(("scale", "shift", "is_refined"), [(1, 0, False), (1e-7, 3, True), (1, 1e4, True)])
def test_the_auc_is_scikit_learns_however_the_scores_lie(world, tmp_path, scale, shift, is_refined):
    def problem_of(agents):
        torch.manual_seed(0)
        return classifying(agents, model=Squeezed(scale, shift))

    turns = set()

    def note_turns(sender, receiver, kind, payload):
        if kind is Kind.POOL_SUM:
            turns.add(note_and_tensors(PoolSum, payload)[0].turn)
        return payload

    world.tamper = note_turns
    processes = start_sites(world, tmp_path, RING, problem_of, tw.GNSD(lr=0.01, batch_size="full"))
    world.run()
    inputs, labels = map(torch.cat, zip(*classifying(range(4)).test, strict=True))
    scores = processes["a"].result.model(inputs).detach()
    expected = roc_auc_score(labels, scores[:, 1] - scores[:, 0])
    assert abs(expected - 0.5) > 0.01
    assert the_same_entry(processes.values())["test_auc"] == pytest.approx(expected, abs=0.002)
    assert (len(turns) > 2) == is_refined  # the other is that for which all wait at the end


@pytest.mark.parametrize("lost", RING)
@pytest.mark.parametrize(("frame", "count"), [(Kind.POOL_WAITING, 1), (Kind.POOL_SUM, 1), (Kind.POOL_WAITING, 60)])
def test_a_lost_site_costs_only_its_share(world, tmp_path, lost, frame, count):
    def problem_of(agents):
        torch.manual_seed(0)
        return classifying(agents, model=Squeezed(1e-7, 3))  # which takes many sums

    seen = []

    def kill_at_that_frame(sender, receiver, kind, payload):
        seen.append(kind)
        if kind is frame and seen.count(frame) == count:
            world.at(world.now, processes.pop(lost).kill)
        return payload

    world.tamper = kill_at_that_frame
    processes = start_sites(world, tmp_path, RING, problem_of)
    world.run()
    pooled = the_same_entry(processes.values())
    assert pooled["sites"] == list(processes) != list(RING)
    tests = classifying([list(RING).index(name) for name in processes]).test
    inputs, labels = map(torch.cat, zip(*tests, strict=True))
    scores = next(iter(processes.values())).result.model(inputs).detach()
    assert pooled["test_rows"] == len(labels)
    assert pooled["test_auc"] == pytest.approx(roc_auc_score(labels, scores[:, 1] - scores[:, 0]), abs=0.002)


@pytest.mark.parametrize("as_given", [tuple, lambda pair: torch.utils.data.TensorDataset(*pair)])
@pytest.mark.parametrize(("step", "expected"), [(1, (90, "test")), (0, (30, "training"))])
def test_one_test_set_at_each_site_counts_once_only_if_it_is_the_same(world, tmp_path, as_given, step, expected):
    def problem_of(agents):
        problem = classifying(agents)
        test = rows(100 + step * agents[0], 30)[0], torch.arange(30) % 2
        return tw.Problem(problem.model, problem.loss, problem.shards, test=as_given(test))

    processes = start_sites(world, tmp_path, LINE, problem_of)
    world.run()
    pooled = the_same_entry(processes.values())
    assert (pooled["test_rows"], pooled["assessment"]["site_rows"]) == expected


def test_without_pooling_no_result_leaves_a_site(world, tmp_path):
    names = set()

    def note_names(sender, receiver, kind, payload):
        if kind in (Kind.POOL_SUM, Kind.POOL_TOTAL):
            names.update(name.rpartition(":")[2] for name in note_and_tensors(PoolSum, payload)[1])
        return payload

    world.tamper = note_names
    processes = start_sites(world, tmp_path, LINE, classifying, pool=False)
    world.run()
    assert not any("pooled" in entry_of(result) for result in results(*processes.values()))
    assert names == {"by a", "by b", "by c", "diverged"}


def test_training_alone_takes_nothing_from_the_others(world, tmp_path):
    kinds = set()
    world.tamper = lambda sender, receiver, kind, payload: kinds.add(kind) or payload
    method = tw.Alone(lr=0.2, batch_size="full", local="adamw")
    processes = start_sites(world, tmp_path, LINE, lambda agents: classifying(agents, weighting="size", l2=0.1), method)
    world.run()
    assert not kinds & {Kind.ROUND, Kind.POINT, Kind.SUM, Kind.MEAN, Kind.POST}
    for agent, result in enumerate(results(*processes.values())):
        problem = classifying([agent])
        optimizer = torch.optim.AdamW(problem.model.parameters(), lr=0.2, weight_decay=0)
        for _ in range(10):
            optimizer.zero_grad()
            ((inputs, labels),) = problem.shards
            penalty = sum(0.05 * weights.square().sum() for weights in problem.model.parameters())
            (problem.loss(problem.model(inputs), labels) + penalty).backward()
            optimizer.step()
        torch.testing.assert_close(result.model.state_dict(), problem.model.state_dict())
