"""What a site tells the others about its files.

The facts are worked out before anything is sent, and they travel in one message. So a site can be shown what it would
send. Each process then derives the same `Schema` from everyone's facts.

Beside `FileFacts`, a site may send its number of training rows, a checksum of the labels of a file that all read, and
for balanced class weights its rows of each class. A `Dataset` sends a `torch_datasets.Summary` instead.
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
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import MISSING, OTHER, are_gaps, spelling_key
from thinwire.errors import InputError
from thinwire.memory import require_memory

TABLE = "a table"
LIBSVM = "LIBSVM rows"
_OUTLIER_FACTOR = 10  # by how much a few values may raise a column's deviation
_MOST_EVEN_CATEGORIES = 15  # more, with no common one among them, look like people who each have several rows
_COMMON_SHARE = 0.2

Moments = tuple[int, list[float], list[float]]
"""The number of rows, and the mean and the variance of each feature."""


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

    def values(self) -> list[str]:
        """Return the categories other than `MISSING`, or an empty list if every one could stand for a gap."""
        categories = self.categories or []
        if are_gaps(categories):
            return []
        return [text for text in categories if text != MISSING]


class FileFacts(BaseModel):
    """One training or test file."""

    origin: str = Field(default="", exclude=True)  # for messages; the receiver works it out from the settings
    agent: int | None = None  # whose file it is, unless all read it
    site: str | None = None
    is_test: bool = False
    form: str  # `TABLE`, `LIBSVM`, or the type and shape of arrays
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
        """Return the facts as they are sent. Those that have their default value are left out."""
        return self.model_dump(exclude_defaults=True)


ColumnReports = list[tuple[FileFacts, ColumnFacts]]
"""What each file says of one column."""


def facts_by_column(files: list[FileFacts]) -> dict[str, ColumnReports]:
    """Group the files' facts by column, under the name that the first file has for it."""
    first_names: dict[str, str] = {}
    reports: dict[str, ColumnReports] = {}
    for file in files:
        for column in file.columns:
            name = first_names.setdefault(column_key(column.name), column.name)
            reports.setdefault(name, []).append((file, column))
    return reports


def training_files(files: list[FileFacts]) -> list[FileFacts]:
    return [file for file in files if not file.is_test]


def describe_file(file: DataFile, settings: DataSettings, rules: int, is_warm_start: bool) -> FileFacts:
    """Work out the facts about one file. It is refused here if they would give its rows away."""
    samples = file.samples
    inputs = samples.inputs
    # Statistics are only of an agent's own training rows. Where all read one file, none need to travel.
    measured_rows = None if rules == FIRST_RULES else file.training_rows
    wants_scaling = settings.standardize and not is_warm_start

    if isinstance(inputs, dict):
        facts = FileFacts(form=TABLE, label=samples.label, lacks=list(samples.lacks))
        facts.columns = _describe_columns(file, settings, rules, measured_rows, wants_scaling)
    else:
        facts = _describe_array(inputs, settings)
        if wants_scaling and measured_rows is not None and len(measured_rows) >= file.min_rows:
            facts.moments = moments_of(inputs[measured_rows])
    facts.origin = samples.origin
    facts.agent = file.agent
    facts.site = file.site
    facts.is_test = file.is_test
    facts.training_rows = file.training_count
    facts.holds_out = file.held_count > 0
    _add_label_facts(facts, file, settings)
    return facts


# Arrays and LIBSVM files


def _describe_array(inputs: Any, settings: DataSettings) -> FileFacts:
    if isinstance(inputs, np.ndarray):
        kind = "bytes" if inputs.dtype == np.uint8 else "numbers"
        return FileFacts(form=f"arrays of {kind} with shape {inputs.shape[1:]}")
    if settings.is_private and settings.features and settings.index_base is not None:
        return FileFacts(form=LIBSVM)
    largest_index = int(inputs.indices.max(initial=0))
    return FileFacts(form=LIBSVM, largest_index=largest_index, has_index_zero=bool(0 in inputs.indices))


