"""Fills in the entries that older formats lack. Each function leaves today's format as it is."""

from pathlib import Path
from typing import Any

from thinwire.data.rows import FIRST_RULES
from thinwire.link_events import LinkEvent
from thinwire.spreadsheets import csv_lines
from thinwire.store.summary import find_summary

Entries = dict[str, Any]
FIRST_EVENT_COLUMNS = 5


def upgrade_checkpoint_values(values: Entries) -> Entries:
    """Format 1 has no journal. Before format 3 a site saved no history or mean sites, and only it saved facts."""
    return {"journal": None, "history": None, "facts": None, "mean_sites": []} | values


def upgrade_schema(schema: Entries) -> Entries:
    """Fill in what an older schema lacks.

    A model of format 1 has no dictionary, and its data was prepared by the first rules.
    """
    return {"dictionary": {}, "rules": FIRST_RULES} | schema


def upgrade_recipe(recipe: Entries | None, model_file: Path) -> Entries:
    """Return a recipe for any model.

    The first models have no recipe. The summary of their run says the same, if it is still beside them.
    """
    return recipe or find_summary(model_file.resolve().parents[1]).get("settings") or {}


def upgrade_events(content: bytes) -> bytes:
    """Give an `events.csv` of version 0.2, which has only the first columns, the others too. They stay empty."""
    header, _, rows = content.partition(b"\r\n")
    if header.count(b",") + 1 != FIRST_EVENT_COLUMNS:
        return content
    empty_cells = b"," * (len(LinkEvent._fields) - FIRST_EVENT_COLUMNS)
    return csv_lines([LinkEvent._fields]) + rows.replace(b"\r\n", empty_cells + b"\r\n")


def upgrade_optimizer_state(state: Entries) -> Entries:
    """Format 1 has no automatic values. Before format 3 a site saved no history, and of its links only the debts."""
    return {"automatic": None, "history": None, "links": state.get("debts", {})} | state


def upgrade_gossip_state(state: Entries) -> Entries:
    """Fill in what an older `Gossip` state lacks. In format 1 a site saved no history."""
    return {"history": None} | state
