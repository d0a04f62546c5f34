"""Telling the user what was done to a table, and what in it may be a mistake. Every process gives the same notes."""

import logging
import re
from collections import Counter

import numpy as np

from thinwire.data.rows import Gather, Schema, gather_lists
from thinwire.data.samples import Categories, Samples, column_key
from thinwire.data.settings import DataSettings

log = logging.getLogger("thinwire")

_ID_NAME = r"(?i:^(unnamed: \d+|index|row|row ?(number|no\.?))$|(^|[ _.-])id$|^id[ _.-])|[a-z]I[dD]$"
_FEWEST_ROWS = 10  # in fewer, any numbers may rise by chance
_MANY_CATEGORIES = 20
_COLUMNS_LISTED = 10


def note_tables(
    train: list[Samples], test: list[Samples], schema: Schema, settings: DataSettings, gather: Gather
) -> None:
    if settings.label is None:
        log.warning(
            f"{settings.source}: the column {schema.label!r} is taken as the label, because of its name. "
            "Set data.label to confirm it, or to choose another"
        )
    ours = [name for samples in train for name, cells in samples.inputs.items() if _is_id(name, cells)]
    if ids := list(dict.fromkeys(gather_lists(gather, ours))):
        log.warning(
            f"{settings.source}: these columns look like row numbers or ids, but are inputs: "
            f"{', '.join(map(repr, ids))}. To leave them out, list them in data.ignore"
        )
    declared = set(map(column_key, settings.text_columns))
    for name, texts in schema.categories.items():
        with_digits = [text for text in texts if re.search(r"\d", text)]
        if len(with_digits) > max(_MANY_CATEGORIES, len(texts) / 2) and column_key(name) not in declared:
            log.warning(
                f"{settings.source}: the column {name!r} becomes {len(texts):,} categories, such as "
                f"{with_digits[0]!r}. Save amounts as plain numbers, or list the column in data.text_columns"
            )
    if settings.missing != "refuse":
        _note_gaps(train, settings.source, settings, gather)
        _note_gaps(test, settings.test or "", settings, gather)


def _is_id(name: str, cells: np.ndarray | Categories) -> bool:
    """By its name, or by whole numbers that keep rising or that number the rows in some order."""
    if isinstance(cells, Categories):
        return False
    if re.search(_ID_NAME, name):
        return True
    if len(cells) < _FEWEST_ROWS:
        return False
    if np.ptp(cells) == len(cells) - 1:
        cells = np.sort(cells)
    return bool((cells[1:] > cells[:-1]).all() and (cells % 1 == 0).all())


def _note_gaps(files: list[Samples], source: str, settings: DataSettings, gather: Gather) -> None:
    ours = [[samples.origin, samples.gaps, samples.dropped] for samples in files]
    # A file that every process reads counts once.
    everyones = {origin: (gaps, dropped) for origin, gaps, dropped in gather_lists(gather, ours)}
    counts = sum((Counter(gaps) for gaps, _ in everyones.values()), Counter[str]())
    dropped = sum(dropped for _, dropped in everyones.values())
    if counts:
        columns = ", ".join(f"{count:,} in {name!r}" for name, count in counts.most_common(_COLUMNS_LISTED))
        columns += ", ..." * (len(counts) > _COLUMNS_LISTED)
        filled = ", for want of a label or site. All other gaps are filled" * (settings.missing == "fill")
        outcome = f"Rows dropped: {dropped:,}{filled}" if dropped else "They are filled"
        log.warning(f"{source} lacks {counts.total():,} values ({columns}). {outcome}")
