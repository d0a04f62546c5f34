"""Turning a table into samples to train or test on. Every cell becomes a value, is a counted gap, or is refused."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.dictionary import Entry, entries_for
from thinwire.data.labels import NumberLabel, require_distinct_numbers
from thinwire.data.private import require_described_columns
from thinwire.data.samples import Categories, Samples, first_rows
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import MISSING, require_one_spelling
from thinwire.data.tables.cells import CellReader, Column, Kind, is_text
from thinwire.data.tables.numbers import without_style
from thinwire.data.tables.table import Table, first_true, label_names, missing_label
from thinwire.errors import InputError, unknown


@dataclass(frozen=True)
class _Roles:
    """The part that each column plays, under the table's own names."""

    label: str
    agent_column: str | None  # the one that `data.site` names
    kinds: dict[str, Kind]  # of all columns that are not ignored
    entries: dict[str, Entry]
    lacks: tuple[str, ...]  # the columns that the settings name and the table does not have

    def is_input(self, name: str) -> bool:
        return name not in (self.label, self.agent_column)


def training_samples(table: Table, settings: DataSettings, for_test: bool) -> Samples:
    """Read a table's inputs, labels and agent column. A test file need not have every column that the settings name."""
    roles = _assign_roles(table, settings, for_test)
    if settings.is_private:
        require_described_columns(filter(roles.is_input, roles.kinds), settings, table.origin)
    reader = CellReader(table, roles.kinds, roles.entries, settings)

    def read(name: str) -> Column:
        column = reader.read(name)
        entry = roles.entries.get(name, Entry())
        if entry.range:
            _require_mostly_within(entry.range, column, name, table)
        if settings.missing == "refuse":
            _require_no_gaps(column, name, entry, reader.table)
        return column

    columns = reader.table.map_columns(read)
    label_spellings = {}
    if settings.task == "classification":
        label_spellings = _spellings_of_number_labels(columns[roles.label], roles.label, table, reader.decimal_mark)
    samples = _collect_samples(replace(table, columns=columns), roles, settings)
    return replace(samples, label_spellings=label_spellings)


def _assign_roles(table: Table, settings: DataSettings, for_test: bool) -> _Roles:
    label = _find_label(table, settings)
    agent_column = table.find(settings.site) if settings.site else None
    if settings.site and agent_column is None and not for_test:
        raise InputError(f"{table.origin}: data.site names an {unknown('column', settings.site, table.columns)}")
    lacks = tuple(name for name in settings.named_columns if table.find(name) is None)
    if lacks and not for_test and not settings.has_own_source:  # of several agents' files, only some may have a column
        key = settings.named_columns[lacks[0]]
        raise InputError(f"{table.origin}: data.{key} names an {unknown('column', lacks[0], table.columns)}")
    entries = entries_for(table.columns, settings.dictionary)
    if label in entries or agent_column in entries:
        name = label if label in entries else agent_column
        raise InputError(
            f"data.dictionary is for inputs, and {name!r} is none. For the labels, use data.classes and data.label_map"
        )

    ignored = {table.find(name) for name in settings.ignore} - {label, agent_column}
    declared_text = {table.find(name) for name in settings.text_columns} | {agent_column}

    def kind_of(name: str) -> Kind:
        entry = entries.get(name)
        if name in declared_text or (entry and entry.categories):
            return Kind.TEXT
        if entry and entry.range:
            return Kind.NUMBERS
        return Kind.UNKNOWN_LABEL if name == label else Kind.UNKNOWN

    kinds = {name: kind_of(name) for name in table.columns if name not in ignored}
    roles = _Roles(label, agent_column, kinds, entries, lacks)
    if not any(map(roles.is_input, kinds)):
        raise InputError(f"{table.origin} has no column of inputs. Check data.ignore, data.label and data.site")
    return roles


def _find_label(table: Table, settings: DataSettings) -> str:
    for name in label_names(settings):
        if found := table.find(name):
            return found
    raise missing_label(table.origin, list(table.columns), settings)


def _require_mostly_within(bounds: tuple[float, float], numbers: pa.ChunkedArray, name: str, table: Table) -> None:
    """Refuse a column that lies mostly outside its range, as clipping would leave nothing of it."""
    lowest, highest = bounds
    is_outside = pc.or_(pc.less(numbers, lowest), pc.greater(numbers, highest))
    outside = pc.sum(is_outside, min_count=0).as_py()
    known = len(numbers) - numbers.null_count
    if outside > known / 2:
        row = first_true(is_outside) or 0
        raise InputError(
            f"{table.where(row, name)}: {numbers[row].as_py():g} is outside the range {lowest:g} to {highest:g}, as "
            f"{outside:,} of {known:,} values are. Convert the column's units, or change its range or missing in "
            "data.dictionary"
        )


