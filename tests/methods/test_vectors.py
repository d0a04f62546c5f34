"""Numbers from an independent implementation."""

import json

import pytest
from support import TINY, train_file


@pytest.mark.parametrize("path", sorted(TINY.parent.glob("*.toml")), ids=lambda path: path.stem)
def test_expected_numbers(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    job = train_file(path)
    found = {(row["method"], str(row["step"])): row for row in job.rows}
    found |= {(label, "summary"): entry["runs"][0] for label, entry in job.summary["methods"].items()}
    for label, steps in expected["methods"].items():
        for step, values in steps.items():
            got = {key: found[label, step][key] for key in values}
            assert got == pytest.approx(values, rel=expected["tolerance"], abs=1e-12), (label, step)
