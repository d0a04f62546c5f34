"""`.thinwire/agenda.json`: the records that a job's sites share, so that all of them can stop and go on.

Those are the facts that they have agreed on for each run, and each run's pooled result.
"""

from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, ValidationError

from thinwire.errors import InputError
from thinwire.sites.messages import Record
from thinwire.store.layout import PRIVATE
from thinwire.store.reading import read_bytes, require_known_format
from thinwire.writing import replacing

FORMAT = 1
NAME = f"{PRIVATE}/agenda.json"


class _Format(BaseModel):
    format: NonNegativeInt


class _Contents(_Format):
    records: dict[str, Record]


def write_records(folder: Path, records: Mapping[str, Record]) -> None:
    with replacing(folder / NAME) as partial:
        partial.write_bytes(_Contents(format=FORMAT, records=dict(records)).model_dump_json().encode())


def read_records(folder: Path) -> dict[str, Record]:
    """Return the saved records, which are none if there is no such file."""
    path = folder / NAME
    if not path.exists():
        return {}
    content = read_bytes(path)
    try:
        require_known_format(path, _Format.model_validate_json(content).format, FORMAT)
        return _Contents.model_validate_json(content).records
    except ValidationError:
        raise InputError(f"{path} is damaged. Remove it: neighbours that are running have what it held") from None
