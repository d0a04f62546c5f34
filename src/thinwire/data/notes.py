"""Telling the user what was done to a table, and what in it may be a mistake.

What is said about a site's rows is said only at that site.
"""

import logging
import re
from collections import Counter

import numpy as np

from thinwire.data.rows import Schema
from thinwire.data.samples import Categories, Samples, column_key
from thinwire.data.settings import DataSettings, is_own

log = logging.getLogger("thinwire")

_ID_NAMES = (
    r"(?i)^(unnamed: \d+|index|row|row ?(number|no\.?))$",
    r"(?i)(^|[ _.-])id$",  # patient_id
    r"(?i)^id[ _.-]",  # id_patient
    r"[a-z]I[dD]$",  # patientId
)
_FEWEST_ROWS = 10  # in fewer, any numbers may rise by chance
_MANY_CATEGORIES = 20
_COLUMNS_LISTED = 10


def note_own(text: str, is_only_ours: bool = True) -> None:
    """Give a note that other processes may not have, so that it is shown at any rank."""
    log.warning("%s", text, extra={"is_own": is_only_ours})


def note_tables(train: list[Samples], test: list[Samples], schema: Schema, settings: DataSettings) -> None:
    """Give all notes about this process's training and test tables."""
    if settings.label is None:
        log.warning(
            f"{settings.source}: the column {schema.label!r} is taken as the label, because of its name. "
            "Set data.label to confirm it, or to choose another"
        )
    _note_ids(train, settings)
    _note_categories_with_digits(schema, settings)
    _note_gaps(train, settings.source, settings)
    _note_gaps(test, settings.test or "", settings)


def _note_ids(tables: list[Samples], settings: DataSettings) -> None:
    ids = []
    for samples in tables:
        for name, column in samples.inputs.items():
            if name not in ids and _looks_like_id(name, column):
                ids.append(name)
    if ids:
        note_own(
            f"{settings.source}: these columns look like row numbers or ids, but are inputs: "
            f"{', '.join(map(repr, ids))}. To leave them out, list them in data.ignore",
            is_only_ours=settings.has_own_source,
        )


def _note_categories_with_digits(schema: Schema, settings: DataSettings) -> None:
    declared = set(map(column_key, settings.text_columns))
    for name, texts in schema.categories.items():
        with_digits = [text for text in texts if re.search(r"\d", text)]
        is_meant = column_key(name) in declared or schema.is_described(name)
        if len(with_digits) > max(_MANY_CATEGORIES, len(texts) / 2) and not is_meant:
            log.warning(
                f"{settings.source}: the column {name!r} becomes {len(texts):,} categories, such as "
                f"{with_digits[0]!r}. Save amounts as plain numbers, or list the column in data.text_columns"
            )


def _looks_like_id(name: str, cells: np.ndarray | Categories) -> bool:
    """Whether a column of numbers is named like an id, keeps rising in whole numbers, or numbers the rows."""
    if isinstance(cells, Categories):
        return False
    if any(re.search(pattern, name) for pattern in _ID_NAMES):
        return True
    if len(cells) < _FEWEST_ROWS:
        return False
    if np.ptp(cells) == len(cells) - 1:  # it may number the rows in another order
        cells = np.sort(cells)
    keeps_rising = (cells[1:] > cells[:-1]).all()
    return bool(keeps_rising and (cells % 1 == 0).all())


def _note_gaps(files: list[Samples], source: str, settings: DataSettings) -> None:
    """Say how many gaps the files of this process have, and what became of them."""
    counts = Counter[str]()
    for samples in files:
        counts.update(samples.gaps)
    if not counts:
        return
    columns = ", ".join(f"{count:,} in {name!r}" for name, count in counts.most_common(_COLUMNS_LISTED))
    if len(counts) > _COLUMNS_LISTED:
        columns += ", ..."
    dropped = sum(samples.dropped for samples in files)
    outcome = f"Rows dropped: {dropped:,}" if dropped else "They are filled"
    if dropped and settings.missing == "fill":
        outcome += ", for want of a label or site. All other gaps are filled"
    if is_own(source):
        origins = [samples.origin for samples in files if samples.gaps]
        source = origins[0] if len(origins) == 1 else f"{source}, in {len(origins):,} files,"
    note_own(f"{source} lacks {counts.total():,} values ({columns}). {outcome}", is_only_ours=settings.has_own_files)
