"""One site that trains with LoRA in Hugging Face's Trainer: SITES NAME OUT ROWS [KILL_AT]."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

import thinwire as tw
from thinwire.transport.tensors import checksum

path, name, out, rows, *kill_at = sys.argv[1:]


def texts(count, seed):
    """Each letter is its predecessor plus one, with one exception in ten."""
    draws = torch.Generator().manual_seed(seed)
    moves = torch.where(
        torch.rand(count, 16, generator=draws) < 0.9, 1, torch.randint(16, (count, 16), generator=draws)
    )
    letters = (moves.cumsum(1) + torch.randint(16, (count, 1), generator=draws)) % 16
    return [{"input_ids": row, "labels": row} for row in letters]


torch.manual_seed(0)
sizes = {"vocab_size": 16, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
base = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, initializer_range=0.2, n_positions=16))
model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True))
settings = transformers.TrainingArguments(
    out,
    num_train_epochs=2,
    learning_rate=0.01,
    save_steps=40,
    save_total_limit=2,
    report_to="none",
    disable_tqdm=True,
    label_names=["labels"],
)
trainer = transformers.Trainer(model, settings, train_dataset=texts(int(rows), int(rows)), eval_dataset=texts(400, 0))
rates = {}


class Watcher(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, lr_scheduler, **_):
        rates[state.global_step] = lr_scheduler.get_last_lr()[0]


def die_in_a_save(folder):
    if trainer.state.global_step == int(kill_at[0]):
        os.kill(os.getpid(), signal.SIGKILL)


trainer.add_callback(Watcher())
if kill_at:
    trainer._save_rng_state = die_in_a_save
site = tw.Site(path, name)
tw.attach(trainer, tw.Relay, site, compressor="sign-top-k:10%")
while not kill_at and Path(out, "wait").exists():  # the test starts it early, so that its imports are done
    time.sleep(0.05)
output = trainer.train(resume_from_checkpoint=True)

found = {"step": trainer.state.global_step, "loss": trainer.evaluate()["eval_loss"], "rates": rates}
found["train_loss"] = output.training_loss
found["model"] = [checksum(weights) for weights in model.parameters()]
Path(out, "found.json").write_text(json.dumps(found))
