"""`thinwire.Optimizer` as one agent. Several are in the tests of real processes."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinwire as tw

torch.manual_seed(0)
INPUTS, LABELS = torch.randn(40, 6), torch.randint(3, (40,))


def network(dtype=torch.float64):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 3)).to(dtype)


def train(model, optimizer, steps, scheduler=None):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(INPUTS[step % 4 :: 4].to(model[0].weight.dtype)), LABELS[step % 4 :: 4])
        loss.backward()
        return loss

    losses = []
    for step in steps:
        torch.manual_seed(step)
        losses.append(optimizer.step(closure).item())
        if scheduler:
            scheduler.step()
    return losses


class PlainRate(tw.Method):
    lr: float

    def init(self, x, objective, network):
        return {"x": x}

    def step(self, s, t, objective, network):
        return {"x": s["x"] - self.lr * objective.gradient(s["x"], t)}


def groups(model):
    return [{"params": model[4].parameters(), "lr": 0.01, "weight_decay": 0.3}, {"params": model[0].parameters()}]


@pytest.mark.parametrize(
    ("method", "reference"),
    [
        (tw.DSGD(lr=0.1), lambda params: torch.optim.SGD(params, 0.1)),
        (PlainRate(lr=0.1), lambda params: torch.optim.SGD(params, 0.1)),
        (tw.DetCGD1(lr=0.1, preconditioner="identity", compressor="none"), lambda params: torch.optim.SGD(params, 0.1)),
        (tw.ChocoSGD(lr=0.1, local="momentum"), lambda params: torch.optim.SGD(params, 0.1, momentum=0.9)),
        (tw.ChocoSGD(lr=0.1, local="adamw", weight_decay=0.01), lambda params: torch.optim.AdamW(params, 0.1)),
    ],
)
def test_one_agent_with_groups_and_a_scheduler_is_pytorchs(method, reference):
    ours, theirs = network(), network()
    for model, optimizer in (
        (ours, tw.Optimizer(ours, method, params=groups(ours))),
        (theirs, reference(groups(theirs))),
    ):
        train(model, optimizer, range(12), torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_both_calls_of_a_step_share_masks_and_update_statistics_once():
    model, seen = network(), []
    optimizer = tw.Optimizer(model, tw.DoCoM(lr=0.1), tw.ring(1))
    model[2].register_forward_hook(lambda module, inputs, output: seen.append(output == 0))
    losses = train(model, optimizer, range(3))
    assert (len(seen), model[1].num_batches_tracked) == (7, 3)
    assert (torch.equal(seen[-1], seen[-2]), torch.equal(seen[-2], seen[-3])) == (True, False)
    torch.manual_seed(2)
    assert losses[-1] == F.cross_entropy(model(INPUTS[2::4].double()), LABELS[2::4]).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", [tw.DoCoM(lr=0.1), tw.ChocoSGD(lr=0.01, local="adamw"), tw.DetMARINA(D=0.05)])
def test_a_saved_state_continues_exactly(method, dtype):
    model, file = network(dtype), io.BytesIO()
    optimizer = tw.Optimizer(model, method)
    train(model, optimizer, range(5))
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert state["thinwire"]["state"]["x"].dtype == torch.float32
    fresh = network(dtype)
    resumed = tw.Optimizer(fresh, method)
    fresh.load_state_dict(weights)
    resumed.load_state_dict(state)
    assert train(fresh, resumed, range(5, 10)) == train(model, optimizer, range(5, 10))


def test_a_loaded_state_keeps_its_automatic_settings_unless_the_compressor_changed():
    state = tw.Optimizer(network(), tw.DoCoM(lr=0.1)).state_dict()
    state["thinwire"]["automatic"]["consensus_step"] = 0.123
    for compressor, expected in (("top-k:5%", 0.123), ("none", 1)):
        optimizer = tw.Optimizer(network(), tw.DoCoM(lr=0.1, compressor=compressor))
        optimizer.load_state_dict(state)
        assert optimizer.state_dict()["thinwire"]["automatic"]["consensus_step"] == expected


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_change_to_the_weights_between_steps_is_kept(dtype):
    model = network(dtype)
    optimizer = tw.Optimizer(model, tw.DSGD(lr=1e-9))
    train(model, optimizer, range(1))
    nn.init.constant_(model[4].bias, 7)
    train(model, optimizer, range(1))
    assert optimizer.mean_model()[4].bias.tolist() == pytest.approx([7] * 3)


def test_a_smoothness_that_the_user_supplies_sets_the_step():
    model, reference = network(), network()
    train(model, tw.Optimizer(model, tw.DetCGD1(compressor="none"), smoothness=4.0), range(3))
    train(reference, torch.optim.SGD(reference.parameters(), 0.25), range(3))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_divergence_is_an_error():
    model = network()
    optimizer = tw.Optimizer(model, tw.ChocoSGD(lr=100.0, weight_decay=1.0))
    weights, state = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    train(model, optimizer, range(49))
    for attempt in (optimizer.mean_model, lambda: train(model, optimizer, [0])):
        with pytest.raises(tw.RunError, match="agent 0 diverged at step"):
            attempt()
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    optimizer.param_groups[0]["lr"] = 0.01
    assert train(model, optimizer, range(50))[-1] < 1.2


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda model: tw.Optimizer(model, tw.DoCoM(lr=0.1, batch_size=16)), "remove batch_size"),
        (lambda model: tw.Optimizer(model, tw.CFGD1()), "cfgd-1: its step size needs a smoothness matrix"),
        (lambda model: tw.Optimizer(model, tw.CFGD1(D=0.1, delta=0.1)), "cfgd-1 with a delta"),
        (lambda model: tw.Optimizer(model, tw.DSGD(lr=0.1), tw.ring(4)), "4 agents, but there are 1 processes"),
        (lambda model: tw.Optimizer(model.parameters(), tw.DSGD(lr=0.1)), "the model itself"),
        (
            lambda model: tw.Optimizer(model, tw.DSGD(lr=0.1), params=copy.deepcopy(model).parameters()),
            "no parameter of",
        ),
        (lambda model: tw.Optimizer(model, tw.DSGD(lr=0.1)).step(), "needs a closure"),
        (lambda model: tw.Optimizer(model, tw.DSGD(lr=0.1)).step(lambda: 0), "left no gradient"),
        (lambda model: tw.Optimizer(model, tw.DSGD(lr=0.1)).load_state_dict({}), "another optimizer"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(tw.InputError, match=message):
        attempt(network())
