"""The statistics of a schema: what fills a table's gaps, and the mean and deviation that standardise each input.

There are two ways to get them. If each agent has its own training file, they are *pooled* from the facts that the
agents have sent. If all read one file, they are *measured* on its encoded rows. Under `FIRST_RULES` they are measured
on the agents' own files too, and then the sums of each agent's rows travel.

Either way the parts are added in the order of the agents, so the number of processes changes no bit.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.data.agreement.facts import (
    ColumnReports,
    FileFacts,
    Moments,
    facts_by_column,
    moments_of,
    require_room_for_moments,
    training_files,
)
from thinwire.data.rows import Gather, Schema, gather_lists
from thinwire.data.samples import column_key
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import MISSING, OTHER, Spellings
from thinwire.errors import InputError

# Fill


def measure_fill(blocks: Iterable[np.ndarray], schema: Schema, gather: Gather) -> Schema:
    """Add each column's mean over blocks of encoded training rows to the schema."""
    sums_and_counts = []
    for block in blocks:
        is_known = ~np.isnan(block)
        sums_and_counts.append([block.sum(0, where=is_known).tolist(), is_known.sum(0).tolist()])
    sums, counts = np.sum(gather_lists(gather, sums_and_counts), axis=0)
    means = {}
    for name, place in schema.places().items():
        if name in schema.categories:
            continue
        if not counts[place.start]:
            raise InputError(f"no training row has a value in the column {name!r}. List it in data.ignore")
        means[name] = float(sums[place.start] / counts[place.start])
    return _with_fill(schema, means)


def pool_fill(files: list[FileFacts], schema: Schema, settings: DataSettings) -> Schema:
    """Add each column's mean over the agents that have enough values of it to the schema."""
    means = {}
    for name, reports in _undescribed_columns(files, schema).items():
        if name not in schema.categories:
            means[name] = _pooled_mean(name, reports, settings)
    return _with_fill(schema, means)


def _with_fill(schema: Schema, means: dict[str, float]) -> Schema:
    """Record what fills each column: its mean, the middle of its range, or a category. Some text columns have none."""
    fill: dict[str, float | str] = {}
    for name in schema.columns or ():
        if name not in schema.categories:
            fill[name] = schema.dictionary[name].middle if schema.is_described(name) else means[name]
        elif schema.is_described(name) or MISSING in schema.categories[name]:
            fill[name] = MISSING
        elif schema.has_other:
            fill[name] = OTHER
    return replace(schema, fill=fill)


# Scaling


def measure_scaling(blocks: Iterable[Any], schema: Schema, gather: Gather) -> Schema:
    """Add each input's mean and deviation over blocks of encoded training rows to the schema."""
    ours = [moments_of(block) for block in blocks]
    return _with_scaling(schema, *_combine_moments(gather_lists(gather, ours)))


def pool_scaling(files: list[FileFacts], schema: Schema, settings: DataSettings) -> Schema:
    """Add each input's mean and deviation over the agents that have enough values of it to the schema."""
    if schema.columns is not None:
        return _with_scaling(schema, *_pooled_table_moments(files, schema, settings))
    moments = [_at_agreed_indices(file.moments, schema) for file in files if file.moments]
    if not moments:
        raise InputError(
            f"no site has {settings.min_rows} training rows, so none sends the means that data.standardize needs. "
            "Remove that, or lower data.min_rows"
        )
    return _with_scaling(schema, *_combine_moments(moments))


def _with_scaling(schema: Schema, mean: np.ndarray, variance: np.ndarray) -> Schema:
    """Record the scaling of the inputs. Columns that the dictionary describes stay as they are."""
    deviation = np.sqrt(variance)
    varies = deviation > 1e-12 * np.abs(mean)  # a constant varies by round-off alone
    scale = np.where(varies, deviation, 1.0)
    if schema.pixel_scale is not None:
        return replace(schema, pixel_scale=(float(1 / scale[0]), float(-mean[0] / scale[0])))
    mean = mean.copy() if schema.index_base is None else np.zeros_like(mean)  # centring would fill a sparse array
    for name, place in schema.places().items():
        if schema.is_described(name):
            mean[place] = 0.0
            scale[place] = 1.0
    return replace(schema, mean=tuple(mean.tolist()), scale=tuple(scale.tolist()))


