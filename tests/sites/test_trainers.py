"""`attach`, with Hugging Face's Trainer and with Lightning."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from sites.setting import LINE, linear, results, shard, write_sites
from sites.world import World
from support import finish, torchrun
from torch.utils.data import DataLoader, TensorDataset

import thinwire as tw
from thinwire.frontends.trainers.schedulers import MovableScheduler

ROWS = {"a": 2400, "b": 800, "c": 1300}
STEPS = 2 * 2400 // 8


def start_trainer(sites, folder, name, *more):
    command = [sys.executable, Path(__file__).with_name("trainer_script.py"), sites, name, folder / name, ROWS[name]]
    return subprocess.Popen(
        list(map(str, [*command, *more])), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def found_by(processes, folder):
    outputs = {name: process.communicate(timeout=400)[0] for name, process in processes.items()}
    assert [process.returncode for process in processes.values()] == [0, 0, 0], outputs
    return [json.loads((folder / name / "found.json").read_text()) for name in processes], outputs


@pytest.mark.slow
def test_trainers_with_unequal_tables_end_with_one_model_though_one_is_killed_in_a_save(tmp_path):
    pytest.importorskip("peft")
    sites = write_sites(tmp_path, LINE)
    folder = tmp_path / "unbroken"
    (unbroken, *others), _ = found_by({name: start_trainer(sites, folder, name) for name in ROWS}, folder)
    assert [(each["step"], each["model"], each["rates"]) for each in others] == [
        (STEPS, unbroken["model"], unbroken["rates"])
    ] * 2
    assert unbroken["loss"] < 1.2

    folder = tmp_path / "broken"
    (folder / "c").mkdir(parents=True)
    (folder / "c" / "wait").touch()
    processes = {name: start_trainer(sites, folder, name) for name in ROWS}
    first_life = start_trainer(sites, folder, "c", 120)
    first_life.communicate(timeout=400)
    (folder / "c" / "wait").unlink()
    (first, _, restarted), outputs = found_by(processes, folder)
    assert "checkpoint-120, which was not written to its end" in outputs["c"]
    assert (restarted["step"], restarted["model"]) == (STEPS, first["model"])
    assert min(map(int, restarted["rates"])) > 120
    assert restarted["train_loss"] > 0.9 * first["loss"]  # it is a mean over the steps that the site really took
    assert restarted["rates"].items() <= unbroken["rates"].items()
    print(f"loss {first['loss']:.4f}, and unbroken {unbroken['loss']:.4f}")
    assert first["loss"] == pytest.approx(unbroken["loss"], abs=0.02)


def test_the_common_model_is_saved_before_a_sites_own_best_one_is_loaded(monkeypatch, tmp_path):
    transformers = pytest.importorskip("transformers")
    path = write_sites(tmp_path, {"a": [], "b": ["a"]})

    class Regression(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = linear()

        def forward(self, inputs, labels):
            return {"loss": torch.nn.functional.mse_loss(self.layer(inputs), labels), "logits": self.layer(inputs)}

    def train(name):
        often = {"eval_strategy": "steps", "eval_steps": 7, "save_steps": 7, "save_total_limit": 1}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": name == "b"}
        quiet = {"report_to": "none", "disable_tqdm": True}
        settings = transformers.TrainingArguments(
            str(tmp_path / name), max_steps=30, learning_rate=0.01, **often, **best, **quiet
        )
        with tw.Site(path, name) as site:
            rows = [{"inputs": inputs, "labels": label} for inputs, label in zip(*shard(site.agent), strict=True)]
            trainer = transformers.Trainer(Regression(), settings, train_dataset=rows, eval_dataset=rows)
            trainer.compute_metrics = lambda answers: {"step": trainer.state.global_step}
            tw.attach(trainer, tw.Relay, site)
            trainer.train(resume_from_checkpoint=True)
        assert trainer.state.global_step == 30
        return trainer.model.layer.weight.tolist()

    def saved(name, folder):
        return load_file(tmp_path / name / folder / "model.safetensors")["layer.weight"].tolist()

    def train_both():
        world = World(0)
        world.serve_sites(monkeypatch)
        processes = [world.start(name, lambda name=name: train(name)) for name in "ab"]
        world.run()
        return results(*processes)

    models = train_both()
    common = saved("b", "checkpoint-30")
    assert models == [saved("a", "checkpoint-7"), common]
    assert saved("a", "checkpoint-7") != common
    assert saved("a", "common-model") == saved("b", "common-model") == common

    # Site a has kept only its early checkpoint. Started again, it takes b's model, and no further step.
    train_both()
    assert saved("a", "common-model") == saved("b", "common-model") == common


def lightning_site(path, name, folder, epochs, on_step=lambda step: None):
    import lightning

    rates = {}

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = linear()

        def training_step(self, batch, _):
            on_step(self.global_step)
            rates[self.global_step] = self.optimizers().param_groups[0]["lr"]
            return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters())
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder / name, "last", every_n_train_steps=20, enable_version_counter=False
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=[saver], **quiet)
    model, checkpoint = Regression(), folder / name / "last.ckpt"
    with tw.Site(path, name, patience=2) as site:
        tw.attach(trainer, tw.Relay, site, compressor="top-k:2")
        batches = DataLoader(TensorDataset(*shard(site.agent, rows=40 * (site.agent + 1))), 4)
        trainer.fit(model, batches, ckpt_path=checkpoint if checkpoint.exists() else None)
    return trainer.global_step, model.layer.weight.tolist(), rates


def test_lightning_sites_agree_on_their_steps_and_follow_a_rejoin(world, tmp_path):
    pytest.importorskip("lightning")
    path = write_sites(tmp_path, LINE)

    def kill_a(step):
        if step == 50:
            processes["a"].kill()
            processes["a"] = world.start("a", lambda: lightning_site(path, "a", tmp_path, 10), at=world.now + 1)

    processes = {name: world.start(name, lambda name=name: lightning_site(path, name, tmp_path, 10)) for name in "bc"}
    processes["a"] = world.start("a", lambda: lightning_site(path, "a", tmp_path, 10, kill_a))
    world.run()
    (*middle, rates), (*last, _), (*restarted, its_rates) = results(*processes.values())
    assert middle == last == restarted
    assert (middle[0], list(rates)) == (300, list(range(300)))
    assert min(its_rates) > 55
    assert its_rates.items() <= rates.items()


def fit_with_epochs(graph, rows):
    """Return the steps, each one's rate from a scheduler by epochs, and the weights at the last validation."""
    import lightning

    rates = []
    validated = []

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = linear()

        def training_step(self, batch, _):
            rates.append(self.optimizers().param_groups[0]["lr"])
            return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def validation_step(self, batch, _):
            validated.append(self.layer.weight.tolist())

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]

    trainer = lightning.Trainer(max_epochs=3, enable_checkpointing=False, logger=False, enable_progress_bar=False)
    if graph != "plain":
        tw.attach(trainer, tw.Relay, graph)
    batches = DataLoader(TensorDataset(*shard(0, rows)), 4)
    model = Regression()
    trainer.fit(model, batches, batches)
    assert validated[-1] == model.layer.weight.tolist()
    return trainer.global_step, rates, validated[-1]


