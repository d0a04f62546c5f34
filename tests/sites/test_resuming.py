"""Sites that all resume from one step go on exactly as if they had not stopped."""

import io
import json
import runpy
import shutil

import pytest
import torch
from sites.setting import RING, STAR, problem, results, write_sites
from support import ROOT

import thinwire as tw
from thinwire.sites.keys import make_keys

RELEASED = ROOT / "tests" / "training" / "format-2-sites"
OWN_LOOP = runpy.run_path(str(RELEASED / "own_loop.py"))
METHODS = [
    tw.DoCoM(lr=0.05, batch_size=4, compressor="top-k:2"),
    tw.GTHSGD(lr=0.05, batch_size=4),
    tw.DSGD(lr=0.05, batch_size=4),
    tw.LocalGossip(lr=0.02, batch_size=4, local_steps=4, compressor="qsgd:2", outer_momentum=0.2),
]


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_a_run_resumes_exactly_though_one_site_is_late(world, tmp_path, method):
    def start(name, folder, steps, at):
        def program():
            site = tw.Site(path, name, patience=2)
            options = {"steps": steps, "out": tmp_path / folder / name, "resume": True, "timeout": 20}
            return tw.run(problem([site.agent]), method, site, **options)

        return world.start(name, program, at)

    path = write_sites(tmp_path, RING)
    unbroken = [start(name, "unbroken", 30, 0) for name in RING]
    first = [start(name, "broken", 10, 40) for name in RING]
    second = [start(name, "broken", 11, 80) for name in RING]
    last = [start(name, "broken", 30, 130 if name == "c" else 120) for name in RING]
    world.run()
    results(*first, *second)
    for expected, found in zip(results(*unbroken), results(*last), strict=True):
        assert torch.equal(found.points, expected.points)
        assert found.metrics[-1]["bytes_per_agent"] == expected.metrics[-1]["bytes_per_agent"]


def own_loop(path, name, loop, state, last_step):
    """Returns the last weights, and the state as a file would hold it."""
    with tw.Site(path, name, patience=2) as site:
        parts = OWN_LOOP["parts_of"](loop, site)
        for key, part in parts.items() if state else ():
            part.load_state_dict(state[key])
        first_step = site.step
        weights = OWN_LOOP["train"](parts["model"], parts["optimizer"], site, last_step)
        torch.save({key: part.state_dict() for key, part in parts.items()}, file := io.BytesIO())
    file.seek(0)
    return first_step, weights, torch.load(file, weights_only=True)


@pytest.fixture
def released_sites(tmp_path):
    for name in STAR:
        make_keys(name, tmp_path / "keys", days=1)
    return shutil.copy(RELEASED / "sites.toml", tmp_path)


@pytest.mark.parametrize("loop", OWN_LOOP["LOOPS"])
def test_an_own_loop_resumes_exactly(world, released_sites, loop):
    def start(name, earlier, last_step, at):
        def program():
            return own_loop(released_sites, name, loop, earlier and earlier[name].result[2], last_step)

        return world.start(name, program, at)

    first = {name: start(name, None, 9, 0) for name in STAR}
    second = {name: start(name, first, 10, 40) for name in STAR}
    last = {name: start(name, second, 20, 80) for name in STAR}
    unbroken = [start(name, None, 20, 120) for name in STAR]
    world.run()
    for (first_step, weights, _), (_, expected, _) in zip(results(*last.values()), results(*unbroken), strict=True):
        assert first_step == 10
        assert weights == expected


@pytest.mark.parametrize("loop", OWN_LOOP["LOOPS"])
def test_released_states_open_whole(world, released_sites, loop):
    """They hold no links, so those open anew, and the weights come only near those of an unbroken loop."""

    def start(name, last_step, at):
        return world.start(name, lambda: own_loop(released_sites, name, loop, states[name], last_step), at)

    states = {name: torch.load(RELEASED / "states" / f"{name}.pt", weights_only=True)[loop] for name in STAR}
    loaded = [start(name, 10, 0) for name in STAR]
    trained = [start(name, 20, 40) for name in STAR]
    world.run()
    for name, (_, _, state) in zip(STAR, results(*loaded), strict=True):
        before, now = (each.get("gossip") or each["optimizer"]["thinwire"] for each in (states[name], state))
        if loop == "docom":
            assert before["debts"]
            torch.testing.assert_close(now["state"], before["state"])
            torch.testing.assert_close({key: now["links"][key] for key in before["debts"]}, before["debts"])
        else:
            del now["rounds"]["links"]["agents.links"]
            for key in ("step", "model", "tracker", "rounds"):
                torch.testing.assert_close(now[key], before[key])
    unbroken = json.loads((RELEASED / "states" / "unbroken.json").read_text())
    for name, (_, weights, _), (_, at_step_ten, _) in zip(STAR, results(*trained), results(*loaded), strict=True):
        target = torch.tensor(unbroken[name][loop])
        assert torch.dist(torch.tensor(weights), target) < torch.dist(torch.tensor(at_step_ten), target)