def _combine_moments(moments: list[Moments]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of each feature over the rows of all blocks."""
    counts, means, variances = zip(*moments, strict=True)
    require_room_for_moments(width=len(means[0]), blocks=len(moments))
    block_sizes = np.array(counts, np.float64)
    block_means = np.array(means, np.float64)
    block_variances = np.array(variances, np.float64)
    weights = (block_sizes / block_sizes.sum())[:, None]
    mean = (weights * block_means).sum(axis=0)
    variance = (weights * (block_variances + (block_means - mean) ** 2)).sum(axis=0)
    return mean, variance


def _at_agreed_indices(moments: Moments, schema: Schema) -> Moments:
    """Move a LIBSVM file's moments, which go by its own indices, to the model's inputs."""
    if schema.index_base is None:
        return moments
    width = schema.input_shape[0]

    def moved(values: list[float]) -> list[float]:
        kept = values[schema.index_base :][:width]
        return kept + [0.0] * (width - len(kept))

    count, mean, variance = moments
    return count, moved(mean), moved(variance)


# Pooling the facts about a table's columns


def _undescribed_columns(files: list[FileFacts], schema: Schema) -> dict[str, ColumnReports]:
    """Return what the training files say of each column that the dictionary does not describe."""
    reports = {column_key(name): found for name, found in facts_by_column(training_files(files)).items()}
    return {name: reports[column_key(name)] for name in schema.columns or () if not schema.is_described(name)}


def _pooled_table_moments(
    files: list[FileFacts], schema: Schema, settings: DataSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of each input of a table."""
    mean = np.zeros(schema.input_shape)
    variance = np.ones(schema.input_shape)
    places = schema.places()
    for name, reports in _undescribed_columns(files, schema).items():
        place = places[name]
        if name in schema.categories:
            shares = _pooled_shares(schema.categories[name], reports)
            mean[place] = shares
            variance[place] = shares * (1 - shares)
        else:
            pooled_mean = _pooled_mean(name, reports, settings)
            mean[place] = pooled_mean
            variance[place] = _pooled_variance(pooled_mean, reports, settings)
    return mean, variance


def _pooled_mean(name: str, reports: ColumnReports, settings: DataSettings) -> float:
    sent = [(column.count, column.mean) for _, column in reports if column.mean is not None]
    if not sent:
        raise InputError(
            f"no site has {settings.min_rows} training values in the column {name!r}, so none sends their mean. List "
            "the column in data.ignore, give its range in data.dictionary, or lower data.min_rows"
        )
    total = sum(count for count, _ in sent)
    return sum(count / total * mean for count, mean in sent)


def _pooled_variance(mean: float, reports: ColumnReports, settings: DataSettings) -> float:
    """Return the variance once the gaps are filled. A filled value lies at the mean, so it counts but adds nothing."""
    squares = 0.0
    rows = 0
    for file, column in reports:
        if column.mean is not None and column.variance is not None:
            offset = column.mean - mean
            squares += column.count * (column.variance + offset * offset)
        rows += file.training_rows if settings.missing == "fill" else column.count
    return squares / rows


def _pooled_shares(categories: tuple[str, ...], reports: ColumnReports) -> np.ndarray:
    """Return each category's share of the rows that the agents have counted."""
    spellings = Spellings(categories)
    totals = dict.fromkeys(categories, 0)
    for file, column in reports:
        counts = {MISSING: file.training_rows} if column.is_blank else column.counts
        for text, count in counts.items():
            if (category := spellings.find(text)) is not None:
                totals[category] += count
    return np.array(list(totals.values())) / max(1, sum(totals.values()))