def test_lightning_alone_trains_as_it_does_without_us():
    pytest.importorskip("lightning")
    assert fit_with_epochs(None, 40) == fit_with_epochs("plain", 40)


def test_a_small_site_keeps_the_large_ones_epochs_and_validates_the_common_model(world, tmp_path):
    pytest.importorskip("lightning")
    path = write_sites(tmp_path, {"a": [], "b": ["a"]})

    def fit(name, rows):
        with tw.Site(path, name) as site:
            return fit_with_epochs(site, rows)

    processes = [world.start("a", lambda: fit("a", 40)), world.start("b", lambda: fit("b", 16))]
    world.run()
    large, small = results(*processes)
    assert large == small
    assert large[:2] == fit_with_epochs("plain", 40)[:2]


ONE_RANK = """
import os, sys, lightning, torch, thinwire as tw
rank = int(os.environ["RANK"])
class Fit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.x = torch.nn.Parameter(torch.zeros(1))
    def training_step(self, batch, _):
        return (self.x - batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)
trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=1, default_root_dir=sys.argv[1], logger=False)
tw.attach(trainer, tw.Relay, compressor="none")
model = Fit()
trainer.fit(model, torch.utils.data.DataLoader(torch.full((100 + rank, 1), 2.0 + 2 * rank)))
print(f"rank {rank} ended at {model.x.item():.2f} after {trainer.global_step} steps")
"""


@pytest.mark.slow
def test_under_torchrun_lightning_does_not_wrap_the_sites_in_ddp(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "fit.py").write_text(ONE_RANK)
    output = finish(torchrun(2, tmp_path / "fit.py", tmp_path))
    for rank in range(2):
        assert f"rank {rank} ended at 3.00 after 101 steps" in output
        assert len(list((tmp_path / "checkpoints" / f"site-{rank}").iterdir())) == 1


def test_a_path_that_is_no_checkpoint_is_not_taken_for_a_new_start(tmp_path):
    pytest.importorskip("transformers")
    from thinwire.frontends.trainers.hugging_face import _checkpoint_to_resume

    (tmp_path / "out" / "checkpoint-5").mkdir(parents=True)
    with pytest.raises(tw.InputError, match="no checkpoint of training with other sites"):
        _checkpoint_to_resume(tmp_path / "out", tmp_path / "out")


def test_a_scheduler_goes_forth_and_back():
    def scheduler():
        return torch.optim.lr_scheduler.StepLR(torch.optim.SGD(linear().parameters(), lr=1.0), 1, gamma=0.5)

    moved = scheduler()
    movable = MovableScheduler(moved, step=0, period=10)
    movable.move(0, 45)
    assert moved.optimizer.param_groups[0]["lr"] == 0.5**4
    movable.move(45, 29)
    assert moved.optimizer.param_groups[0]["lr"] == 0.5**2


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        ((object(), tw.Relay), {}, "takes a transformers.Trainer or a lightning.Trainer"),
        ((object(), tw.LocalRelay), {}, "the class thinwire.Gossip or thinwire.Relay"),
        ((object(), tw.Relay), {"tracking": True}, "Relay got an unexpected keyword argument 'tracking'"),
    ],
)
def test_what_attach_refuses(arguments, settings, words):
    with pytest.raises(tw.InputError, match=words):
        tw.attach(*arguments, **settings)
