import doctest

import pytest
import torch

import shardloss


@pytest.mark.parametrize("name", shardloss.__all__)
def test_examples_in_docstrings_run(name):
    public = getattr(shardloss, name)
    assert public.__doc__
    names = {"torch": torch, "shardloss": shardloss}
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(public, name, globs=names):
        assert runner.run(example).failed == 0
