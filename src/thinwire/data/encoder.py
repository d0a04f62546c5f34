"""The `Encoder`, which turns samples into a model's inputs and targets, in training and in `predict`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from thinwire.data.agreement.exchange import SharedFacts, from_shared_facts
from thinwire.data.agreement.schema import agree_on_schema
from thinwire.data.labels import encode_labels
from thinwire.data.notes import note_own
from thinwire.data.rows import Gather, Schema
from thinwire.data.samples import Categories, Samples, column_key
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import MISSING, OTHER, Spellings, are_gaps
from thinwire.data.statistics import measure_fill, measure_scaling, pool_fill, pool_scaling
from thinwire.data.tables.threads import in_threads, release_memory
from thinwire.errors import InputError
from thinwire.memory import require_memory

_ROWS_AT_ONCE = 4096  # so that the rows stay in the processor's cache while their columns are written
_NO_INPUT = -1  # the position of a gap in a column whose categories the dictionary lists


@dataclass(frozen=True)
class Encoder:
    """Turns samples into a model's inputs and targets. All that it has learnt is in its `schema`.

    Training fits it in two steps: `fit` settles the inputs and the classes, and `pool_statistics` or
    `measure_statistics` adds the fill and the scaling. `predict` builds it from a saved schema.

    It is applied in two steps as well, because statistics may have to be measured in between: `encode_inputs` makes an
    array, and `fill_and_scale` finishes that.
    """

    schema: Schema
    settings: DataSettings
    is_warm_start: bool = False  # whether the schema is a saved model's, whose scaling must stay

    # Fitting

    @classmethod
    def fit(cls, facts: SharedFacts, own: Samples, settings: DataSettings, saved: Schema | None) -> Self:
        """Settle the inputs and the classes from everyone's facts. `own` is any file of this process."""
        return cls(agree_on_schema(facts, own, settings, saved), settings, is_warm_start=saved is not None)

    def pool_statistics(self, facts: SharedFacts) -> Self:
        """Add the fill and the scaling that follow from the facts about the agents' own training files."""
        schema = self.schema
        with from_shared_facts():
            if self._needs_fill:
                schema = pool_fill(facts.files, schema, self.settings)
            if self._needs_scaling:
                schema = pool_scaling(facts.files, schema, self.settings)
        return replace(self, schema=schema)

    def measure_statistics(self, inputs: Any, groups: list[np.ndarray], gather: Gather) -> Self:
        """Add the fill and the scaling of encoded inputs, whose gaps this may fill in place.

        `groups` are the numbers of the training rows. Each group is summed apart, and `gather` pools the sums.
        """
        encoder = self
        if self._needs_fill:
            blocks = (inputs if len(rows) == len(inputs) else inputs[rows] for rows in groups)
            encoder = replace(encoder, schema=measure_fill(blocks, encoder.schema, gather))
        if self._needs_scaling:
            encoder._fill(inputs)
            blocks = (inputs[rows] for rows in groups)
            encoder = replace(encoder, schema=measure_scaling(blocks, encoder.schema, gather))
        return encoder

    @property
    def _needs_fill(self) -> bool:
        return self.settings.missing == "fill" and not self.schema.fill

    @property
    def _needs_scaling(self) -> bool:
        return self.settings.standardize and not self.is_warm_start

    # Applying

    def encode_labels(self, samples: Samples) -> np.ndarray:
        """Return each label's position among the classes, or for regression the labels themselves."""
        return encode_labels(samples, self.schema.classes, are_stated=bool(self.settings.classes))

    def encode_inputs(self, samples: Samples) -> Any:
        """Return the inputs as a dense or sparse array. A gap among numbers is NaN, unless its column has a range."""
        if self.schema.index_base is not None:
            return _shift_indices(samples, self.schema.index_base, self.schema.input_shape[0])
        if self.schema.columns is not None:
            return self._encode_table(samples)
        return samples.inputs

    def fill_and_scale(self, inputs: Any) -> Any:
        """Fill the gaps of encoded inputs in place, and return them standardised, as far as the schema says to."""
        self._fill(inputs)
        schema = self.schema
        if schema.scale is None:
            return inputs
        mean = np.reshape(schema.mean or (), schema.input_shape)
        scale = np.reshape(schema.scale, schema.input_shape)
        if isinstance(inputs, np.ndarray):
            return ((inputs - mean) / scale).astype(inputs.dtype, copy=False)
        scaled = inputs.copy()  # sparse inputs are not centred
        scaled.data /= scale[scaled.indices]
        return scaled

    def _fill(self, inputs: Any) -> None:
        schema = self.schema
        if self.settings.missing != "fill" or not schema.fill:
            return
        means = np.zeros(schema.input_shape)
        for name, place in schema.places().items():
            if name not in schema.categories:
                means[place] = schema.fill[name]
        np.copyto(inputs, means, where=np.isnan(inputs))

    def _encode_table(self, samples: Samples) -> np.ndarray:
        """Give each column of numbers one input, and each column of text one input for each category."""
        width = self.schema.input_shape[0]
        what = f"{samples.origin}, as {len(samples):,} rows of {width:,} inputs,"
        require_memory(16 * len(samples) * width, what, "List text columns with many values in data.ignore")
        columns = {column_key(name): column for name, column in samples.inputs.items()}
        # The key in both is the position of the column's first input.
        numbers = {}
        category_positions = {}
        for name, place in self.schema.places().items():
            column = columns[column_key(name)]
            if name in self.schema.categories:
                category_positions[place.start] = self._category_positions(column, name, samples)
            elif isinstance(column, Categories):
                numbers[place.start] = self._text_as_gaps(column, name, samples)
            else:
                numbers[place.start] = self._scale_to_range(column, name, samples)
        release_memory()
        inputs = np.zeros((len(samples), width))

        def write_block(first_row: int) -> None:
            rows = slice(first_row, first_row + _ROWS_AT_ONCE)
            block = inputs[rows]
            for first_input, all_positions in category_positions.items():
                positions = all_positions[rows]
                with_input = np.flatnonzero(positions != _NO_INPUT)
                block[with_input, first_input + positions[with_input]] = 1
            for first_input, values in numbers.items():
                block[:, first_input] = values[rows]

        in_threads(write_block, range(0, len(samples), _ROWS_AT_ONCE))
        return inputs

    def _category_positions(self, column: np.ndarray | Categories, name: str, samples: Samples) -> np.ndarray:
        """Return each row's position among the column's categories."""
        if not isinstance(column, Categories):  # this file has no value in the column
            column = Categories([MISSING], np.zeros(len(samples), np.int64))
        known = self.schema.categories[name]
        position_of = {category: position for position, category in enumerate(known)}
        spellings = Spellings(known)
        positions = []
        unnamed_codes = []
        for code, text in enumerate(column.names):
            if (category := spellings.find(text)) is not None:
                positions.append(position_of[category])
            elif self.schema.is_described(name):  # the reader has refused all but gaps
                positions.append(_NO_INPUT)
            elif self.schema.has_other:
                positions.append(position_of[OTHER])
                unnamed_codes.append(code)
            else:
                raise InputError(
                    f"{samples.where(column.first_row(code), name)}: the model has no input for {text!r}, "
                    "as it began without that category. Change those rows, or train a new model"
                )
        if count := int(np.isin(column.codes, unnamed_codes).sum()):
            note_own(
                f"{samples.origin}, column {name!r}: {count:,} of {len(samples):,} rows have a value that no site "
                f"named, and count as {OTHER}"
            )
        return np.array(positions, np.int64)[column.codes]

    def _scale_to_range(self, values: np.ndarray, name: str, samples: Samples) -> np.ndarray:
        """Clip a column to its range in the dictionary, if it has one, and scale that to [-1, 1]. A gap becomes 0."""
        entry = self.schema.dictionary.get(name)
        if entry is None or entry.range is None:
            return values
        lowest, highest = entry.range
        if outside := int(((values < lowest) | (values > highest)).sum()):
            note_own(
                f"{samples.origin}, column {name!r}: {outside:,} of {len(samples):,} values lie outside the range "
                f"{lowest:g} to {highest:g}, and are clipped"
            )
        scaled = (values.clip(lowest, highest) - entry.middle) / ((highest - lowest) / 2)
        return np.nan_to_num(scaled, nan=0.0)

    def _text_as_gaps(self, column: Categories, name: str, samples: Samples) -> np.ndarray:
        """Read text such as "None" or a dash as gaps, now that other files have shown that the column holds numbers."""
        for code, text in enumerate(column.names):
            if not are_gaps([text]):
                raise InputError(
                    f"{samples.where(column.first_row(code), name)}: {text!r} is text, but other files "
                    "have numbers there. Correct it, or list the column in data.text_columns"
                )
        if self.settings.missing != "fill":
            raise InputError(
                f"{samples.origin}, column {name!r}: every value is missing, where other files have numbers. Set "
                'data.missing = "fill", or list the column in data.ignore'
            )
        return np.full(len(samples), np.nan)


def _shift_indices(samples: Samples, base: int, width: int) -> Any:
    """Renumber a LIBSVM file's features, so that the index `base` becomes the first of `width` inputs."""
    from scipy.sparse import csr_array

    inputs = samples.inputs
    indices = inputs.indices - base
    outside = np.flatnonzero((indices < 0) | (indices >= width))
    if len(outside):
        row = int(np.searchsorted(inputs.indptr, outside[0], side="right")) - 1
        index = inputs.indices[outside[0]]
        remedy = "Set data.index_base = 0" if index < base else "Raise data.features, or remove it"
        raise InputError(f"{samples.where(row)}: index {index} is outside {base} to {width - 1 + base}. {remedy}")
    return csr_array((inputs.data, indices, inputs.indptr), shape=(len(samples), width))
