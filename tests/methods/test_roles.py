"""Schedulers, tuning, inspection and remedies find a user's settings, by their usual names or by declared roles."""

import tomllib
from typing import ClassVar

import pytest
import torch
from support import write_experiment

import thinwire as tw
from thinwire.training.stepper import remedy

USUAL_NAMES = """
import thinwire as tw

class Own(tw.Method):
    lr: tw.Schedule
    consensus_step: tw.Schedule = 0.3
    compressor: tw.Compressor = "top-k:50%"
    roles: str = "a setting of the user's own"

    def init(self, x, objective, network):
        return tw.State(x=x, public=tw.CompressedGossip(network, self.compressor, x))

    def step(self, s, t, objective, network):
        s.x -= self.lr(t) * objective.gradient(s.x, t)
        s.public.send(s.x)
        s.public.pull(s.x, self.consensus_step(t))
"""
DECLARED = USUAL_NAMES.replace("lr", "eta").replace("consensus_step", "gamma").replace(".compressor", ".q")
DECLARED = DECLARED.replace("compressor:", "q:")
DECLARED += """
    setting_roles = {"step_size": "eta", "gossip_step": "gamma", "compressor": "q"}
"""
BOTH = pytest.mark.parametrize(
    ("source", "names"),
    [(USUAL_NAMES, ("lr", "consensus_step", "compressor")), (DECLARED, ("eta", "gamma", "q"))],
    ids=["usual", "declared"],
)


def own_class(source):
    names = {}
    exec(source, names)
    return names["Own"]


@BOTH
def test_a_scheduler_and_a_remedy_find_the_step_size(source, names):
    method = own_class(source)(**{names[0]: 0.5})
    model = torch.nn.Linear(1, 1, bias=False)
    assert remedy(method).startswith(f"Lower {names[0]} or {names[1]},")
    torch.nn.init.zeros_(model.weight)
    optimizer = tw.Optimizer(model, method, tw.ring(1))
    assert optimizer.param_groups[0]["lr"] == 0.5
    optimizer.param_groups[0]["lr"] = 0.125

    def closure():
        optimizer.zero_grad()
        loss = model.weight.sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert model.weight.item() == -0.125


@BOTH
def test_tuning_and_inspection_find_the_settings(cli, tmp_path, source, names):
    (tmp_path / "own.py").write_text(source)
    path = write_experiment(tmp_path, method=[{"name": "own.py:Own", names[0]: 0.01}])
    assert f"{names[1]} 0.3" in " ".join(cli("inspect", path)[1].split())
    assert cli("tune", path, "--out", tmp_path / "out", "--trials", 3, "--compression")[0] == 0
    (tuned,) = tomllib.loads((tmp_path / "out" / "tuned.toml").read_text())["method"]
    assert tuned.keys() == {"name", *names}
    assert tuned[names[0]] > 0.01


def test_roles_add_to_those_of_the_parents():
    class Renamed(tw.DoCoM):
        setting_roles: ClassVar = {"gossip_step": "gamma"}
        gamma: float = 0.5

    assert remedy(Renamed(lr=0.1)).startswith("Lower lr or gamma,")
    optimizer = tw.Optimizer(torch.nn.Linear(1, 1), Renamed(lr=0.1, beta=0.25), tw.ring(1))
    assert optimizer.param_groups[0]["momentum"] == 0.75


@pytest.mark.parametrize(
    ("roles", "message"),
    [({"stepsize": "lr"}, "Did you mean 'step_size'"), ({"step_size": "eta"}, "'eta', which is none of its settings")],
)
def test_a_misspelt_role_or_setting_is_refused(roles, message):
    with pytest.raises(tw.InputError, match=message):

        class Misspelt(tw.DSGD):
            setting_roles = roles
