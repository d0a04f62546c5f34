"""Hugging Face's Trainer fine-tunes all of a language model, with one site per process.

    pip install ".[text,accelerate]"
    torchrun --nproc-per-node 2 examples/gossip/with_trainer.py text.txt --out runs/tuned

The sites share the UTF-8 text out in order, and its last twentieth is held out. Run it again to resume.
"""

import argparse
import os
from pathlib import Path

import torch
import transformers

import thinwire as tw

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-steps", type=int, default=50)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--tokens", type=int, default=64, help="in a row")
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()
site, sites = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False)["input_ids"])
if len(tokens) < 20 * sites * args.tokens:
    raise SystemExit(f"{args.text} has {len(tokens)} tokens, and this needs {20 * sites * args.tokens}")
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.tokens, args.tokens)]
share, held_out = len(rows) * 19 // 20 // sites, rows[len(rows) * 19 // 20 :][:64]

model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
settings = transformers.TrainingArguments(
    str(args.out),
    max_steps=args.steps,
    learning_rate=args.lr,
    per_device_train_batch_size=args.batch_size,
    save_steps=args.save_steps,
    save_total_limit=2,
    report_to="none",
    disable_tqdm=site > 0,
)
trainer = transformers.Trainer(
    model, settings, train_dataset=rows[site * share : (site + 1) * share], eval_dataset=held_out
)
callback = tw.attach(trainer, tw.Relay)

before = trainer.evaluate()["eval_loss"]
trainer.train(resume_from_checkpoint=True)

if site == 0:
    after = trainer.evaluate()["eval_loss"]
    print(f"held-out loss {before:.3f} -> {after:.3f}, after sending {callback.rounds.bytes_sent / 1e6:.2f} MB")
    model.save_pretrained(args.out / "model")
    tokenizer.save_pretrained(args.out / "model")