def moments_of(inputs: Any) -> Moments:
    """Measure the moments of a dense or sparse array. All pixels of images count as one feature."""
    require_room_for_moments(width=int(np.prod(inputs.shape[1:])), blocks=1)
    if not isinstance(inputs, np.ndarray):
        from sklearn.utils.sparsefuncs import mean_variance_axis

        mean, variance = mean_variance_axis(inputs, axis=0)
    elif inputs.dtype == np.uint8:
        pieces = np.array_split(inputs.ravel(), inputs.size // 2**20 + 1)  # as bincount makes a wider copy of each
        shares = sum(np.bincount(piece, minlength=256) for piece in pieces) / inputs.size
        shades = np.arange(256)
        mean = np.array([(shares * shades).sum()])
        variance = np.array([(shares * (shades - mean) ** 2).sum()])
    else:
        mean = inputs.mean(axis=0, dtype=np.float64)
        variance = inputs.var(axis=0, dtype=np.float64)
    return inputs.shape[0], mean.ravel().tolist(), variance.ravel().tolist()


def require_room_for_moments(width: int, blocks: int) -> None:
    """Refuse to standardise so many features that their moments would not fit in memory."""
    require_memory(200 * width * blocks, f"standardising {width:,} features", "Remove data.standardize")


# Labels


def _add_label_facts(facts: FileFacts, file: DataFile, settings: DataSettings) -> None:
    if settings.classes:
        return
    samples = file.samples
    # Under privacy a site claims all keys, as one row may decide which of them it has.
    facts.label_map_keys = list(settings.label_map if settings.is_private else samples.label_map_keys)
    if settings.task != "classification":
        return
    if not file.is_test:
        facts.classes = class_names(samples)
        if may_be_measurements(samples):
            facts.rows_with_number_labels = len(samples)
    if file.min_rows > 1:
        require_repeated_labels(samples)
        if not file.is_test:
            _note_rare_classes(file)
    facts.label_spellings = dict(sorted(samples.label_spellings.items()))


def _note_rare_classes(file: DataFile) -> None:
    """Warn that the name of a rare class is sent. It must be, as a rare outcome may be the very one to predict."""
    counts = count_classes(file.samples.labels)
    if rare := sorted(name for name, count in counts.items() if count < file.min_rows):
        note_own(
            f"{file.samples.origin}: fewer than {file.min_rows} rows have the class {rare[0]!r}, and the other sites "
            "learn its name. To send no names, state the classes in data.classes"
        )


# The columns of a table


def _describe_columns(
    file: DataFile, settings: DataSettings, rules: int, measured_rows: np.ndarray | None, wants_scaling: bool
) -> list[ColumnFacts]:
    entries = entries_for(file.samples.inputs, settings.dictionary)

    def describe_text(name: str, cells: Categories) -> ColumnFacts:
        if rules == FIRST_RULES:
            return ColumnFacts(name=name, categories=sorted(cells.names))
        categories = _common_categories(name, cells, file)
        if file.min_rows > 1 and column_key(name) not in map(column_key, settings.text_columns):
            _require_no_people(name, cells, categories, file)
        column = ColumnFacts(name=name, categories=categories)
        if wants_scaling and measured_rows is not None:
            column.counts = _category_counts(cells[measured_rows], categories, file.min_rows)
        return column

    def describe_numbers(name: str, cells: np.ndarray) -> ColumnFacts:
        column = ColumnFacts(name=name, is_blank=bool(np.isnan(cells).all()))
        if column.is_blank or measured_rows is None:
            return column
        values = cells[measured_rows]
        values = values[~np.isnan(values)]
        if wants_scaling:
            _require_no_outliers(name, values, file)
        if len(values) >= file.min_rows:
            _add_statistics(column, values, settings.missing == "fill", wants_scaling)
        return column

    columns = []
    for name, cells in file.samples.inputs.items():
        if name in entries and entries[name].is_complete:
            columns.append(ColumnFacts(name=name))
        elif isinstance(cells, Categories):
            columns.append(describe_text(name, cells))
        else:
            columns.append(describe_numbers(name, cells))
    return columns


def _count_values(cells: Categories) -> Counter[str]:
    """Count the rows with each value, under its commonest spelling."""
    counts = dict(zip(cells.names, np.bincount(cells.codes, minlength=len(cells.names)).tolist(), strict=True))
    commonest_first = sorted(counts, key=lambda text: (-counts[text], text))
    chosen_spellings: dict[str, str] = {}
    totals = Counter[str]()
    for text in commonest_first:
        spelling = chosen_spellings.setdefault(spelling_key(text), text)
        totals[spelling] += counts[text]
    return totals


def _common_categories(name: str, cells: Categories, file: DataFile) -> list[str]:
    """Return the values that enough rows have. A column that is mostly other values is refused as an identifier."""
    counts = _count_values(cells)
    rare_rows = sum(count for text, count in counts.items() if count < file.min_rows and not are_gaps([text]))
    if not file.is_test and rare_rows > len(cells.codes) / 2:
        raise InputError(
            f"{file.samples.origin}, column {name!r}: {rare_rows:,} of {len(cells.codes):,} rows have a value that "
            f"fewer than {file.min_rows} rows have, so the column may identify people. List it in data.ignore, list "
            "its categories in data.dictionary, or lower data.min_rows"
        )
    return sorted(text for text, count in counts.items() if count >= file.min_rows)


def _require_no_people(name: str, cells: Categories, categories: list[str], file: DataFile) -> None:
    """Refuse a column of many values, of which none is common. `min_rows` hides no patient who has many visits."""
    counts = [count for text, count in _count_values(cells).items() if not are_gaps([text])]
    if len(categories) > _MOST_EVEN_CATEGORIES and max(counts, default=0) < _COMMON_SHARE * sum(counts):
        raise InputError(
            f"{file.samples.origin}, column {name!r}: the other sites would learn {len(categories):,} of its values, "
            "and as none of them is common, they may identify people who have several rows. List it in data.ignore. "
            "If its values may be known, list it in data.text_columns"
        )


def _category_counts(cells: Categories, categories: list[str], min_rows: int) -> dict[str, int]:
    """Count the rows of each category, so that no count is below `min_rows`.

    Fewer rows than that are counted with the commonest category. If they were left out, the total would reveal them.
    """
    named = {spelling_key(text): text for text in categories}
    counts = Counter[str]()
    for text, count in _count_values(cells).items():
        counts[named.get(spelling_key(text), OTHER)] += count
    common = {text: count for text, count in sorted(counts.items()) if count >= min_rows}
    if common:
        commonest = max(common, key=lambda text: common[text])
        common[commonest] += counts.total() - sum(common.values())
    return common


def _require_no_outliers(name: str, values: np.ndarray, file: DataFile) -> None:
    """Refuse a column whose variance rests on fewer than `min_rows` values, such as 99999 for a gap.

    That variance would give those values away, and scaling by it would flatten the column at every site.
    """
    few = file.min_rows - 1
    if not few or len(values) < 4 * file.min_rows:
        return
    distances = np.abs(values - np.median(values))
    nearest_first = values[np.argsort(distances)]
    usual_deviation = nearest_first[:-few].std()
    if 0 < _OUTLIER_FACTOR * usual_deviation < values.std():
        raise InputError(
            f"{file.samples.origin}, column {name!r}: a few values, such as {nearest_first[-1]:g}, lie so far from the "
            "rest that standardising would flatten this column at every site. Correct them, or in data.dictionary list "
            "them as missing, or give the column a range"
        )


def _add_statistics(column: ColumnFacts, values: np.ndarray, wants_fill: bool, wants_scaling: bool) -> None:
    """Add those statistics of a column of numbers that the run needs, and no others."""
    mean = float(values.mean())
    variance = float(values.var())
    if len(values) > 1 and abs(mean) > 2 * variance**0.5:
        column.size = float(f"{mean:.3g}")
    if wants_fill or wants_scaling:
        column.count = len(values)
        column.mean = mean
    if wants_scaling:
        column.variance = variance
