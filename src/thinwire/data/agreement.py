"""The one exchange of facts between the sites, and the schema that follows from it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from thinwire.data.adopting import adopt_classes, adopt_inputs
from thinwire.data.classes import agree_on_classes
from thinwire.data.disagreements import require_named_columns, require_same_meanings
from thinwire.data.facts import FileFacts
from thinwire.data.features import agree_on_features
from thinwire.data.released import read_released_facts
from thinwire.data.rows import FIRST_RULES, Gather, Schema
from thinwire.data.samples import Samples
from thinwire.data.settings import DataSettings, path_of
from thinwire.data.spellings import Spellings, are_gaps
from thinwire.errors import InputError

log = logging.getLogger("thinwire")


class DisagreementError(InputError):
    """A refusal that follows from the facts that all sites have. Unlike others, it quotes nothing that is private."""


@contextmanager
def from_shared_facts() -> Iterator[None]:
    """Mark the refusals in this block as ones that every site makes."""
    try:
        yield
    except InputError as error:
        raise DisagreementError(str(error)) from None


@dataclass(frozen=True)
class Agreement:
    """What the run is built on."""

    files: list[FileFacts]  # the training files in the order of their agents, and then the test files
    rules: int
    late: list[FileFacts]  # our files, if the run began without them


def message_of(ours: list[FileFacts], settings: DataSettings, rules: int) -> dict[str, Any]:
    """What a process sends. A training file that all of them read needs no telling."""
    return {"rules": rules, "files": [file.to_json() for file in ours if settings.has_own_source or file.is_test]}


def exchange_facts(ours: list[FileFacts], settings: DataSettings, rules: int, gather: Gather) -> Agreement:
    """Send our facts and take everyone's. A site that comes after the start gets those that the run began with."""
    if not settings.has_own_files:
        return Agreement(ours, rules, late=[])
    shared = [] if settings.has_own_source else ours[:1]
    messages = gather(message_of(ours, settings, rules))
    if isinstance(messages[0], list):
        return Agreement(shared + read_released_facts(messages, settings, gather), FIRST_RULES, late=ours)
    if len({message["rules"] for message in messages}) > 1:
        raise DisagreementError(
            "some sites resume a run that an earlier thinwire began, and others start a new one. Start all of them "
            "with --resume and their checkpoints, or none"
        )
    received = [file for message in messages for file in message["files"]]
    files = [_received_facts(file, settings) for file in received]
    files.sort(key=lambda file: file.is_test)
    heard = {(file.agent, file.site, file.is_test): file.to_json() for file in files}
    late = [file for file in ours[len(shared) :] if heard.get((file.agent, file.site, file.is_test)) != file.to_json()]
    return Agreement(shared + files, messages[0]["rules"], late)


def _received_facts(sent: dict[str, Any], settings: DataSettings) -> FileFacts:
    facts = FileFacts.model_validate(sent)
    pattern = settings.test if facts.is_test and settings.test else settings.source
    facts.origin = pattern if facts.agent is None else path_of(pattern, facts.agent, facts.site)
    return facts


def agree_on_schema(agreement: Agreement, own: Samples, settings: DataSettings, saved: Schema | None) -> Schema:
    """The inputs and classes, still without fill and scaling unless `saved` has them. `own` is any file of ours."""
    files = agreement.files
    with from_shared_facts():
        if agreement.rules != FIRST_RULES:
            require_named_columns(files, settings)
        schema = agree_on_features(files, own, settings, agreement.rules)
        if agreement.rules != FIRST_RULES:
            require_same_meanings(files, settings)
        if saved:
            schema = adopt_inputs(schema, saved, settings)
        if settings.task == "classification":
            classes = agree_on_classes(files, settings, agreement.rules)
            schema = replace(schema, classes=adopt_classes(classes, saved) if saved else classes)
    if agreement.late:
        _require_room_for_latecomer(agreement, own, settings, schema)
    _note_unused_label_map(files, settings)
    return replace(schema, rules=agreement.rules)


def _require_room_for_latecomer(agreement: Agreement, own: Samples, settings: DataSettings, schema: Schema) -> None:
    """Hold a site that comes late to the checks that the first sites passed, and to the inputs that they settled."""
    everyones = agreement.files + agreement.late
    agree_on_features(everyones, own, settings, agreement.rules)
    for file in agreement.late:
        for column in file.columns:
            known = schema.categories_of(column.name)
            spellings = Spellings(known or ())
            new = [text for text in column.categories or () if spellings.find(text) is None and not are_gaps([text])]
            if known and new:
                raise InputError(
                    f"{file.origin}, column {column.name!r}: the run began without the category {new[0]!r}, so the "
                    "model has no input for it. Change those rows, or start all sites anew"
                )
    if agreement.rules != FIRST_RULES:
        require_same_meanings(everyones, settings)


def _note_unused_label_map(files: list[FileFacts], settings: DataSettings) -> None:
    if settings.classes:  # then no site says which labels it has, and each refuses any that the map has missed
        return
    used = {key for file in files for key in file.label_map_keys}
    if unused := sorted(settings.label_map.keys() - used):
        log.warning("no file has these labels of data.label_map: %s", ", ".join(map(repr, unused)))
