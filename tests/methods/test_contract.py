import itertools

import pytest
from methods.cases import CONTRACT
from methods.ragged import Ragged

import thinwire as tw
from thinwire.methods import METHODS
from thinwire.testing import check_method, check_processes


def test_every_registered_method_has_a_case():
    assert CONTRACT.keys() == METHODS.keys()


@pytest.mark.parametrize("name", CONTRACT)
def test_contract(name):
    method, expectations = CONTRACT[name]
    check_method(method, **expectations)


def test_a_compressor_with_state_and_varying_length_keeps_the_contract():
    check_method(tw.DoCoM(lr=0.1, consensus_step=0.2, compressor=Ragged()), steps=1500)


def test_one_two_and_three_processes_agree():
    compressors = ("top-k:3", "top-k:3,16-bit", "sign-top-k:3", "sign,dct", "qsgd:2,per-tensor", "none", Ragged())
    check_processes(
        *(method for method, _ in CONTRACT.values()),
        *(tw.DoCoM(lr=0.05, compressor=compressor) for compressor in compressors),
        tw.EF21(lr=0.05, compressor=Ragged()),
        tw.DetMARINA(compressor="rand-k:2", order=0.5),
        tw.CFGD1(compressor="rand-k:2", delta=0.1),
    )


counter = itertools.count()


class Unrepeatable(tw.DSGD):
    def step(self, s, t, objective, network):
        super().step(s, t, objective, network)
        s.x += 1e-9 * (next(counter) % 7)


class Shrinking(tw.DSGD):
    def step(self, s, t, objective, network):
        super().step(s, t, objective, network)
        s.x *= 1 - 1e-6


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
