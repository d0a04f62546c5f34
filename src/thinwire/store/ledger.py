"""`.thinwire/ledger/`: what each agent has spent of its privacy budget, in one file for each.

It is not among a folder's results, so `--overwrite` leaves it alone.
"""

import os
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, ValidationError, model_validator

from thinwire.errors import InputError
from thinwire.privacy.allowance import Account, Grant
from thinwire.store.layout import LEDGER
from thinwire.store.reading import read_bytes, require_known_format
from thinwire.writing import replacing, writing

FORMAT = 1


class _Format(BaseModel):
    format: NonNegativeInt


class _Contents(_Format, allow_inf_nan=False):
    grants: list[Grant]

    @model_validator(mode="after")
    def _within_range(self) -> "_Contents":
        for grant in self.grants:
            if not (grant.noise_multiplier > 0 and 0 < grant.sample_rate <= 1 and 0 <= grant.used <= grant.planned):
                raise ValueError("a grant is out of range")
        return self


def has_ledger(folder: Path) -> bool:
    return any((folder / LEDGER).glob("*.json"))


def write_account(folder: Path, owner: str, account: Account) -> None:
    """Replace an agent's file, and return once even a loss of power cannot bring the old one back."""
    path = folder / LEDGER / f"{owner}.json"
    with replacing(path) as partial:
        partial.write_bytes(_Contents(format=FORMAT, grants=account).model_dump_json(indent=1).encode())
    with writing(path):
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def read_account(folder: Path, owner: str) -> Account:
    """Return an agent's grants, which are none if it has no file."""
    path = folder / LEDGER / f"{owner}.json"
    if not path.exists():
        return []
    content = read_bytes(path)
    try:
        require_known_format(path, _Format.model_validate_json(content).format, FORMAT)
        return _Contents.model_validate_json(content).grants
    except ValidationError:
        raise InputError(
            f"{path} is damaged, so nobody can tell how much of the privacy budget is left. Count it all as spent, "
            "as a backup would not know of the last queries"
        ) from None
