"""The examples in the docstrings of the public classes of `thinwire.report` run as they stand."""

import pytest
from support import assert_example_runs

from thinwire.report import Link, Panel, Results, Table, Target


@pytest.mark.parametrize("public_class", [Link, Panel, Results, Table, Target])
def test_the_example_runs(public_class):
    assert_example_runs(public_class, {})
