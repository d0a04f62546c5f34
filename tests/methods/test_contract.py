"""Every built-in method passes the checks of `thinwire.testing`, and those checks catch faulty methods."""

import re
import runpy

import pytest
from methods.cases import CONTRACT, ON_CHANGING_LINKS
from methods.faulty import Coarse, Forgetful, Shrinking, Unrepeatable, Untracked, WarmScale, Wary
from methods.ragged import Ragged
from support import ROOT

import thinwire as tw
from thinwire.methods import METHODS
from thinwire.testing import check_compressor, check_conditions, check_method, check_processes
from thinwire.testing.methods import UNRELIABLE


def test_every_registered_method_has_a_case():
    assert CONTRACT.keys() == METHODS.keys() - {"alone"}  # which is not meant to reach the common optimum


@pytest.mark.parametrize("name", CONTRACT)
def test_contract(name):
    method, expectations = CONTRACT[name]
    check_method(method, **expectations)


def test_a_compressor_with_state_and_varying_length_keeps_the_contract():
    check_compressor(Ragged(), draws=30)
    check_method(tw.DoCoM(lr=0.1, consensus_step=0.2, compressor=Ragged()), steps=1500)


@pytest.mark.slow
def test_one_two_and_three_processes_agree():
    compressors = ("top-k:3", "top-k:3,16-bit", "sign-top-k:3", "sign,dct", "qsgd:2,per-tensor", "none", Ragged())
    check_processes(
        *(method for method, _ in CONTRACT.values()),
        *(tw.DoCoM(lr=0.05, compressor=compressor) for compressor in compressors),
        tw.EF21(lr=0.05, compressor=Ragged()),
        tw.Alone(lr=0.05),
        tw.DetMARINA(compressor="rand-k:2", order=0.5),
        tw.CFGD1(compressor="rand-k:2", delta=0.1),
        tw.CFGD2(compressor="rand-k:2", adaptive=True, loss_every=3),
    )


@pytest.mark.parametrize("name", ON_CHANGING_LINKS)
def test_contract_on_changing_links(name):
    method, expectations = ON_CHANGING_LINKS[name]
    check_conditions(method, **expectations)


@pytest.mark.parametrize(
    "method",
    [
        *(CONTRACT[name][0] for name in CONTRACT if name not in ON_CHANGING_LINKS),
        tw.DMFW(radius=2.0),
        tw.DeTAG(lr=0.1, kappa=0.1),
    ],
    ids=lambda method: method.name,
)
def test_the_others_are_refused_by_name(method):
    with pytest.raises(tw.InputError, match=f"method '{method.name}': it cannot run with .*delay"):
        check_conditions(method)


def test_users_methods_keep_the_contract_on_changing_links():
    example = runpy.run_path(ROOT / "examples" / "own_parts.py")
    page = (ROOT / "docs" / "extending.md").read_text()
    first_listing = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    manual = {"tw": tw}
    exec(first_listing, manual)
    for kind in (example["QuasiGlobalMomentum"], manual["Choco"]):
        check_conditions(kind(lr=0.02, consensus_step=0.8, compressor="top-k:6"), steps=1000, tolerance=0.1)


@pytest.mark.slow
def test_processes_agree_on_changing_links():
    methods = [method for name, (method, _) in ON_CHANGING_LINKS.items() if name != "dmfw"]
    check_processes(*methods, tw.DoCoM(lr=0.05, compressor=Ragged()), processes=(3,), steps=40, conditions=UNRELIABLE)


def test_the_conditions_reach_the_processes():
    with pytest.raises(AssertionError, match="cannot run with link_up"):
        check_processes(CONTRACT["cedas"][0], conditions=tw.Conditions(link_up=0.5))


@pytest.mark.parametrize(
    ("method", "options", "fault"),
    [
        (tw.DSGD(lr=0.05), {}, "from the optimum"),
        (Unrepeatable(lr=0.05), {"tolerance": 1}, "one seed differ"),
        (Shrinking(lr=0.05), {"tolerance": 1}, "mean point moved"),
        (tw.GNSD(lr=0.05), {"tolerance": 1, "zero_mean": lambda s: s.y}, "is not zero"),
    ],
)
def test_the_contract_catches_faults(method, options, fault):
    with pytest.raises(AssertionError, match=fault):
        check_method(method, steps=100, **options)


def test_a_tracker_that_is_declared_as_none_is_caught():
    check_method(Untracked(lr=0.1), steps=600, tolerance=1e-3)
    with pytest.raises(AssertionError, match=r"the agents present end 0\.\d+ from the optimum"):
        check_conditions(Untracked(lr=0.1), steps=600, tolerance=1e-3)


def test_what_is_kept_outside_the_state_is_caught_on_changing_links():
    with pytest.raises(AssertionError, match="a resumed run differs"):
        check_conditions(Forgetful(lr=0.05), steps=30, tolerance=10)


# float32 and the carried state come last, so a fault that is named for them has passed all else.
def test_a_method_that_is_wrong_only_in_float32_is_caught():
    with pytest.raises(AssertionError, match=r"^in float32, with 3 agents it ends"):
        check_method(Coarse(lr=0.1), steps=500, tolerance=1e-3)


@pytest.mark.slow
def test_processes_that_differ_only_in_float32_are_caught():
    with pytest.raises(AssertionError, match="in float32 on 2 processes"):
        check_processes(Wary(lr=0.5), processes=(2,), steps=8)


def test_a_compressor_that_is_wrong_only_with_its_state_carried_is_caught():
    with pytest.raises(AssertionError, match=r"^with its state carried, on the heavy-tailed row its error"):
        check_compressor(WarmScale(), draws=10)
