"""The one exchange of facts between the processes or sites."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from thinwire.data.agreement.facts import TABLE, ColumnFacts, FileFacts
from thinwire.data.rows import FIRST_RULES, Gather, gather_lists
from thinwire.data.settings import DataSettings, path_of
from thinwire.errors import InputError


class DisagreementError(InputError):
    """A refusal that follows from the facts that all sites have. Unlike others, it quotes nothing that is private."""


@contextmanager
def from_shared_facts() -> Iterator[None]:
    """Turn the refusals in this block into `DisagreementError`s, as every site makes the same ones."""
    try:
        yield
    except InputError as error:
        raise DisagreementError(str(error)) from None


@dataclass(frozen=True)
class SharedFacts:
    """The facts that the run is built on, which are the same in every process."""

    files: list[FileFacts]  # the training files in the order of their agents, and then the test files
    rules: int
    late: list[FileFacts]  # this process's files, if the run began without them


def make_message(ours: list[FileFacts], settings: DataSettings, rules: int) -> dict[str, Any]:
    """Make what a process sends. A training file that all of them read needs no telling."""
    told = [file.to_json() for file in ours if settings.has_own_source or file.is_test]
    return {"rules": rules, "files": told}


def exchange_facts(ours: list[FileFacts], settings: DataSettings, rules: int, gather: Gather) -> SharedFacts:
    """Send our facts and receive everyone's. A site that comes after the start gets those that the run began with."""
    if not settings.has_own_files:
        return SharedFacts(ours, rules, late=[])
    read_by_all = [] if settings.has_own_source else ours[:1]
    messages = gather(make_message(ours, settings, rules))
    is_from_version_0_2 = isinstance(messages[0], list)
    if settings.is_private and (is_from_version_0_2 or messages[0]["rules"] == FIRST_RULES):
        raise DisagreementError("the first site asks for the sums that version 0.2 sent, which are not private")
    if is_from_version_0_2:
        return SharedFacts(read_by_all + _replay_version_0_2(messages, settings, gather), FIRST_RULES, late=ours)
    if len({message["rules"] for message in messages}) > 1:
        raise DisagreementError(
            "some sites resume a run that an earlier thinwire began, and others start a new one. Start all of them "
            "with --resume and their checkpoints, or none"
        )

    received = [_read_facts(sent, settings) for message in messages for sent in message["files"]]
    received.sort(key=lambda file: file.is_test)
    heard = {_identity(file): file.to_json() for file in received}
    told = ours[len(read_by_all) :]
    late = [file for file in told if heard.get(_identity(file)) != file.to_json()]
    return SharedFacts(read_by_all + received, messages[0]["rules"], late)


def _identity(file: FileFacts) -> tuple[int | None, str | None, bool]:
    return file.agent, file.site, file.is_test


def _read_facts(sent: dict[str, Any], settings: DataSettings) -> FileFacts:
    facts = FileFacts.model_validate(sent)
    pattern = settings.test if facts.is_test and settings.test else settings.source
    facts.origin = pattern if facts.agent is None else path_of(pattern, facts.agent, facts.site)
    return facts


def _replay_version_0_2(first_messages: list[list[Any]], settings: DataSettings, gather: Gather) -> list[FileFacts]:
    """Read the facts of a run that version 0.2 began at sites.

    Its checkpoints hold a log of every message of the start, which `gather` plays back in order to a site that resumes
    or comes late. That version sent in up to nine messages what is now one. This takes all of them up to the sums for
    filling and scaling, which `FIRST_RULES` still gather as that version did.
    """

    def next_message() -> list[Any]:
        return gather_lists(gather, [])

    files = [_read_summary_of_version_0_2(summary) for message in first_messages for summary in message]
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


def _read_summary_of_version_0_2(summary: dict[str, Any]) -> FileFacts:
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
