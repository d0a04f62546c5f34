"""What a method may send, seen through the public interface."""

from unittest.mock import Mock

import pytest
import torch
from network.senders import Assorted, Interrupted, InTurn, Scribbling
from support import make_instance, timeless

import thinwire as tw
from thinwire.compressors.cosine import Cosine
from thinwire.compressors.per_tensor import PerTensor
from thinwire.exchange.traffic import Exchange
from thinwire.testing import check_processes
from thinwire.testing.problem import shards

PROBLEM = tw.Problem("logistic", None, shards(5), l2=0.1)


def metrics(method, problem=PROBLEM, dtype="float64"):
    return timeless(tw.run(problem, method, "ring", steps=10, dtype=dtype).metrics)


def once(action):
    """The last metrics of a method that only calls `action(x, network)`."""

    class Once(tw.Method):
        def init(self, x, objective, network):
            return tw.State(x=x)

        def step(self, s, t, objective, network):
            action(s.x, network)

    return tw.run(PROBLEM, Once(), "ring", steps=1, dtype="float64").metrics[-1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [1, 8, 20])
@pytest.mark.parametrize(
    ("send", "up", "down"),
    [
        (lambda rows, network: network.mix(rows), 2, 0),
        (lambda rows, network: network.average(rows), 1, 1),
        (lambda rows, network: network.average(rows[:, None]), 1, 1),
        (lambda rows, network: tw.CompressedGossip(network, "none", 0 * rows).send(rows), 2, 0),
        (lambda rows, network: tw.Uplink(network, "rand-k:100%").average(rows), 1, 1),
    ],
)
def test_a_message_is_counted_at_its_own_size(send, up, down, width, dtype):
    row, size = once(lambda x, network: send(torch.ones(5, width, dtype=dtype), network)), width * dtype.itemsize
    assert (row["bytes_per_agent"], row["bytes_down_per_agent"] or 0) == (up * size, down * size)


def test_a_narrow_message_is_compressed_by_its_own_width():
    def send(x, network):
        uplink, rows = tw.Uplink(network, "rand-k:50%"), torch.ones(5, 4)
        uplink.average(rows)
        assert uplink.sent.sort().values.tolist() == [[0, 0, 2, 2]] * 5

    assert once(send)["bytes_per_agent"] == 8


def narrow_after_positions(x, network):
    uplink = tw.Uplink(network, "rand-k:1")
    uplink.positions()
    uplink.average(x[:, :2])


@pytest.mark.parametrize(
    ("send", "message"),
    [
        (lambda x, network: network.mix(x[0]), r"shape \[8\]. Cast it, or reshape"),
        (lambda x, network: network.mix(x[:2]), "each of the 5 local agents"),
        (lambda x, network: network.average(x.long()), "not torch.int64"),
        (lambda x, network: network.mix(x.half()), "not torch.float16"),
        (lambda x, network: tw.CompressedGossip(network, "none", x).send(x[:, :1]), "Make one for each"),
        (lambda x, network: tw.CompressedGossip(network, "none", x[:, :1]).pull(x, 0.1), "Make one for each"),
        (lambda x, network: tw.Uplink(network, InTurn("assigned"), unbiased=False).average(x[:, :2]), "the state of"),
        (lambda x, network: tw.CompressedGossip(network, InTurn("new key"), x).send(x), "state 'undeclared'"),
        (narrow_after_positions, r"what positions\(\) gave"),
    ],
)
def test_what_cannot_be_sent_is_refused(send, message):
    with pytest.raises(tw.InputError, match=message):
        once(send)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("compressor", ["none", "top-k:3", "sign"])
def test_what_a_method_is_given_is_its_own(compressor, dtype):
    careful, careless = (Scribbling(compressor=compressor, scribble=scribble) for scribble in (False, True))
    assert metrics(careless, dtype=dtype) == metrics(careful, dtype=dtype)


@pytest.mark.parametrize("wrap", [lambda inner: inner, PerTensor, Cosine, lambda inner: Cosine(PerTensor(inner))])
def test_a_compressors_state_may_be_assigned(wrap):
    problem = tw.Problem("softmax", None, shards(5))
    in_place, assigned = (
        metrics(tw.ChocoSGD(lr=0.1, consensus_step=0.1, compressor=wrap(InTurn(how))), problem)
        for how in ("in place", "assigned")
    )
    assert assigned == in_place


def test_positions_hold_until_the_average():
    metrics(Interrupted())


def test_asking_for_positions_changes_no_draw():
    def send(x, network):
        uplink = tw.Uplink(network, "rand-k:2")
        for _ in range(2):
            if len(sent) < 2:
                uplink.positions()
            uplink.average(torch.ones_like(x))
            sent.append(uplink.sent.tolist())

    sent = []
    once(send)
    once(send)
    assert sent[0] == sent[2] != sent[1] == sent[3]


@pytest.mark.slow
def test_processes_agree_on_all_of_these(no_report):
    check_processes(
        Assorted(width=1),
        Assorted(width=20),
        Assorted(width=8, single=True),
        Scribbling(compressor="none", scribble=True),
        Interrupted(),
        tw.ChocoSGD(lr=0.1, compressor=PerTensor(InTurn("assigned"))),
        tw.CEDAS(lr=0.1, compressor="top-k:3"),
        tw.CEDAS(lr=0.1, compressor="qsgd:2,per-tensor"),
        tw.DeTAG(lr=0.1),
        processes=(2,),
        steps=20,
    )


def test_messages_whose_arrival_has_failed_are_not_waited_for_again():
    traffic = make_instance(PROBLEM).network().traffic
    finish = Mock(side_effect=tw.RunError("unsound"))
    with pytest.raises(tw.RunError, match="unsound"):
        Exchange(traffic, finish)()
    with pytest.raises(tw.RunError, match="unsound"):
        traffic.settle()
    assert finish.call_count == 1
