"""`tw.Gossip` on three processes, against the simulator."""

import sys

import pytest
import torch
from distributed import gossip_loops
from distributed.gossip_loops import CASES, LR, STEPS, make_model, shard
from support import make_instance, start_rank, start_run, wait_for
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.nn.functional import cross_entropy

import thinwire as tw

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 1e-9, "atol": 1e-12}


def on_three_ranks(folder, *scenarios, **environment):
    command = [sys.executable, gossip_loops.__file__, folder, *scenarios]
    for status, errors in wait_for([start_rank(command, r, 3, folder / "store", **environment) for r in range(3)]):
        assert status == 0, errors
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(3)]


def simulated(case, model=None, shards=None):
    local, keys = CASES[case][0], dict(CASES[case][1])
    conditions = tw.Conditions(delay=keys.pop("lag", 0))
    problem = tw.Problem(model or make_model(), cross_entropy, shards or [shard(site) for site in range(3)])
    method = tw.LocalGossip(lr=LR, local=local, weight_decay=0.1, batch_size="full", **keys)
    run = start_run(method, make_instance(problem, "path", conditions=conditions, steps=STEPS))
    while not run.is_over:
        run.advance()
    return run


def require_the_simulators(ranks, name):
    run = simulated(name.partition(",")[0])
    found = [rank["exact"][name] for rank in ranks]
    torch.testing.assert_close(torch.stack([site["own"] for site in found]), run.x, **CLOSE)
    assert sum(site["bytes"] for site in found) == run.counts()["bytes"]
    for site in found:
        torch.testing.assert_close(site["mean"], run.model().state_dict(), **CLOSE)


def test_sites_equal_the_simulator_and_resume_exactly(tmp_path):
    ranks = on_three_ranks(tmp_path, "exact")
    for name in ranks[0]["exact"]:
        if "resumed" not in name:
            require_the_simulators(ranks, name)
        elif "buckets" not in name:
            for rank in ranks:
                torch.testing.assert_close(rank["exact"][name], rank["exact"][name.partition(",")[0]], rtol=0, atol=0)
    require_the_simulators(ranks, "lag, in buckets, resumed at 7")


def require_loops_alike(ranks):
    expected = simulated("defaults").x
    for site, found in enumerate(rank["loops"] for rank in ranks):
        for name, same in found["the same"].items():
            torch.testing.assert_close(same["own"], expected[site], **CLOSE, msg=lambda text, n=name: f"{n}: {text}")
        torch.testing.assert_close(found["overflow"], found["skipped"], rtol=0, atol=0)
        torch.testing.assert_close(found["overflow, fused"], found["overflow, tracking"], **CLOSE)
        assert found["overflow, tracking"]["bytes"] == found["the same"]["scaler"]["bytes"]
        for name in ("autocast", "bfloat16"):
            torch.testing.assert_close(found[name]["mean"], ranks[0]["loops"][name]["mean"], rtol=0, atol=0)
            gap = (found[name]["own"] - ranks[1]["loops"][name]["own"]).norm() / found[name]["own"].norm()
            assert found[name]["loss"] < 0.5
            assert gap < 0.05


def test_the_loop_stays_as_it_is(tmp_path):
    require_loops_alike(on_three_ranks(tmp_path, "loops"))


def require_groups_alike(ranks):
    pooled = tuple(map(torch.cat, zip(shard(0), shard(2), strict=True)))
    model = make_model()
    model.image.eval()
    run = simulated("lag", model, [pooled, shard(1)])
    for rank, found in enumerate(ranks):
        torch.testing.assert_close(found["groups"]["own"], run.x[rank % 2], **CLOSE)
        torch.testing.assert_close(found["groups"]["mean"], run.model().state_dict(), **CLOSE)
    assert [found["groups"]["bytes"] for found in ranks] == [run.counts()["bytes"] / 2] * 2 + [0]


def test_a_site_may_be_a_ddp_job(tmp_path):
    require_groups_alike(on_three_ranks(tmp_path, "groups"))


def test_refusals_and_unusual_scripts(tmp_path):
    ranks = on_three_ranks(tmp_path, "refusals", "surprises")
    for found in ranks:
        for words, message in found["refusals"].items():
            assert words in str(message)
    first, second = (rank["surprises"] for rank in ranks[:2])
    assert not torch.equal(first["two_optimizers"], second["two_optimizers"])  # local steps were not undone
    assert torch.equal(first["without_steps"], second["without_steps"])
    assert torch.equal(first["finished_early"], second["finished_early"])
    assert first["replaced"][0] == 0 < first["replaced"][1]


