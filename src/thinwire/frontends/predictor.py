"""`thinwire.load`: a trained model, ready for new rows."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from thinwire.data import DataSettings
from thinwire.errors import InputError, unknown
from thinwire.objectives.models import build_model
from thinwire.objectives.predictions import read_answers
from thinwire.plugins import is_plugin
from thinwire.report.reading import model_file
from thinwire.settings import explain
from thinwire.store.models import SavedModel
from thinwire.store.summary import find_summary

if TYPE_CHECKING:
    import pandas as pd

READING_KEYS = ("columns", "decimal", "encoding", "missing")
"""The keys of `[data]` that say how a file is written."""
BATCH_ROWS = 1024
BATCH_NUMBERS = 2**22


def load(run: str | os.PathLike[str]) -> "Predictor":
    """Load the first model in a results folder, or a file in its `models/`, for predictions.

    A model that came from `FILE.py:FUNCTION` imports that file again, so load only what you trust.
    """
    return Predictor(SavedModel.read(model_file(Path(run).expanduser())))


class Predictor:
    """Holds a trained model, and prepares new rows for it just as its training rows were prepared."""

    model: nn.Module
    """In eval mode. It takes inputs that are already encoded and scaled."""
    classes: tuple[Any, ...] | None
    """Their names, as numbers if all are. None for regression."""

    def __init__(self, saved: SavedModel) -> None:
        if saved.schema is None:
            raise InputError(
                f"{saved.path} holds the weights of a module that a script made, which only that script can build. "
                "There, use module.load_state_dict(safetensors.torch.load_file(path))"
            )
        if "model" not in saved.recipe:
            raise InputError(f"{saved.path} needs the summary.json of its run. Keep it in the models/ beside that")
        name = saved.recipe["model"]["name"]
        loss = saved.recipe["model"].get("loss")
        built = build_model(name, saved.schema, seed=0, loss=loss, folder=_folder_of_code(saved, name, loss))
        self.model = built.module
        self._dtype = torch.float32
        if any(tensor.dtype == torch.float64 for tensor in saved.tensors.values()):
            self._dtype = torch.float64
            self.model.double()
        saved.load_into(self.model.eval())
        self.classes = saved.schema.classes and _as_numbers(saved.schema.classes)
        self._schema = saved.schema
        self._loss = built.loss
        self._data = saved.recipe.get("data") or {}

    def predict(self, rows: Any, keep: Sequence[str] | str = (), **reading: Any) -> "pd.DataFrame":
        """Return a table that has, for each row, the `prediction`, and for each class the `probability_CLASS`.

        Args:
            rows: a file's path, a DataFrame, or for a model that was not trained on a table, an array.
            keep: columns of a table, such as an id, to put before the answers.
            reading: `columns`, `decimal`, `encoding` and `missing`, where the run's `[data]` does not suit the rows.
        """
        import pandas as pd

        from thinwire.data.new_rows import prepare_rows

        if isinstance(rows, str | os.PathLike):
            rows = Path(rows).expanduser()
        elif isinstance(rows, Tensor):
            rows = rows.detach().cpu()
        keep = [keep] if isinstance(keep, str) else list(keep)
        inputs, answered, kept = prepare_rows(rows, self._schema, self._settings(reading), keep)
        columns = ["prediction", *(f"probability_{name}" for name in self._schema.classes or ())]
        values = np.full((len(answered), len(columns)), np.nan)
        if answered.any():
            values[answered] = np.concatenate([self._answer(batch) for batch in self._batches(inputs)])
        is_bad = answered & ~np.isfinite(values).all(1)
        if is_bad.any():
            row = is_bad.argmax() + 1
            raise InputError(f"the model's output for row {row} is not finite. Look for a huge value in that row")
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        table = pd.DataFrame(values, index, columns)
        if self.classes:
            places = np.nan_to_num(values[:, 0], nan=-1).astype(int)
            table["prediction"] = pd.array(self.classes).take(places, allow_fill=True)
        for place, (name, cells) in enumerate(kept.items()):
            if name in columns:
                raise InputError(f"the column {name!r} cannot be kept, as the answers have one of that name. Rename it")
            table.insert(place, name, cells)
        return table

    def _settings(self, reading: Mapping[str, Any]) -> DataSettings:
        if strange := [key for key in reading if key not in READING_KEYS]:
            raise unknown("key for reading rows", strange[0], READING_KEYS)
        saved = {key: self._data[key] for key in READING_KEYS if key in self._data}
        try:
            return DataSettings(source="rows", **saved | dict(reading))
        except ValidationError as error:
            raise explain(error, DataSettings, "data") from None

    def _batches(self, inputs: Any) -> Iterator[Tensor]:
        """Yield the rows of an array or a sparse matrix in batches, of the type and scale that the model knows."""
        row_size = int(np.prod(inputs.shape[1:]))
        batch_size = max(1, min(BATCH_ROWS, BATCH_NUMBERS // row_size))
        for first in range(0, inputs.shape[0], batch_size):
            rows = inputs[first : first + batch_size]
            batch = torch.tensor(rows.copy() if isinstance(rows, np.ndarray) else rows.toarray())
            may_be_tokens = is_plugin(self._data.get("source", "")) and not batch.is_floating_point()
            if not may_be_tokens:
                batch = batch.to(self._dtype)
            if self._schema.pixel_scale:
                scale, shift = self._schema.pixel_scale
                batch = batch * scale + shift
            yield batch

    @torch.no_grad()
    def _answer(self, inputs: Tensor) -> np.ndarray:
        """Return, for each row, the predicted number, or the predicted class's place and all classes' probabilities."""
        try:
            output = self.model(inputs)
            if not self.classes:
                return output.reshape(len(inputs), 1).double().numpy()
            # The loss shows how to read the outputs, whatever the labels are.
            answers = read_answers(self._loss, output, torch.zeros(len(inputs), dtype=torch.int64))
        except Exception as error:
            raise InputError(f"the model gives no one answer a row. {type(error).__name__}: {error}") from error
        if answers is None or answers.classes != len(self.classes):
            raise InputError(
                "the loss does not show how the outputs stand for the classes. Use thinwire.load(RUN).model"
            )
        answers = answers._replace(counted=torch.ones_like(answers.counted))
        return torch.column_stack([answers.predicted(), answers.probabilities()]).numpy()


def _folder_of_code(saved: SavedModel, *names: str | None) -> Path:
    """Find the folder that has the files of a user's model and loss: the experiment file's, or the current one."""
    files = [name.rpartition(":")[0] for name in names if name and is_plugin(name)]
    models = saved.path.resolve().parent
    way = saved.recipe.get("folder") or find_summary(models.parent).get("folder")
    folders = [models / way] if way else []
    for folder in (*folders, Path()):
        if all((folder / file).is_file() for file in files):
            return folder
    raise InputError(f"{saved.path} is built by {' and '.join(files)}. Run this from the experiment file's folder")


def _as_numbers(names: tuple[str, ...]) -> tuple[Any, ...]:
    """Return classes' names as numbers if all are, so that predictions compare equal to a column of labels.

    A code such as 007 stays text.
    """
    with suppress(ValueError):
        numbers = tuple(float(name) if "." in name else int(name) for name in names)
        if tuple(map(str, numbers)) == names:
            return numbers
    return names
