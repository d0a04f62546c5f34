"""Lightning, with accumulation, clipping and checkpoints, and one site per process.

    pip install ".[lightning]"
    torchrun --nproc-per-node 4 examples/gossip/with_lightning.py --out runs/lightning

Run it again with more `--epochs` to go on from each site's checkpoint.
"""

import argparse
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from digits import SITE, batches, make_model, report

import thinwire as tw


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch, _):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=6)
args = parser.parse_args()

classifier, checkpoint = Classifier(), args.out / f"site-{SITE}.ckpt"
trainer = lightning.Trainer(
    max_epochs=args.epochs,
    accumulate_grad_batches=2,
    gradient_clip_val=5.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
callback = tw.attach(trainer, tw.Gossip, local_steps=10)  # with tracking, as the sites hold different digits
trainer.fit(classifier, batches(200), ckpt_path=checkpoint if checkpoint.exists() else None)
trainer.save_checkpoint(checkpoint)
report(classifier.model, callback.rounds)
