"""The examples in the docstrings of the public names run as they stand."""

import doctest

import pytest
import torch

import thinwire

PUBLIC = {name: getattr(thinwire, name) for name in thinwire.__all__}
WITH_EXAMPLES = [name for name, thing in PUBLIC.items() if ">>>" in (thing.__doc__ or "")]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = PUBLIC | {"thinwire": thinwire, "torch": torch}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted > outcome.failed == 0