def test_a_count_is_refused_where_it_would_hold_for_each_bucket(monkeypatch):
    monkeypatch.setattr("thinwire.exchange.buckets.BUCKET", 512)
    gossip_loops.set_up(compressor="top-k:1%,per-tensor")
    with pytest.raises(tw.InputError, match="a share, such as"):
        gossip_loops.set_up(compressor="top-k:10,per-tensor")


def test_a_lag_that_leaves_rounds_out_is_reported(caplog):
    gossip_loops.set_up(lag=2)
    assert not caplog.text
    gossip_loops.set_up(lag=3)
    assert "some are left out" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loop", [gossip_loops.plain_steps, gossip_loops.with_closure])
def test_one_site_changes_no_bit(loop, dtype):
    def train(with_gossip):
        model = make_model(dtype=dtype)
        optimizer = torch.optim.AdamW(model.parameters())
        gossip = with_gossip and tw.Gossip(model, optimizer, tw.ring(1), local_steps=2)
        loop(model, optimizer)
        if gossip:
            gossip.load_state_dict(gossip.state_dict())
            gossip.finish()
        return model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_the_step_that_pytorchs_checkpoints_make_up_does_not_count(kind):
    model = make_model()
    optimizer = kind(model.parameters(), lr=0.0)
    gossip = tw.Gossip(model, optimizer, outer_momentum=0.5)
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    assert gossip.step == 0
    optimizer.step()  # a warm-up may begin at a rate of zero
    assert gossip.step == 1


def test_one_site_keeps_its_outer_momentum():
    found = gossip_loops.trained("lag")["own"]
    torch.testing.assert_close(found, simulated("lag", shards=[shard(0)]).x[0], **CLOSE)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lag": -1}, "lag must be"),
        ({"local_steps": 0}, "local_steps must be"),
        ({"compressor": "bits:9"}, "bits takes 1 to 8"),
        ({"compressor": "top-k:100000"}, "compressor: "),
        ({"graph": tw.ring(2)}, "the graph has 2 agents, but there are 1 processes"),
        ({"group": [0]}, "own process group"),
        ({"optimizer": torch.optim.SGD(make_model().parameters())}, "parameters of this model"),
        ({"optimizer": tw.DoCoM(lr=0.1)}, "the model, then its optimizer"),
    ],
)
def test_bad_arguments(keys, message):
    model = make_model()
    with pytest.raises(tw.InputError, match=message):
        tw.Gossip(model, **{"optimizer": torch.optim.SGD(model.parameters())} | keys)


def test_one_ranks_mistake_spoils_no_other_model(tmp_path):
    ranks = [found["mistakes"] for found in on_three_ranks(tmp_path, "mistakes")]
    for rank, found in enumerate(ranks):
        sites, mean, unused = found["statistics"]
        assert sites == ["0", "1", "2"]
        torch.testing.assert_close(mean, ranks[0]["statistics"][1], rtol=0, atol=0)
        assert mean["1.running_mean"].tolist() == [1, 1]
        assert mean["teacher"] == 1
        assert torch.equal(mean["unused"], unused)
        assert "rank 1's weights or gradients moved wildly" in found["last step"]
        for (_, refuses_wild), (message, largest) in found["steps"].items():
            assert ("1's weights or gradients moved wildly" in str(message)) == refuses_wild
            assert rank == 1 or (largest < 5) == refuses_wild


def test_weights_personal_tensors_and_sums(tmp_path):
    ranks = [rank["unlike"] for rank in on_three_ranks(tmp_path, "unlike")]
    weights = [1, 10, 100]
    for weight, found in zip(weights, ranks, strict=True):
        assert found["factors"] == pytest.approx([weight / 37, 1])
        for name in ("1.weight", "0.running_mean"):
            expected = sum(each * rank["own"][name] for each, rank in zip(weights, ranks, strict=True)) / 111
            torch.testing.assert_close(found["mean"][name], expected, **CLOSE)
        assert all(found["mean"][name].equal(found["own"][name]) for name in found["own"] if name[0] in "23")
        assert found["sums"].pop("ones").tolist() == [3, 3]
        assert found["sums"] == {"rank": 3, "only 0": 0.5, "only 1": 0.5, "only 2": 0.5}
        assert found["sites"] == ["0", "1", "2"]
