"""A model's file: its weights, how its inputs were prepared, and what it was built from."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from thinwire.data import Schema
from thinwire.errors import InputError
from thinwire.report import read_results
from thinwire.training.files import save_tensors

log = logging.getLogger("thinwire")

FORMAT = 2
"""Format 1 had no dictionary and no category for other values. `Schema.from_json` reads both."""


def write_model(path: Path, module: nn.Module, schema: Schema | None, recipe: dict[str, Any]) -> None:
    tensors = {key: value for key, value in module.state_dict().items() if isinstance(value, Tensor)}
    described = {"schema": json.dumps(schema and schema.to_json()), "recipe": json.dumps(recipe)}
    save_tensors(path, tensors, {"format": "pt", "thinwire_format": str(FORMAT), **described})


@dataclass(frozen=True)
class SavedModel:
    path: Path
    tensors: dict[str, Tensor]
    schema: Schema | None
    recipe: dict[str, Any]
    """The run's `model` and `data` tables, its `seed`, and as `folder` the way from here to where their paths start."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """From a model's file, or the first model of a results folder."""
        path = _first_model(path) if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"{path} does not exist. Name a folder of results, or a .safetensors file in its models/")
        try:
            with safe_open(path, "pt") as file:
                metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if int(metadata.get("thinwire_format", FORMAT)) > FORMAT:
                raise InputError(f"{path} has format {metadata['thinwire_format']}, which needs a newer thinwire")
            schema, recipe = (json.loads(metadata.get(key, "null")) for key in ("schema", "recipe"))
        except (OSError, SafetensorError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is damaged, or is no .safetensors file: {error}") from None
        recipe = recipe or _summary(path.resolve().parents[1]).get("settings") or {}  # older files lack their own
        return cls(path, tensors, schema and Schema.from_json(schema), recipe)

    def load_into(self, module: nn.Module) -> None:
        ours = {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
        for name in sorted(ours.keys() ^ self.tensors.keys()):
            has, lacks = ("this model", self.path) if name in ours else (self.path, "this model")
            raise InputError(f"{has} has the tensor {name!r}, which {lacks} lacks. Use the model that was trained")
        for name, value in ours.items():
            if not nn.parameter.is_lazy(value) and value.shape != self.tensors[name].shape:
                shapes = f"the shape {tuple(self.tensors[name].shape)}, and in this model {tuple(value.shape)}"
                raise InputError(f"in {self.path} the tensor {name!r} has {shapes}. Use the model that was trained")
        module.load_state_dict(self.tensors, strict=False)  # what is no tensor was not saved


def _summary(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "summary.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _first_model(folder: Path) -> Path:
    """Of the methods that its report shows, which may be only the best settings."""
    summary = _summary(folder)
    best = ((summary.get("settings") or {}).get("report") or {}).get("best")
    methods = ((read_results(folder, best).summary if best else summary).get("methods") or {}).values()
    models = [folder / run["model"] for method in methods for run in method["runs"] if run.get("model")]
    models = models or sorted(folder.glob("models/*.safetensors"))
    if not models:
        cases = sorted(path.parent.name for path in folder.glob("*/models"))
        hint = f"Name one of its cases: {', '.join(cases[:20])}" if cases else "A run writes one as it ends or stops"
        raise InputError(f"{folder} holds no model. {hint}")
    if len(models) > 1:
        log.warning("taking %s, the first of %d models. For another, name its file", models[0], len(models))
    return models[0]
