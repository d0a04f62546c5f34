"""Methods that take local steps."""

import pytest
import torch
from support import make_instance, start_run, train_file, write_experiment
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import thinwire as tw
from thinwire.testing.problem import shards

PROBLEM = tw.Problem("logistic", None, shards(5), l2=0.1)


def test_diloco_is_adamw_inside_and_pytorchs_nesterov_momentum_outside():
    def make():
        torch.manual_seed(0)
        return torch.nn.Linear(8, 2).double()

    server = make()
    agents = [make() for _ in range(3)]
    outer = torch.optim.SGD(server.parameters(), 0.7, 0.9, nesterov=True)
    inner = [torch.optim.AdamW(agent.parameters(), 0.05, weight_decay=0.1) for agent in agents]
    for _ in range(4):
        for agent, optimizer, shard in zip(agents, inner, shards(3), strict=True):
            vector_to_parameters(parameters_to_vector(server.parameters()).detach(), agent.parameters())
            for _ in range(5):
                optimizer.zero_grad()
                cross_entropy(agent(torch.tensor(shard[0])), torch.tensor(shard[1])).backward()
                optimizer.step()
        for ours, *theirs in zip(server.parameters(), *(agent.parameters() for agent in agents), strict=True):
            ours.grad = (ours - torch.stack(theirs).mean(0)).detach()
        outer.step()
    keys = {"local_steps": 5, "outer_lr": 0.7, "outer_momentum": 0.9, "weight_decay": 0.1, "batch_size": "full"}
    result = tw.run(tw.Problem(make(), cross_entropy, shards(3)), tw.FedAvg(lr=0.05, local="adamw", **keys), steps=20)
    torch.testing.assert_close(result.model.state_dict(), server.state_dict())
    assert result.metrics[-1]["bytes_per_agent"] == result.metrics[-1]["bytes_down_per_agent"] == 4 * 18 * 8


@pytest.mark.parametrize(("tracking", "streams"), [(False, 1), (True, 2)])
def test_a_round_costs_two_bits_a_value_on_each_link(tracking, streams):
    last = tw.run(PROBLEM, tw.LocalGossip(lr=0.1, tracking=tracking), "ring", steps=39, dtype="float32").metrics[-1]
    assert (last["bytes_per_agent"], last["rounds"]) == (3 * streams * 2 * (8 * 2 / 8 + 4), 3)


@pytest.mark.parametrize("delay", [0, 2])
def test_a_step_with_nothing_due_leaves_the_streams_alone(delay, monkeypatch):
    run = start_run(
        tw.LocalGossip(lr=0.1, local_steps=5), make_instance(PROBLEM, conditions=tw.Conditions(delay=delay))
    )
    stream = run.state.x_hat._stream
    pulled = []
    monkeypatch.setattr(stream, "pull", lambda *_: pulled.append(run.network.traffic.step))
    for _ in range(5 + delay):
        run.driver.take_step()
    assert pulled == [5 + delay]


def test_inspect_averages_over_a_round(cli, tmp_path):
    method = {"name": "local-gossip", "lr": 0.1, "local_steps": 40, "compressor": "none"}
    path = write_experiment(tmp_path, method=[method], dtype="float32")
    d = train_file(path).summary["data"]["parameters"]
    (line,) = (line for line in cli("inspect", path)[1].splitlines() if "Bytes per agent" in line)
    assert float(line.split()[-1]) == pytest.approx(2 * 2 * 4 * d / 40, abs=0.05)


def test_with_one_class_each_the_worst_agent_reaches_ninety_percent_in_eighty_rounds(tmp_path):
    (tmp_path / "digits.toml").write_text(
        'steps = 800\neval_every = 100\nworst_agent = "test_accuracy"\n'
        '[data]\nsource = "digits"\nagents = 10\npartition = "by-class"\n[model]\nname = "mlp"\n'
        '[network]\ntopology = "ring"\n[[method]]\nname = "local-gossip"\nlocal = "adamw"\nlr = 0.003\n'
    )
    assert train_file(tmp_path / "digits.toml").rows[-1]["worst_test_accuracy"] >= 0.9
