"""Fine-tune a small pretrained transformer to classify text, with one site per process.

    pip install ".[text]"
    torchrun --nproc-per-node 4 examples/finetune_text.py texts.csv
    python examples/finetune_text.py texts.csv --baseline --batch-size 64    # PyTorch's AdamW, in one process

The file has the columns `text` and `label`. A fifth of its rows are held out, and the sites share the rest. All but
the last layer and the head stay frozen, and cost no bytes.
"""

import argparse
import os
from pathlib import Path

import pandas as pd
import torch
import transformers

import thinwire as tw


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT-like model or folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=16, help="per process")
    parser.add_argument("--tokens", type=int, default=64, help="longer texts are cut")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--baseline", action="store_true")
    parser.add_argument("--out", type=Path, help="a folder for the trained model")
    return parser.parse_args()


def read_texts(path):
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False).rename(columns=lambda name: name.strip().lower())
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {path} as comma-separated UTF-8: {error}") from None
    if not {"text", "label"} <= set(table):
        raise SystemExit(f"{path} needs the columns text and label, and has {', '.join(table)}")
    if (table["label"].str.strip() == "").any():
        raise SystemExit(f"{path}: row {(table['label'].str.strip() == '').argmax() + 1} has no label")
    table = table.sample(frac=1, random_state=0)
    labels, classes = pd.factorize(table["label"].str.strip(), sort=True)
    return table["text"].to_numpy(), torch.as_tensor(labels), list(classes)


def main():
    args = parse_arguments()
    rank, sites = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(rank)
    texts, labels, classes = read_texts(args.file)
    test, ours = torch.arange(len(texts) // 5), torch.arange(len(texts) // 5 + rank, len(texts), sites)

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.model, id2label=dict(enumerate(classes))
    )
    model.base_model.requires_grad_(False).encoder.layer[-1].requires_grad_(True)

    def tokens(rows):
        batch = texts[rows.tolist()].tolist()
        return tokenizer(batch, padding=True, truncation=True, max_length=args.tokens, return_tensors="pt")

    if args.baseline:
        optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.01)
    else:
        method = tw.ChocoSGD(lr=args.lr, local="adamw", weight_decay=0.01, compressor="sign-top-k:10%,per-tensor")
        optimizer = tw.Optimizer(model, method, tw.ring(sites))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)

    def closure():
        optimizer.zero_grad()
        loss = model(**tokens(rows), labels=labels[rows]).loss
        loss.backward()
        return loss

    model.train()
    for step in range(1, args.steps + 1):
        rows = ours[torch.randint(len(ours), (args.batch_size,))]
        loss = optimizer.step(closure)
        scheduler.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    trained = model.eval() if args.baseline else optimizer.mean_model()
    if rank == 0:
        with torch.no_grad():
            predictions = torch.cat([trained(**tokens(batch)).logits.argmax(1) for batch in test.split(64)])
        sent = 0 if args.baseline else optimizer.bytes_sent
        print(f"test accuracy {(predictions == labels[test]).float().mean():.1%}, after sending {sent / 1e6:.1f} MB")
        if args.out:
            trained.save_pretrained(args.out)
            tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
