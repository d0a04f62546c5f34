"""Whatever bytes a peer sends, they cost it the link at most."""

import contextlib
import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sites.parts import Point
from sites.setting import LINE, optimum, problem, results, write_sites
from sites.world import SCHEDULES, World

import thinwire as tw
from thinwire.sites import messages
from thinwire.sites.connections import Closed, Connections, Opened, Received, Tried
from thinwire.sites.frames import CHUNK, HEADER, BadFrameError, Decoder, Kind, chunks, frame_limits
from thinwire.sites.model import SiteModel
from thinwire.transport import spool
from thinwire.transport.base import PROTOCOL
from thinwire.transport.tensors import pack

LIMITS = dict.fromkeys(Kind, 3 * CHUNK)
HELLO = messages.Hello(settings={"steps": 5}, patience=1)

lengths = st.integers(0, 3 * CHUNK) | st.sampled_from([CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 3 * CHUNK])
frames = st.tuples(st.sampled_from(Kind), lengths.map(lambda length: (bytes(range(251)) * 200)[:length]))
headed = st.builds(
    lambda kind, left, body: HEADER.pack(PROTOCOL, kind, len(body) if left is None else left) + body,
    st.integers(0, 20),
    st.none() | st.integers(0, 2**64 - 1),
    st.binary(max_size=40),
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)


def decoded(pieces):
    decoder = Decoder(LIMITS)
    return [frame for piece in pieces if (frame := decoder.feed(piece))]


@given(st.lists(frames, max_size=4))
def test_frames_come_back_from_their_chunks(sent):
    assert decoded(chunk for frame in sent for chunk in chunks(*frame)) == sent


@settings(max_examples=300)
@given(st.lists(st.binary(max_size=30) | headed, max_size=4))
def test_any_bytes_are_refused_or_are_just_what_was_sent(pieces):
    with contextlib.suppress(BadFrameError):
        assert [chunk for frame in decoded(pieces) for chunk in chunks(*frame)] == pieces


@given(st.integers(2 * CHUNK + 1, 3 * CHUNK), st.data())
def test_chunks_that_are_lost_doubled_or_cut_are_refused(length, data):
    first, second, third = chunks(Kind.ROUND, bytes(length))
    cut = second[: data.draw(st.integers(0, len(second) - 1))]
    for pieces in ([first, third], [first, second, second], [first, cut], [first, *chunks(Kind.BEAT, b"")]):
        with pytest.raises(BadFrameError, match="damaged"):
            decoded(pieces)


def test_the_bound_follows_from_the_model_and_holds_at_the_first_chunk():
    first = HEADER.pack(PROTOCOL, Kind.ROUND, 10**7) + bytes(CHUNK)
    assert Decoder(frame_limits(10**6)).feed(first) is None
    with pytest.raises(BadFrameError, match="oversized frame: 10,000,000 bytes"):
        Decoder(frame_limits(10**5)).feed(first)


@pytest.mark.parametrize("note", messages.Note.__subclasses__())
@given(data=st.data())
def test_a_note_with_any_values_is_refused_or_keeps_them(note, data):
    values = data.draw(st.fixed_dictionaries(dict.fromkeys(note.model_fields, json_values)))
    with contextlib.suppress(BadFrameError):
        assert note.decode(json.dumps(values).encode()).model_dump(mode="json") == values


@settings(max_examples=300)
@given(st.data())
def test_damaged_tensors_are_refused_or_keep_their_form(data):
    template = {"x": torch.arange(3.0), "count": torch.ones(1, dtype=torch.float64)}
    damaged = bytearray(pack(template))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(BadFrameError):
        found = messages.tensors_like(template, bytes(damaged[: data.draw(st.none() | st.integers(0, len(damaged)))]))
        assert {name: (t.shape, t.dtype) for name, t in found.items()} == {
            name: (t.shape, t.dtype) for name, t in template.items()
        }


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_model_is_refused_or_keeps_its_form(data):
    template = {"x": torch.arange(3.0), "none": torch.ones(0, 2), "flag": torch.tensor(True)}
    damaged = bytearray(messages.with_tensors(messages.Note(), template))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(BadFrameError):
        _, found = messages.note_and_tensors(messages.Note, bytes(damaged))
        assert sum(tensor.nbytes for tensor in found.values()) == 13


