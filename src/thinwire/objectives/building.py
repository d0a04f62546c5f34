"""From a model's name to its module."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from thinwire.data import Schema
from thinwire.errors import InputError, ThinwireError
from thinwire.kernels.random import seeded
from thinwire.objectives.models import Model, built_in, squared_loss
from thinwire.plugins import is_plugin, load_plugin


def build_model(
    name: str, loss: str | None, folder: Path, schema: Schema, seed: int, labels: str = "the data"
) -> tuple[nn.Module, Model]:
    """`name` and `loss` are as in an experiment file in `folder`. `labels` says where the classes come from."""
    if is_plugin(name):
        model = Model(load_plugin(name, folder), F.cross_entropy if schema.classes else squared_loss)
    else:
        model = built_in(name.lower(), schema.input_shape, schema.classes, labels)
    if loss:
        model = Model(model.build, load_plugin(loss, folder))
    try:
        with seeded(seed, torch.device("cpu")):
            module = model.build(schema.input_shape, len(schema.classes or "1"))
    except ThinwireError:
        raise
    except Exception as error:
        raise InputError(f"{name}(input_shape, classes) failed. {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} must return an nn.Module, not {type(module).__name__}")
    return module, model