def _require_no_gaps(column: Column, name: str, entry: Entry, table: Table) -> None:
    if not column.null_count:
        return
    row = first_true(pc.is_null(column)) or 0
    cell = table.columns[name][row].as_py()
    text = "" if cell is None else str(cell).strip()
    remedy = 'Set data.missing to "drop" or "fill", or list the column in data.ignore'
    if not text:
        fault = "the cell is empty"
    elif entry.missing or entry.categories:
        fault = f"{text!r} is a missing value"
    elif is_text(column):
        fault = f"{text!r} is a missing value"
        remedy += f". If {text!r} is a category, list it in data.text_columns"
    else:
        fault = f"{text!r} is not a number"
    raise InputError(
        f"{table.where(row, name)}: {fault}. The column lacks {column.null_count:,} of {len(column):,} values. {remedy}"
    )


def _spellings_of_number_labels(labels: Column, name: str, table: Table, decimal_mark: str) -> dict[str, float]:
    """Return the value of each spelling, if the labels are numbers. Codes such as 07 and 7 are refused."""
    stored = table.columns[name]
    if is_text(labels) or pa.types.is_floating(stored.type):
        return {}
    encoded = stored.cast(pa.string()).combine_chunks().dictionary_encode(null_encoding="encode")
    rows = first_rows(encoded.indices.to_numpy())
    texts = encoded.dictionary.to_pylist()
    values = labels.take(rows).to_pylist()
    found: dict[str, NumberLabel] = {}
    for text, value, row in zip(texts, values, rows, strict=True):
        if value is not None:
            spelling = without_style(text, decimal_mark)  # files may differ in their marks, but not in their digits
            found.setdefault(spelling, NumberLabel(spelling, value, table.where(row, name)))
    require_distinct_numbers(list(found.values()))
    return {label.spelling: label.value for label in found.values()}


def _collect_samples(table: Table, roles: _Roles, settings: DataSettings) -> Samples:
    """Move the rows that `data.missing` keeps from Arrow to NumPy. The table's columns have been read."""
    gaps = {name: column.null_count for name, column in table.columns.items() if column.null_count}
    rows = _rows_to_keep(table, gaps, roles, settings)
    dropped = len(table.positions) - len(rows)
    kept = replace(table, positions=table.positions[rows])

    def to_numpy(name: str) -> np.ndarray | Categories:
        column = table.columns[name]
        if dropped:
            column = column.take(rows)
        if not is_text(column):
            return column.to_numpy()
        if dropped or column.null_count:  # a text may have gone with its rows, and the gaps become one more
            column = column.dictionary_decode().fill_null(MISSING).dictionary_encode()
        categories = Categories(column.dictionary.to_pylist(), column.indices.to_numpy())
        # data.label_map may yet join the spellings of a label, and the dictionary has settled those that it lists.
        is_listed = name in roles.entries and roles.entries[name].categories
        if name != roles.label and not is_listed:
            _require_one_spelling(categories, name, kept)
        return categories

    arrays = table.map_columns(to_numpy)
    return Samples(
        origin=table.origin,
        inputs={name: column for name, column in arrays.items() if roles.is_input(name)},
        labels=_value_of_each_row(arrays[roles.label]),
        users=_value_of_each_row(arrays[roles.agent_column]) if roles.agent_column else None,
        positions=kept.positions,
        is_kept=np.isin(np.arange(len(table.positions)), rows) if dropped else None,
        unit=table.unit,
        label=roles.label,
        gaps=gaps,
        dropped=dropped,
        lacks=roles.lacks,
    )


def _rows_to_keep(table: Table, gaps: dict[str, int], roles: _Roles, settings: DataSettings) -> np.ndarray:
    """Return the rows that have every value they need. No fill can stand in for a label or an agent."""
    needed = [name for name in gaps if settings.missing == "drop" or not roles.is_input(name)]
    if not needed:
        return np.arange(len(table.positions))
    is_complete = reduce(pc.and_, [pc.is_valid(table.columns[name]) for name in needed])
    rows = np.flatnonzero(is_complete)
    if not len(rows):
        emptiest = max(gaps, key=lambda name: gaps[name])
        raise InputError(
            f"{table.origin}: every row is dropped for a missing value, and the column {emptiest!r} alone lacks "
            f'{gaps[emptiest]:,}. List such columns in data.ignore, or set data.missing = "fill" if they are inputs'
        )
    return rows


def _require_one_spelling(column: Categories, name: str, table: Table) -> None:
    rows = first_rows(column.codes)
    places = {text: table.where(row, name) for text, row in zip(column.names, rows, strict=True)}
    require_one_spelling(places, "Spell them alike")


def _value_of_each_row(column: np.ndarray | Categories) -> np.ndarray:
    if isinstance(column, Categories):
        return np.array(column.names, object)[column.codes]
    return column
