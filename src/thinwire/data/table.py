"""A table of cells, and the part that each of its columns plays."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.features import column_key
from thinwire.data.numbers import decimal_mark, first_match, parse_numbers
from thinwire.data.samples import Samples, first_places, place, require_one_spelling
from thinwire.data.settings import DataSettings
from thinwire.errors import InputError, unknown

USUAL_LABELS = ("label", "target", "class", "y")  # tried in this order when `data.label` is not given

_MISSING = r"(?i)^(nan|n/a|null|\?|[-+]?inf(inity)?|#[a-z/0]+[!?]|#n/a)$"
_QUANTITY = r"[$€£¥]\s?-?\d|\d\s?[%$€£¥]|\d[.,:]\d|\d[-/]\d+[-/]\d|^\d+ \pL+$"
_FEW_CATEGORIES = 20


@dataclass(frozen=True)
class Table:
    origin: str
    columns: dict[str, pa.ChunkedArray]  # of text, or of numbers where the file stores them as such
    lines: np.ndarray | None = None
    delimiter: str = ""

    def where(self, row: int, column: str) -> str:
        return place(self.origin, self.lines, row, column)

    def find(self, name: str) -> str | None:
        return next((column for column in self.columns if column_key(column) == column_key(name)), None)


def missing_label(origin: str, names: list[str], settings: DataSettings) -> InputError:
    if settings.label:
        return InputError(f"{origin}: data.label names an {unknown('column', settings.label, names)}")
    return InputError(f"{origin}: which column holds the labels? Set data.label to one of: {', '.join(names)}")


def table_samples(table: Table, settings: DataSettings, for_test: bool) -> Samples:
    """Numbers, categories, labels and sites, with every cell accounted for."""
    label = next(filter(None, map(table.find, [settings.label] if settings.label else USUAL_LABELS)), None)
    if label is None:
        raise missing_label(table.origin, list(table.columns), settings)
    site = table.find(settings.site) if settings.site else None
    if settings.site and site is None and not for_test:
        raise InputError(f"{table.origin}: data.site names an {unknown('column', settings.site, table.columns)}")
    if not for_test and "{agent}" not in settings.source:  # with several files, a column may be in only some
        for name in (*settings.ignore, *settings.text_columns):
            if table.find(name) is None:
                key = "ignore" if name in settings.ignore else "text_columns"
                raise InputError(f"{table.origin}: data.{key} names an {unknown('column', name, table.columns)}")
    ignored = {table.find(name) for name in settings.ignore} - {label, site}
    declared = {table.find(name) for name in settings.text_columns} | {site}
    table = replace(table, columns={name: cells for name, cells in table.columns.items() if name not in ignored})
    if not table.columns.keys() - {label, site}:
        raise InputError(f"{table.origin} has no column of inputs. Check data.ignore, data.label and data.site")

    columns = {name: _clean(table, name, name in declared) for name in table.columns}
    open_text = {name: cells for name, cells in columns.items() if cells.type == pa.string() and name not in declared}
    mark = settings.decimal or decimal_mark(open_text, table.delimiter, table.where)
    values = {}
    for name, cells in columns.items():
        numbers = parse_numbers(cells, mark, name, table.where) if name in open_text else None
        values[name] = cells.to_numpy() if numbers is None else numbers
        if name in open_text and numbers is None:
            _require_categories(table, name, cells, name == label)
    inputs = {name: cells for name, cells in values.items() if name not in (label, site)}
    users = values[site] if site else None
    samples = Samples(table.origin, inputs, values[label], users, table.lines, label)
    for name, cells in values.items():
        if cells.dtype == object:
            require_one_spelling(first_places(samples, cells, name))
    return samples


def _clean(table: Table, name: str, as_text: bool) -> pa.ChunkedArray:
    """Finite float64, or text without stray spaces. No cell is empty."""
    cells = table.columns[name]
    if (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)) and not as_text:
        cells = cells.cast(pa.float64(), safe=False)
        row = pc.index(pc.is_finite(cells).fill_null(False), False).as_py()
        fault = "is empty or not finite"
    else:
        try:
            cells = pc.utf8_trim_whitespace(cells.cast(pa.string())).fill_null("")
        except pa.ArrowException:
            raise InputError(f"{table.origin}: column {name!r} holds {cells.type}. List it in data.ignore") from None
        row, fault = pc.index(cells, "").as_py(), "is empty"
    if row >= 0:
        raise InputError(
            f"{table.where(row, name)}: the cell {fault}. Fill it in, remove the row, or list the column in data.ignore"
        )
    return cells


def _require_categories(table: Table, name: str, cells: pa.ChunkedArray, is_label: bool) -> None:
    """Refuse text that would pass for categories but is something else."""
    remedy = "If these are categories, list the column in data.text_columns"
    row = first_match(cells, _MISSING + "|^NA$" * is_label)  # as an input, NA may well be North America
    if row is not None:
        raise InputError(f"{table.where(row, name)}: {cells[row].as_py()!r} is a missing value. Fill it in. {remedy}")
    if is_label or not len(cells):
        return
    distinct, first = pc.unique(cells), f"{table.where(0, name)}: {cells[0].as_py()!r}"
    if pc.all(pc.match_substring_regex(distinct, _QUANTITY)).as_py():
        raise InputError(
            f"{first} and the cells below it are amounts, dates or times, but not plain numbers. "
            f"Save them as numbers, or list the column in data.ignore. {remedy}"
        )
    if len(distinct) > max(_FEW_CATEGORIES, 0.9 * len(cells)):
        raise InputError(
            f"{first} is one of {len(distinct):,} different texts in {len(cells):,} rows, like names or notes. "
            f"List the column in data.ignore. {remedy}"
        )
