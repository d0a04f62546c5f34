"""The fill and the scaling that follow from the facts about the sites' own training files.

Files are taken in the order of their agents, so the number of processes changes no bit.
"""

import numpy as np

from thinwire.data.facts import ColumnFacts, FileFacts, facts_by_column
from thinwire.data.filling import with_fill
from thinwire.data.rows import Schema
from thinwire.data.samples import column_key
from thinwire.data.scaling import Moments, pool_moments, with_scaling
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import MISSING, Spellings
from thinwire.errors import InputError

Reports = list[tuple[FileFacts, ColumnFacts]]


def pool_fill(files: list[FileFacts], schema: Schema, settings: DataSettings) -> Schema:
    """The schema with each column's mean over the sites that have enough values of it."""
    means = {
        name: _pooled_mean(name, reports, settings)
        for name, reports in _open_columns(files, schema).items()
        if name not in schema.categories
    }
    return with_fill(schema, means)


def pool_scaling(files: list[FileFacts], schema: Schema, settings: DataSettings) -> Schema:
    """The schema with each input's mean and deviation over the sites that have enough values of it."""
    if schema.columns is None:
        moments = [_at_agreed_indices(file.moments, schema) for file in files if file.moments]
        if not moments:
            raise InputError(
                f"no site has {settings.min_rows} training rows, so none sends the means that data.standardize needs. "
                "Remove that, or lower data.min_rows"
            )
        return pool_moments(moments, schema)

    mean = np.zeros(schema.input_shape)
    variance = np.ones(schema.input_shape)
    places = schema.places()
    for name, reports in _open_columns(files, schema).items():
        if name in schema.categories:
            shares = _pooled_shares(schema.categories[name], reports)
            mean[places[name]] = shares
            variance[places[name]] = shares * (1 - shares)
        else:
            pooled_mean = _pooled_mean(name, reports, settings)
            mean[places[name]] = pooled_mean
            variance[places[name]] = _pooled_variance(pooled_mean, reports, settings)
    return with_scaling(schema, mean, variance)


def _open_columns(files: list[FileFacts], schema: Schema) -> dict[str, Reports]:
    """What the training files say of each column that the dictionary does not describe."""
    training = [file for file in files if not file.is_test]
    reports = {column_key(name): found for name, found in facts_by_column(training).items()}
    return {name: reports[column_key(name)] for name in schema.columns or () if not schema.is_described(name)}


def _pooled_mean(name: str, reports: Reports, settings: DataSettings) -> float:
    sent = [(column.count, column.mean) for _, column in reports if column.mean is not None]
    if not sent:
        raise InputError(
            f"no site has {settings.min_rows} training values in the column {name!r}, so none sends their mean. List "
            "the column in data.ignore, give its range in data.dictionary, or lower data.min_rows"
        )
    total = sum(count for count, _ in sent)
    return sum(count / total * mean for count, mean in sent)


def _pooled_variance(mean: float, reports: Reports, settings: DataSettings) -> float:
    """The variance once the gaps are filled. A filled value lies at the mean, so it counts but adds nothing."""
    squares = 0.0
    rows = 0
    for file, column in reports:
        if column.mean is not None and column.variance is not None:
            squares += column.count * (column.variance + (column.mean - mean) * (column.mean - mean))
        rows += file.training_rows if settings.missing == "fill" else column.count
    return squares / rows


def _pooled_shares(categories: tuple[str, ...], reports: Reports) -> np.ndarray:
    """Each category's share of the rows that the sites have counted."""
    spellings = Spellings(categories)
    totals = dict.fromkeys(categories, 0)
    for file, column in reports:
        counts = {MISSING: file.training_rows} if column.is_blank else column.counts
        for text, count in counts.items():
            if (category := spellings.find(text)) is not None:
                totals[category] += count
    return np.array(list(totals.values())) / max(1, sum(totals.values()))


def _at_agreed_indices(moments: Moments, schema: Schema) -> Moments:
    """A LIBSVM file's moments, which go by its own indices, moved to the model's inputs."""
    if schema.index_base is None:
        return moments
    width = schema.input_shape[0]

    def moved(values: list[float]) -> list[float]:
        kept = values[schema.index_base :][:width]
        return kept + [0.0] * (width - len(kept))

    count, mean, variance = moments
    return count, moved(mean), moved(variance)
