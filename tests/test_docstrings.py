"""The examples in the docstrings of the public names run as they stand."""

import pytest
import torch
from support import assert_example_runs

import thinwire

PUBLIC = {name: getattr(thinwire, name) for name in thinwire.__all__}
WITH_EXAMPLES = [name for name, thing in PUBLIC.items() if ">>>" in (thing.__doc__ or "")]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = PUBLIC | {"thinwire": thinwire, "torch": torch}
    assert_example_runs(PUBLIC[name], names)
