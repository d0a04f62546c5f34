"""The examples of the built-in models and of `Problem`'s methods, which are not among the public names."""

import pytest
import torch
from support import assert_example_runs

import thinwire
from thinwire.objectives import models

DOCUMENTED = [*(model.build for model in models.MODELS.values()), thinwire.Problem.from_functions]


@pytest.mark.parametrize("function", DOCUMENTED, ids=lambda function: function.__name__)
def test_the_example_runs(function):
    names = vars(models) | {"thinwire": thinwire, "torch": torch}
    assert_example_runs(function, names)
