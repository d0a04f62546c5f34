"""The task of the small examples: each site holds some of the ten digits."""

import os

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

SITE, SITES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
images, is_test = images.float() / 16, torch.arange(len(labels)) % 5 == 0


def make_model():
    torch.manual_seed(SITE)
    return nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))


def own_rows():
    ours = ~is_test & (labels % SITES == SITE)
    return TensorDataset(images[ours], labels[ours])


def batches(count):
    """The same count at every site, however much data it has."""
    rows = own_rows()
    return DataLoader(rows, 16, sampler=RandomSampler(rows, num_samples=16 * count))


def report(model, gossip):
    accuracy = (model.cpu()(images[is_test]).argmax(1) == labels[is_test]).float().mean()
    if SITE == 0:
        print(f"test accuracy {accuracy:.1%}, after sending {gossip.bytes_sent / 1e6:.2f} MB")
