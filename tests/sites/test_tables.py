"""Real sites that each have a table."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from sites.setting import STAR, results, train_site, write_sites

import thinwire as tw
from thinwire.report.reading import model_file
from thinwire.store.events import read_events
from thinwire.store.models import SavedModel

RELEASED = Path(__file__).parents[1] / "training" / "format-2-sites"
METHODS = {"gossip": "docom", "lockstep": "ef21"}


class ReleasedRun:
    """A copy of what three sites had when version 0.2.0 stopped."""

    def __init__(self, world, folder, case):
        self.world = world
        self.folder = folder
        shutil.copytree(RELEASED / "out" / case, folder, dirs_exist_ok=True)
        for name in STAR:
            shutil.copy(RELEASED / f"{name}.csv", folder)
        shared, _, _ = (RELEASED / "experiment.toml").read_text().partition("[[case]]")
        method = f'[[method]]\nname = "{METHODS[case]}"\nlr = 0.05\ncompressor = "top-k:3"\n'
        (folder / "experiment.toml").write_text(shared + method)
        self.sites = write_sites(folder, STAR)
        self.schema = SavedModel.read(model_file(folder / "a")).schema

    def start(self, name, steps, at=0.0, resume=True):
        arguments = self.folder / "experiment.toml", self.sites, name, self.folder / name, f"steps={steps}"
        return self.world.start(name, lambda: train_site(*arguments, resume=resume), at)


@pytest.mark.parametrize("case", METHODS)
def test_released_checkpoints_keep_their_facts_over_two_resumes(world, tmp_path, case):
    run = ReleasedRun(world, tmp_path, case)
    assert len(run.schema.categories["ward"]) == 4  # one of which has two rows
    earlier = [run.start(name, 15) for name in STAR]
    later = [run.start(name, 20, at=100.0) for name in STAR]
    world.run()
    results(*earlier)
    first, *others = results(*later)
    assert [SavedModel.read(model_file(tmp_path / name)).schema for name in STAR] == [run.schema] * 3
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    released, now = read_events(RELEASED / "out" / case / "a"), read_events(tmp_path / "a")
    assert now[: len(released)] == released
    assert (released[0].fingerprint, now[-1].fingerprint) == ("", "b's fingerprint")
    if case == "lockstep":
        torch.testing.assert_close(first, load_file(RELEASED / "unbroken" / "lockstep.safetensors"))


def test_a_site_without_a_checkpoint_joins_a_released_run_with_its_facts(world, tmp_path):
    run = ReleasedRun(world, tmp_path, "gossip")
    shutil.rmtree(tmp_path / "c")
    processes = [run.start("a", 400), run.start("b", 400), run.start("c", 400, at=1.0, resume=False)]
    world.run()
    first, _, late = results(*processes)
    torch.testing.assert_close(late, first, rtol=0, atol=0)
    assert SavedModel.read(model_file(tmp_path / "c")).schema == run.schema


def test_a_site_that_starts_anew_is_not_drawn_into_the_first_rules(world, tmp_path):
    run = ReleasedRun(world, tmp_path, "lockstep")
    shutil.rmtree(tmp_path / "c")
    processes = [run.start(name, 20) for name in STAR]
    world.run()
    assert all(process.error for process in processes)
    assert any("others start a new one" in str(process.error) for process in processes)


def test_a_new_run_leaves_a_rare_value_in_no_other_sites_files(world, tmp_path):
    run = ReleasedRun(world, tmp_path, "gossip")
    (rare,) = set(run.schema.categories["ward"]) - {"east", "north", "west"}
    for name in STAR:
        shutil.rmtree(tmp_path / name)
    processes = [run.start(name, 10, resume=False) for name in STAR]
    world.run()
    results(*processes)
    assert tw.load(tmp_path / "a").predict(tmp_path / "c.csv")["prediction"].notna().all()
    written = [path.read_bytes() for name in "ab" for path in (tmp_path / name).rglob("*") if path.is_file()]
    assert any(b"(other)" in content for content in written)
    assert not any(rare.encode() in content for content in written)
