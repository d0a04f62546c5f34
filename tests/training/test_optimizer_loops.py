"""What people do around an optimizer. Each gives PyTorch's result, or is refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

import thinwire as tw

torch.manual_seed(0)
INPUTS, LABELS = torch.randn(40, 6), torch.randint(3, (40,))
MOMENTUM, ADAMW = tw.ChocoSGD(lr=0.1, local="momentum"), tw.ChocoSGD(lr=0.1, local="adamw", weight_decay=0.01)


def network(dtype=torch.float64):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)


def backward(model, rows=slice(None), scale=lambda loss: loss):
    loss = F.cross_entropy(model(INPUTS[rows].to(model[0].weight.dtype)), LABELS[rows])
    scale(loss).backward()
    return loss


def plain_step(model, optimizer, step=0):
    optimizer.step(lambda: optimizer.zero_grad() or backward(model))


def accumulating_step(model, optimizer, step=0):
    """As Lightning does it: only the last batch is inside the closure."""
    optimizer.zero_grad(set_to_none=step % 2)
    backward(model, slice(10)), backward(model, slice(10, 20))
    optimizer.step(lambda: backward(model, slice(20, 40)))


def clipping_step(model, optimizer, step):
    model.zero_grad()
    loss = backward(model)
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step(lambda: loss)


def discarding_step(model, optimizer, step):
    backward(model, slice(10))
    optimizer.step(lambda: model.zero_grad(set_to_none=step % 2) or backward(model))


def freezing_step(model, optimizer, step):
    model[0].requires_grad_(step < 3)
    plain_step(model, optimizer)


def assert_alike(step, method, reference, groups=nn.Module.parameters, scheduler=None):
    ours, theirs = network(), network()
    for model, optimizer in (
        (ours, tw.Optimizer(ours, method, params=groups(ours))),
        (theirs, reference(groups(theirs))),
    ):
        schedule = scheduler and scheduler(optimizer)
        for t in range(8):
            step(model, optimizer, t)
            if schedule:
                schedule.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("step", [accumulating_step, clipping_step, discarding_step, freezing_step])
@pytest.mark.parametrize(
    ("method", "reference"), [(tw.DSGD(lr=0.1), lambda p: SGD(p, 0.1)), (ADAMW, lambda p: AdamW(p, 0.1))]
)
def test_loops_end_as_with_pytorchs_optimizer(step, method, reference):
    assert_alike(step, method, reference)


@pytest.mark.parametrize("method", [tw.DoCoM(lr=0.1), tw.BEER(lr=0.1), tw.CFGD1(D=0.1)], ids=lambda method: method.name)
def test_a_method_that_needs_other_weights_refuses_only_gradients_that_would_count(method):
    assert_alike(discarding_step, method, lambda p: SpareBatch(p, method))
    model = network()
    with pytest.raises(tw.InputError, match="accumulated before step"):
        accumulating_step(model, tw.Optimizer(model, method))


class SpareBatch(tw.Optimizer):
    """Clears the gradients before each step, so that none can count."""

    def __init__(self, parameters, method):
        super().__init__(nn.ParameterList(parameters), method)

    def step(self, closure):
        self.zero_grad()
        return super().step(closure)


def test_a_closure_that_never_clears_gradients_gets_none_from_the_step_before():
    assert_alike(
        lambda m, o, _: o.step(lambda: backward(m)), tw.DoCoM(lr=0.1), lambda p: SpareBatch(p, tw.DoCoM(lr=0.1))
    )


@pytest.mark.parametrize(
    ("method", "reference", "keys"),
    [
        (MOMENTUM, lambda p: SGD(p, 0.1, momentum=0.9), {"momentum": 0.5, "weight_decay": 0.1}),
        (MOMENTUM, lambda p: SGD(p, 0.1, momentum=0.9), {"maximize": True, "weight_decay": 0.1}),
        (ADAMW, lambda p: AdamW(p, 0.1), {"betas": (0.5, 0.9), "eps": 1e-3, "maximize": True}),
        (
            tw.DSGD(lr=0.1),
            lambda p: SGD(p, 0.1),
            {"maximize": True, "weight_decay": 0.1, "momentum": 0, "name": "head"},
        ),
    ],
)
def test_a_groups_own_keys_count(method, reference, keys):
    assert_alike(
        plain_step, method, reference, lambda m: [{"params": m[0].parameters(), **keys}, {"params": m[2].parameters()}]
    )


@pytest.mark.parametrize(
    "scheduler", [lambda o: OneCycleLR(o, 0.2, total_steps=9), lambda o: CyclicLR(o, 0.01, 0.2, 3)]
)
@pytest.mark.parametrize(
    ("method", "reference"), [(MOMENTUM, lambda p: SGD(p, 0.1, momentum=0.9)), (ADAMW, lambda p: AdamW(p, 0.1))]
)
def test_schedulers_cycle_the_momentum(method, reference, scheduler):
    assert_alike(plain_step, method, reference, scheduler=scheduler)


def test_docoms_momentum_is_one_minus_beta():
    weights = []
    for method, momentum in (tw.DoCoM(lr=0.1, beta=0.5), 0.5), (tw.DoCoM(lr=0.1), 0.5), (tw.DoCoM(lr=0.1), 0.9):
        optimizer = tw.Optimizer(
            model := network(), method, params=[{"params": model.parameters(), "momentum": momentum}]
        )
        for t in range(5):
            optimizer.step(lambda: optimizer.zero_grad() or backward(model, slice(t, t + 8)))  # noqa: B023
        weights.append(model[0].weight)
    assert (torch.allclose(weights[0], weights[1]), torch.allclose(weights[0], weights[2])) == (True, False)


class Halving(tw.Schedule):
    def factor(self, t):
        return 0.5 ** (t - 1)


def test_a_schedule_of_your_own_keeps_its_shape():
    def reference(parameters):
        optimizer = SGD(parameters, 0.4)
        optimizer.register_step_post_hook(lambda o, *_: o.param_groups[0].update(lr=o.param_groups[0]["lr"] / 2))
        return optimizer

    assert_alike(plain_step, tw.DSGD(lr=Halving(value=0.4)), reference)


def test_under_autocast_each_gradient_has_its_own_weights():
    def train(cached):
        optimizer = tw.Optimizer(model := network(torch.float32), tw.DoCoM(lr=0.5))
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cached):
            for _ in range(5):
                plain_step(model, optimizer)
        return model.state_dict()

    torch.testing.assert_close(train(cached=True), train(cached=False), rtol=0, atol=0)


def test_a_grad_scaler_is_refused_before_it_moves_a_weight():
    model, scaler = network(torch.float32), torch.amp.GradScaler("cpu")
    optimizer, before = tw.Optimizer(model, tw.DSGD(lr=0.1)), copy.deepcopy(model.state_dict())
    with pytest.raises(tw.InputError, match="GradScaler"):
        optimizer.step(lambda: backward(model, scale=scaler.scale))
    with pytest.raises(tw.InputError, match="GradScaler"):
        scaler.step(optimizer, lambda: None)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    optimizer.step(lambda: model.zero_grad() or backward(model, scale=torch.amp.GradScaler("cpu", enabled=False).scale))
    assert 0 < (model[0].weight - before["0.weight"]).abs().max() < 0.1


@pytest.mark.filterwarnings("ignore")
def test_lightning_clips_in_bfloat16(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network(torch.float32)

        def training_step(self, batch, _):
            return F.cross_entropy(self.model(INPUTS), LABELS)

        def configure_optimizers(self):
            return tw.Optimizer(self, tw.DSGD(lr=1.0))

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="bf16-mixed",
        gradient_clip_val=0.01,
        max_epochs=1,
        default_root_dir=tmp_path,
        **quiet,
    )
    classifier = Classifier()
    trainer.fit(classifier, [0])
    start, end = (nn.utils.parameters_to_vector(model.parameters()) for model in (Classifier(), classifier))
    assert (end - start).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_a_scaler_is_refused_even_if_it_would_skip_the_step():
    model = network(torch.float32)
    optimizer = tw.Optimizer(model, tw.DSGD(lr=0.1))
    scaler = torch.amp.GradScaler("cpu", init_scale=torch.inf)
    backward(model, scale=scaler.scale)
    with pytest.raises(tw.InputError, match="GradScaler"):
        scaler.step(optimizer)


def test_steps_below_the_resolution_of_bfloat16_still_add_up():
    optimizer = tw.Optimizer(model := network(torch.bfloat16), tw.DSGD(lr=1e-3))
    for _ in range(200):
        plain_step(model, optimizer)
    assert (model[0].weight != network(torch.bfloat16)[0].weight).float().mean() > 0.7


def test_what_a_module_does_to_its_own_weights_is_kept():
    def train(make_optimizer):
        torch.manual_seed(0)
        optimizer = make_optimizer(model := nn.Embedding(4, 3, max_norm=0.5))
        for _ in range(3):
            optimizer.step(lambda: optimizer.zero_grad() or model(torch.tensor([0, 2])).sum().backward())
        return model.weight

    torch.testing.assert_close(
        train(lambda m: tw.Optimizer(m, tw.DSGD(lr=0.1))), train(lambda m: SGD(m.parameters(), 0.1))
    )


def test_an_unsaved_buffer_moves_once_a_step():
    model = network()
    model.register_buffer("calls", torch.zeros(()), persistent=False)
    model.register_forward_pre_hook(lambda module, _: setattr(module, "calls", module.calls + 1))
    optimizer = tw.Optimizer(model, tw.DoCoM(lr=0.1))
    for _ in range(3):
        plain_step(model, optimizer)
    assert model.calls == 3


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("derive", [nn.utils.spectral_norm, nn.utils.weight_norm])
def test_the_mean_model_has_its_derived_weights_up_to_date(derive):
    derive((model := network())[0])
    plain_step(model, optimizer := tw.Optimizer(model, tw.DSGD(lr=1.0)))
    mean = optimizer.mean_model()
    model.eval()(INPUTS.double())
    torch.testing.assert_close(mean[0].weight, model[0].weight)


def test_a_layer_that_is_unfrozen_later_is_refused():
    (model := network())[0].requires_grad_(False)
    plain_step(model, optimizer := tw.Optimizer(model, tw.DoCoM(lr=0.1)))
    model[0].bias.requires_grad_(True)
    with pytest.raises(tw.InputError, match=r"'0\.bias' was frozen"):
        plain_step(model, optimizer)


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        (tw.DSGD(lr=0.1), {"momentum": 0.9}, "momentum = 0.9, which this method does not use"),
        (MOMENTUM, {"nesterov": True}, "nesterov = True"),
        (MOMENTUM, {"betas": (0.9, 0.99)}, "betas = "),
        (ADAMW, {"amsgrad": True}, "amsgrad = True"),
        (tw.DoCoM(lr=0.1), {"momentum": 0.5}, "the same in all groups"),
        (tw.DMFW(radius=1.0), {"lr": 0.1}, "dmfw has no lr"),
    ],
)
def test_a_key_that_cannot_count_is_refused(method, keys, message):
    model = network()
    with pytest.raises(tw.InputError, match=message):
        tw.Optimizer(
            model, method, params=[{"params": model[0].parameters(), **keys}, {"params": model[2].parameters()}]
        )


def test_an_edit_just_before_saving_is_in_the_saved_state():
    plain_step(model := network(), optimizer := tw.Optimizer(model, tw.DoCoM(lr=0.1)))
    nn.init.zeros_(model[0].weight)
    tw.Optimizer(fresh := network(), tw.DoCoM(lr=0.1)).load_state_dict(optimizer.state_dict())
    assert not fresh[0].weight.any()


def test_parameters_of_another_optimizer_get_the_gradient_of_one_call():
    optimizer = tw.Optimizer(model := network(), tw.DoCoM(lr=0.1), params=model[0].parameters())
    plain_step(model, optimizer)
    left = model[2].weight.grad
    model.zero_grad()
    backward(model)
    torch.testing.assert_close(left, model[2].weight.grad)
