"""Log each evaluation to TensorBoard, and stop when the test accuracy is high enough.

pip install tensorboard
python examples/log_to_tensorboard.py
tensorboard --logdir runs/tensorboard
"""

import torch
from sklearn.datasets import load_digits
from torch.utils.tensorboard import SummaryWriter

import thinwire as tw

images, labels = load_digits(return_X_y=True)
shards = [(images[first::5] / 16, labels[first::5]) for first in range(5)]
problem = tw.Problem(torch.nn.Linear(64, 10), torch.nn.functional.cross_entropy, shards[:4], test=shards[4])

with SummaryWriter("runs/tensorboard") as writer:

    def log(row):
        for column in ("loss", "test_accuracy", "bytes_per_agent"):
            writer.add_scalar(f"{row['method']}/{column}", row[column], row["step"])

    method = tw.DoCoM(lr=0.2, compressor="top-k:10%")
    result = tw.run(problem, method, tw.ring(4), steps=2000, eval_every=20, callback=log, stop_at="test_accuracy>=0.93")

print(f"{result.metrics[-1]['test_accuracy']:.1%} after {result.metrics[-1]['step']} steps")