def test_a_large_model_is_spooled_at_both_ends():
    model = {"x": torch.randn(spool.LARGE // 2).bfloat16(), "count": torch.tensor(7)}
    payload = messages.with_tensors(messages.Note(), model)
    decoder = Decoder(frame_limits(spool.LARGE))
    *_, (_, received) = map(decoder.feed, chunks(Kind.POINT, payload))
    _, found = messages.note_and_tensors(messages.Note, received)
    torch.testing.assert_close(found, model, rtol=0, atol=0)
    assert isinstance(payload, memoryview)
    assert isinstance(received, memoryview)
    assert not Path(found["x"].untyped_storage().filename).exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"0/w": torch.tensor([0.0, math.nan])}, "not finite"),
        ({"0/w": torch.tensor([0.0, 1e13])}, "diverged"),
        ({"0/w": torch.zeros(3)}, "another model"),
        ({"0/w": torch.zeros(2).double()}, "another model"),
        ({"0/w": None}, "another model"),
        ({"1/w": torch.zeros(2)}, "another model"),
    ],
)
def test_a_point_or_a_sum_must_be_sound_and_of_our_model(changes, words):
    model = SiteModel()
    model.add(Point(torch.ones(2)), rejoin=print)
    fitting = {"0/w": torch.zeros(2), "0/b": torch.zeros(1)}
    model.require_fitting(fitting)
    with pytest.raises(BadFrameError, match=words):
        model.require_fitting({name: tensor for name, tensor in (fitting | changes).items() if tensor is not None})


@settings(max_examples=300)
@given(st.sampled_from("ac"), st.lists(headed | st.sampled_from([*chunks(Kind.HELLO, HELLO.encode())]), max_size=5))
def test_nothing_is_handed_on_unless_the_link_is_open(site, pieces):
    connections, is_open = Connections(site, "b", HELLO, LIMITS, actions := []), False
    connections.connected("call", False, 0.0)
    for piece in pieces:
        connections.received("call", piece, 0.0)
    connections.tick(10.0)
    for action in actions:
        assert is_open or not isinstance(action, Received | Closed)
        is_open = isinstance(action, Opened) or (is_open and not isinstance(action, Closed))
        assert not isinstance(action, Closed | Tried) or action.cause.isprintable()
    assert not connections.calls
    assert not is_open


@pytest.mark.parametrize("seed", range(SCHEDULES // 25))
@pytest.mark.slow
def test_a_peer_whose_frames_are_garbled_for_a_while_stops_nobody(monkeypatch, tmp_path, no_report, seed):
    """Cuts, garbage and repeats, in frames of any kind, while the link opens again and again."""
    (world := World(seed)).serve_sites(monkeypatch)
    path, pick, hits = write_sites(tmp_path, LINE | {"a": ["c"]}), world.random, []

    def tamper(sender, receiver, kind, payload):
        if (sender, receiver) != ("a", "b") or not 3 < world.now < 12 or pick.random() < 0.8:
            return payload
        hits.append(kind)
        return pick.choice([payload[: len(payload) // 2], pick.randbytes(len(payload)), payload * 2, b"[" * 10**5])

    def train(name):
        site, method = tw.Site(path, name, patience=2), tw.GNSD(lr=0.05, batch_size="full")
        return tw.run(problem([site.agent]), method, site, steps=1200, timeout=3)

    world.tamper = tamper
    processes = [world.start(name, lambda name=name: train(name)) for name in LINE]
    world.run()
    assert len(set(hits)) > 1
    assert all((result.model.weight - optimum(range(3))).abs().max() < 1e-8 for result in results(*processes))
