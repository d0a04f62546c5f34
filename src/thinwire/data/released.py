"""Reading the facts of a run that version 0.2 began at sites.

Its checkpoints hold a log of every message of the start, which is played back in order to a site that resumes or comes
late. That version sent in up to nine messages what is now one.
"""

from typing import Any

from thinwire.data.facts import TABLE, ColumnFacts, FileFacts
from thinwire.data.rows import Gather, gather_lists
from thinwire.data.settings import DataSettings


def read_released_facts(first_message: list[list[Any]], settings: DataSettings, gather: Gather) -> list[FileFacts]:
    """The facts in such a log, from every site's part of its first message on.

    This plays back all up to the sums for filling and scaling, which `FIRST_RULES` still gather as that version did.
    """

    def next_message() -> list[Any]:
        return gather_lists(gather, [])

    files = [_file_facts(summary) for summaries in first_message for summary in summaries]
    first = files[0]
    is_table = first.form == TABLE
    has_classes = settings.task == "classification"
    if settings.label_map:
        first.label_map_keys = [key for key in next_message() if key is not None]
    if is_table:
        next_message()  # the columns that look like ids
    if is_table and settings.missing != "refuse":
        next_message()  # the gaps in training files
        next_message()  # the gaps in test files
    if has_classes and settings.has_own_source:
        first.classes = sorted(set(next_message()))
        next_message()  # the numbers of rows
    if has_classes and is_table:
        next_message()  # the spellings of labels
    if settings.test_share:
        first.holds_out = any(gather(False))
    return files


def _file_facts(summary: dict[str, Any]) -> FileFacts:
    columns = [
        ColumnFacts(name=name, categories=texts or None, is_blank=texts == [])
        for name, texts in summary.get("columns", [])
    ]
    return FileFacts(
        origin=summary["origin"],
        form=summary["form"],
        label=summary.get("label"),
        columns=columns,
        largest_index=summary.get("largest", 0),
        has_index_zero=summary.get("zero", False),
    )
