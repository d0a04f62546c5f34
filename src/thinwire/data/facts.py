"""All that a site tells the others about its files.

The facts are worked out before anything is sent, and they travel in one message. So a site can be shown what it would
send, and what is not in `FileFacts` stays at home. Each process then derives the same `Schema` from everyone's facts.
"""

from collections import Counter
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from thinwire.data.dictionary import entries_for
from thinwire.data.files import DataFile
from thinwire.data.labels import class_names, count_classes, may_be_measurements, require_repeated_labels
from thinwire.data.notes import note_own
from thinwire.data.rows import FIRST_RULES
from thinwire.data.samples import Categories, column_key
from thinwire.data.scaling import Moments, moments_of
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import MISSING, OTHER, are_gaps, spelling_key
from thinwire.errors import InputError

TABLE = "a table"
LIBSVM = "LIBSVM rows"
OUTLIER_FACTOR = 10
"""By how much a few values may raise a column's deviation."""


class ColumnFacts(BaseModel):
    """One input column of a table. If the dictionary describes it, there is nothing but its name."""

    name: str
    # For text, the values that enough rows have. It is None for numbers.
    categories: list[str] | None = None
    is_blank: bool = False
    # For standardising text, the training rows of each category.
    counts: dict[str, int] = {}
    # For filling and standardising numbers, these are of the training rows' values.
    count: int = 0
    mean: float | None = None
    variance: float | None = None
    # For comparing units: the mean to three digits, if it lies over two deviations from zero.
    size: float | None = None


class FileFacts(BaseModel):
    """One training or test file."""

    origin: str = Field(default="", exclude=True)  # for messages; the receiver works it out from the settings
    agent: int | None = None  # whose file it is, unless all read it
    site: str | None = None
    is_test: bool = False
    form: str
    training_rows: int = 0
    holds_out: bool = False
    # Tables
    label: str | None = None
    columns: list[ColumnFacts] = []
    lacks: list[str] = []  # the columns that the settings name and the file does not have
    # LIBSVM files
    largest_index: int = 0
    has_index_zero: bool = False
    # Arrays and LIBSVM files, for standardising
    moments: Moments | None = None
    # Labels
    classes: list[str] = []
    rows_with_number_labels: int = 0
    label_spellings: dict[str, float] = {}
    label_map_keys: list[str] = []

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


def describe_file(file: DataFile, settings: DataSettings, rules: int, is_warm_start: bool) -> FileFacts:
    """The facts about one file. It is refused here if they would give its rows away."""
    inputs = file.samples.inputs
    # Only a site's own training rows are summed up here. Where all read one file, no sums need to travel.
    rows = None if rules == FIRST_RULES else file.training_rows
    wants_scaling = rows is not None and settings.standardize and not is_warm_start
    if isinstance(inputs, dict):
        facts = FileFacts(form=TABLE, label=file.samples.label, lacks=list(file.samples.lacks))
        facts.columns = _describe_columns(file, settings, rules, rows, wants_scaling)
    elif isinstance(inputs, np.ndarray):
        kind = "bytes" if inputs.dtype == np.uint8 else "numbers"
        facts = FileFacts(form=f"arrays of {kind} with shape {inputs.shape[1:]}")
    else:
        facts = FileFacts(form=LIBSVM)
        facts.largest_index = int(inputs.indices.max(initial=0))
        facts.has_index_zero = bool(0 in inputs.indices)
    if wants_scaling and facts.form != TABLE and rows is not None and len(rows) >= file.min_rows:
        facts.moments = moments_of(inputs[rows])
    facts.origin = file.samples.origin
    facts.agent = file.agent
    facts.site = file.site
    facts.is_test = file.is_test
    if file.training_rows is not None:
        facts.training_rows = len(file.training_rows)
        facts.holds_out = facts.training_rows < len(file.samples)
    _describe_labels(facts, file, settings)
    return facts


def _describe_labels(facts: FileFacts, file: DataFile, settings: DataSettings) -> None:
    if settings.classes:
        return
    facts.label_map_keys = list(file.samples.label_map_keys)
    if settings.task != "classification":
        return
    if not file.is_test:
        facts.classes = class_names(file.samples)
        if may_be_measurements(file.samples):
            facts.rows_with_number_labels = len(file.samples)
    if file.min_rows > 1:
        require_repeated_labels(file.samples)
        if not file.is_test:
            _note_rare_classes(file)
    facts.label_spellings = dict(sorted(file.samples.codes.items()))


def _note_rare_classes(file: DataFile) -> None:
    """Class names travel however few rows they have, as a rare outcome may be the very one to predict."""
    counts = count_classes(file.samples.labels)
    if rare := sorted(name for name, count in counts.items() if count < file.min_rows):
        note_own(
            f"{file.samples.origin}: fewer than {file.min_rows} rows have the class {rare[0]!r}, and the other sites "
            "learn its name. To send no names, state the classes in data.classes"
        )


