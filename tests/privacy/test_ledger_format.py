"""A ledger must keep opening, or a site would lose track of what it has spent."""

import pytest

import thinwire as tw
from thinwire.privacy.allowance import Grant
from thinwire.store.ledger import read_account

FORMAT_1 = """{"format": 1, "grants": [
 {"run": null, "noise_multiplier": 20.59, "sample_rate": 1.0, "planned": 41, "used": 7},
 {"run": "gnsd 0", "noise_multiplier": 3.5, "sample_rate": 0.05, "planned": 301, "used": 0}]}"""


def ledger_with(folder, text):
    (folder / ".thinwire" / "ledger").mkdir(parents=True)
    (folder / ".thinwire" / "ledger" / "site.json").write_text(text)
    return folder


def test_format_1_opens_whole(tmp_path):
    account = read_account(ledger_with(tmp_path, FORMAT_1), "site")
    assert account == [Grant(None, 20.59, 1.0, 41, 7), Grant("gnsd 0", 3.5, 0.05, 301, 0)]


def test_a_later_format_is_refused(tmp_path):
    with pytest.raises(tw.InputError, match="format"):
        read_account(ledger_with(tmp_path, '{"format": 2}'), "site")
