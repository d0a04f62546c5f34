"""A model's file: its weights, how its inputs were prepared, and what it was built from.

It is a plain safetensors file with the module's `state_dict`, so PyTorch loads it without thinwire.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from torch import Tensor, nn

from thinwire.data import Schema
from thinwire.errors import InputError
from thinwire.store.migrations.headers import upgrade_recipe, upgrade_schema
from thinwire.store.reading import require_known_format
from thinwire.store.tensor_files import load_tensors, save_tensors, sort_header

FORMAT = 2


def write_model(path: Path, module: nn.Module, schema: Schema | None, recipe: dict[str, Any]) -> None:
    """Write a model's file. Equal arguments give the same bytes, so sites can compare their models by a checksum."""
    header = {
        "format": "pt",
        "thinwire_format": str(FORMAT),
        "schema": json.dumps(schema and schema.to_json()),
        "recipe": json.dumps(recipe),
    }
    save_tensors(path, _tensors_of(module), header)
    sort_header(path)


@dataclass(frozen=True)
class SavedModel:
    """The contents of a model's file."""

    path: Path
    tensors: dict[str, Tensor]
    schema: Schema | None
    """None for a module that a script made."""
    recipe: dict[str, Any]
    """The run's `model` and `data` tables, its `seed`, and as `folder` the way from here to where their paths start.

    That way differs between sites, so there the summary has it.
    """

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise InputError(f"{path} does not exist. Name a folder of results, or a .safetensors file in its models/")
        try:
            tensors, header = load_tensors(path)
            require_known_format(path, int(header.get("thinwire_format", FORMAT)), FORMAT)
            schema = json.loads(header.get("schema", "null"))
            recipe = json.loads(header.get("recipe", "null"))
        except (OSError, SafetensorError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is damaged, or is no .safetensors file: {error}") from None
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        return cls(path, tensors, schema and Schema.from_json(upgrade_schema(schema)), upgrade_recipe(recipe, path))

    def load_into(self, module: nn.Module) -> None:
        """Give the module these weights. It must have the same tensors, with the same shapes."""
        ours = _tensors_of(module)
        if unshared := ours.keys() ^ self.tensors.keys():
            name = min(unshared)
            has, lacks = ("this model", self.path) if name in ours else (self.path, "this model")
            raise InputError(f"{has} has the tensor {name!r}, which {lacks} lacks. Use the model that was trained")
        for name, value in ours.items():
            if not nn.parameter.is_lazy(value) and value.shape != self.tensors[name].shape:
                shapes = f"the shape {tuple(self.tensors[name].shape)}, and in this model {tuple(value.shape)}"
                raise InputError(f"in {self.path} the tensor {name!r} has {shapes}. Use the model that was trained")
        module.load_state_dict(self.tensors, strict=False)  # what is no tensor was not saved


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
