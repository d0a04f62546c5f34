"""The connections to one neighbour, on a made-up network and clock."""

import itertools

import pytest
from sites.world import World

import thinwire as tw
from thinwire.sites.connections import ROLL_CALL, Closed, Connections, NameTaken, Opened, Phase, Received, Send
from thinwire.sites.frames import CHUNK, Kind, chunks, frame_limits
from thinwire.sites.messages import Hello

PATIENCE = 100
DATA = Kind(Kind.BYE + 1)
SEEDS = range(10)


def connect(world, name, dials, **hello):
    """The `Dispatcher` of one of the sites a and b, of which a leads."""
    other = "b" if name == "a" else "a"
    hello = Hello(**{"settings": {}, "patience": PATIENCE} | hello)
    return world.dispatcher(lambda: (["a", "b"], {other: dials}), hello)


def start(world, name, dials, at=0.0, until=30.0, **hello):
    """Start a process that only notes its events. Returns it, and the list of their times and kinds."""
    events = []

    def note_events():
        endpoint = connect(world, name, dials, **hello).endpoint
        while world.now < until:
            if event := endpoint.poll(1.0):
                events.append((world.now, type(event)))

    return world.start(name, note_events, at), events


def changes(events, before=29.0):
    """What became of the link, before the processes begin to end."""
    return [kind for time, kind in events if kind in (Opened, Closed, NameTaken) and time < before]


either_end = pytest.mark.parametrize(("twin", "judge"), ["ab", "ba"])
who_dials = pytest.mark.parametrize("judge_dials", [False, True])


@either_end
@who_dials
def test_a_second_process_is_refused_and_the_first_stays(twin, judge, judge_dials):
    for seed in SEEDS:
        world = World(seed)
        _, at_judge = start(world, judge, judge_dials)
        _, at_first = start(world, twin, True)
        _, at_second = start(world, twin, True, at=5)
        world.run()
        assert changes(at_judge) == changes(at_first) == [Opened]
        assert changes(at_second) == [NameTaken]


@either_end
@who_dials
def test_of_two_processes_that_start_at_once_one_stays(twin, judge, judge_dials):
    for seed in SEEDS:
        world = World(seed)
        _, at_judge = start(world, judge, judge_dials)
        twins = [start(world, twin, True)[1] for _ in range(2)]
        world.run()
        assert changes(at_judge) == [Opened]
        assert {changes(events)[-1] for events in twins} == {Opened, NameTaken}


@either_end
@who_dials
@pytest.mark.parametrize("patience", [1, PATIENCE])
def test_a_site_that_restarts_after_a_power_cut_need_not_wait_for_patience(twin, judge, judge_dials, patience):
    for seed in SEEDS:
        world = World(seed)
        _, at_judge = start(world, judge, judge_dials)
        first, _ = start(world, twin, True)
        world.at(4, first.lose_power)
        _, at_second = start(world, twin, True, at=5, patience=patience)
        world.run()
        assert changes(at_judge) == [Opened, Closed, Opened]
        assert changes(at_second, before=5 + 2 * ROLL_CALL) == changes(at_second) == [Opened]


@either_end
@pytest.mark.parametrize("hello", [{"is_probe": True}, {"settings": {"lr": 1}}])
def test_a_probe_or_other_settings_start_no_roll_call(twin, judge, hello):
    world = World()
    _, at_judge = start(world, judge, False)
    first, _ = start(world, twin, True)
    world.at(4, first.freeze, 3 * ROLL_CALL)
    _, at_second = start(world, twin, True, at=5, **hello)
    world.run()
    assert changes(at_judge) == [Opened]
    assert at_second
    assert not changes(at_second)


def test_the_refused_process_stops_with_an_error():
    def listen():
        dispatcher = connect(world, "a", True)
        while world.now < 20:
            dispatcher.listen()

    world = World()
    start(world, "b", False)
    start(world, "a", True)
    second = world.start("a", listen, at=5)
    world.run()
    assert isinstance(second.error, tw.RunError)
    assert "another process already runs as this site" in str(second.error)


def test_a_site_that_was_held_up_does_not_blame_its_neighbour():
    for seed in SEEDS:
        world = World(seed)
        held_up, events = start(world, "a", True, patience=2)
        start(world, "b", False)
        world.at(5, held_up.freeze, 10)
        world.run()
        assert changes(events) == [Opened]


class SlowLine:
    """An open link on which a's chunks reach b at a set pace, and b's reach a at once."""

    STEP = 0.25

    def __init__(self, patience):
        self.now = 0.0
        self.actions = {"a": [], "b": []}
        self.events = {"a": [], "b": []}
        self.under_way = {"a": [], "b": []}
        self.machines = {}
        for name, other in ("ab", "ba"):
            hello = Hello(settings={}, patience=patience[name])
            self.machines[name] = Connections(name, other, hello, frame_limits(), self.actions[name])
            self.machines[name].connected("line", name == "a", self.now)
        self.run(2, chunks_a_step=10)

    def run(self, seconds, chunks_a_step):
        for _ in range(int(seconds / self.STEP)):
            self.now += self.STEP
            for sender, receiver, count in (("a", "b", chunks_a_step), ("b", "a", 10)):
                self.machines[sender].tick(self.now)
                self._collect(sender)
                for chunk in self.under_way[sender][:count]:
                    self.machines[receiver].received("line", chunk, self.now)
                del self.under_way[sender][:count]

    def _collect(self, name):
        for action in self.actions[name]:
            if isinstance(action, Send):
                if action.connection == "line":
                    self.under_way[name].extend(chunks(action.kind, action.payload))
            else:
                self.events[name].append(action)
        self.actions[name].clear()


def test_leaving_lasts_for_as_long_as_the_last_frame_moves():
    line = SlowLine({"a": 2, "b": 2})
    payload = bytes(60 * CHUNK)
    line.machines["a"].send("line", DATA, payload, line.now)
    line.machines["a"].part("", line.now)
    line.run(15, chunks_a_step=1)
    assert line.machines["a"].calls
    assert Received("a", DATA, payload) in line.events["b"]


def test_leaving_ends_if_the_neighbour_is_alive_but_hears_nothing():
    line = SlowLine({"a": 2, "b": 1e6})
    line.machines["a"].part("", line.now)
    for _ in range(8):
        line.machines["b"].send("line", DATA, b"round", line.now)
        line.run(0.5, chunks_a_step=0)
    assert line.machines["b"].calls
    assert not line.machines["a"].calls


@pytest.mark.parametrize("lengths", [[60 * CHUNK], [100] * 60])
def test_a_roll_call_that_queues_behind_data_does_not_cost_the_link(lengths):
    line = SlowLine({"a": PATIENCE, "b": PATIENCE})
    judge = line.machines["a"]
    for length in lengths:
        judge.send("line", DATA, bytes(length), line.now)
    judge.connected("rival", False, line.now)
    judge.received("rival", *chunks(Kind.HELLO, Hello(settings={}, patience=PATIENCE).encode()), line.now)
    line.run(20, chunks_a_step=1)
    assert not any(isinstance(event, Closed) for event in itertools.chain(*line.events.values()))
    assert judge.calls["rival"].phase is Phase.LEAVING