def _describe_columns(
    file: DataFile, settings: DataSettings, rules: int, rows: np.ndarray | None, wants_scaling: bool
) -> list[ColumnFacts]:
    entries = entries_for(file.samples.inputs, settings.dictionary)
    columns = []
    for name, cells in file.samples.inputs.items():
        column = ColumnFacts(name=name)
        columns.append(column)
        if name in entries and entries[name].is_complete:
            continue
        if isinstance(cells, Categories) and rules == FIRST_RULES:
            column.categories = sorted(cells.names)
        elif isinstance(cells, Categories):
            column.categories = _named_categories(name, cells, file)
            if wants_scaling and rows is not None:
                column.counts = _category_counts(Categories(cells.names, cells.codes[rows]), column, file.min_rows)
        elif np.isnan(cells).all():
            column.is_blank = True
        elif rows is not None:
            if wants_scaling:
                _require_no_outliers(name, cells[rows], file)
            _add_statistics(column, cells[rows], file.min_rows, settings.missing == "fill", wants_scaling)
    return columns


def _count_values(cells: Categories) -> Counter[str]:
    """The number of rows with each value, under its commonest spelling."""
    counts = np.bincount(cells.codes, minlength=len(cells.names)).tolist()
    spellings: dict[str, str] = {}
    totals = Counter[str]()
    for text, count in sorted(zip(cells.names, counts, strict=True), key=lambda pair: (-pair[1], pair[0])):
        totals[spellings.setdefault(spelling_key(text), text)] += count
    return totals


def _named_categories(name: str, cells: Categories, file: DataFile) -> list[str]:
    """The values that enough rows have. A column that is mostly other values is refused as an identifier."""
    counts = _count_values(cells)
    rare_rows = sum(count for text, count in counts.items() if count < file.min_rows and not are_gaps([text]))
    if not file.is_test and rare_rows > len(cells.codes) / 2:
        raise InputError(
            f"{file.samples.origin}, column {name!r}: {rare_rows:,} of {len(cells.codes):,} rows have a value that "
            f"fewer than {file.min_rows} rows have, so the column may identify people. List it in data.ignore, list "
            f"its categories in data.dictionary, or lower data.min_rows"
        )
    return sorted(text for text, count in counts.items() if count >= file.min_rows)


def _category_counts(cells: Categories, column: ColumnFacts, min_rows: int) -> dict[str, int]:
    """The rows of each category, of which none is below `min_rows`.

    Fewer rows than that are counted with the commonest category. If they were left out, the total would reveal them.
    """
    named = {spelling_key(text): text for text in column.categories or ()}
    counts = Counter[str]()
    for text, count in _count_values(cells).items():
        counts[named.get(spelling_key(text), OTHER)] += count
    common = {text: count for text, count in sorted(counts.items()) if count >= min_rows}
    if common:
        commonest = max(common, key=common.__getitem__)
        common[commonest] += counts.total() - sum(common.values())
    return common


def _require_no_outliers(name: str, cells: np.ndarray, file: DataFile) -> None:
    """Refuse a column whose variance rests on fewer than `min_rows` values, such as 99999 for a gap.

    That variance would give those values away, and scaling by it would flatten the column at every site.
    """
    values = cells[~np.isnan(cells)]
    few = file.min_rows - 1
    if not few or len(values) < 4 * file.min_rows:
        return
    nearest_first = values[np.argsort(np.abs(values - np.median(values)))]
    usual_deviation = nearest_first[:-few].std()
    if 0 < OUTLIER_FACTOR * usual_deviation < values.std():
        raise InputError(
            f"{file.samples.origin}, column {name!r}: a few values, such as {nearest_first[-1]:g}, lie so far from the "
            "rest that standardising would flatten this column at every site. Correct them, or in data.dictionary list "
            "them as missing, or give the column a range"
        )


def _add_statistics(
    column: ColumnFacts, cells: np.ndarray, min_rows: int, wants_fill: bool, wants_scaling: bool
) -> None:
    values = cells[~np.isnan(cells)]
    if len(values) < min_rows:
        return
    mean = float(values.mean())
    variance = float(values.var())
    if len(values) > 1 and abs(mean) > 2 * variance**0.5:
        column.size = float(f"{mean:.3g}")
    if wants_fill or wants_scaling:
        column.count = len(values)
        column.mean = mean
    if wants_scaling:
        column.variance = variance


def facts_by_column(files: list[FileFacts]) -> dict[str, list[tuple[FileFacts, ColumnFacts]]]:
    """What each file says of each column, under the name that the first file has for it."""
    names: dict[str, str] = {}
    found: dict[str, list[tuple[FileFacts, ColumnFacts]]] = {}
    for file in files:
        for column in file.columns:
            name = names.setdefault(column_key(column.name), column.name)
            found.setdefault(name, []).append((file, column))
    return found


def values_of(column: ColumnFacts) -> list[str]:
    """The categories that are values, which none are if all could stand for gaps."""
    categories = column.categories or []
    return [] if are_gaps(categories) else [text for text in categories if text != MISSING]
