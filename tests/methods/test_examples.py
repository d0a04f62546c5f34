"""Every method shows an example in its docstring, and the examples of names outside `thinwire.__all__` run too."""

import doctest

import pytest
import torch
from support import assert_example_runs

import thinwire
from thinwire.methods import METHODS
from thinwire.stepsizes.step_size import StepSize
from thinwire.testing import check_compressor, check_method


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_an_example_that_uses_it(name):
    method = METHODS[name]
    examples = doctest.DocTestParser().get_examples(method.__doc__)
    assert any(f"{method.__name__}(" in example.source for example in examples)


@pytest.mark.parametrize("documented", [StepSize, check_compressor, check_method], ids=lambda each: each.__name__)
def test_the_example_runs(documented):
    name = documented.__name__
    names = {name: documented, "thinwire": thinwire, "torch": torch}
    assert_example_runs(documented, names)
