"""The examples in the docstrings of the public classes of `thinwire.report` run as they stand."""

import doctest

import pytest

from thinwire.report import Link, Panel, Results, Table, Target


@pytest.mark.parametrize("public_class", [Link, Panel, Results, Table, Target])
def test_the_example_runs(public_class):
    example = doctest.DocTestParser().get_doctest(public_class.__doc__, {}, public_class.__name__, None, None)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted > outcome.failed == 0
