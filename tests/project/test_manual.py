"""The manual's examples give what it says."""

import doctest
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["operators.md", "functions.md", "distributed.md"])
def test_examples(mode, name):
    page = Path(__file__).parents[2] / "docs" / name
    failed, attempted = doctest.testfile(
        str(page), module_relative=False, optionflags=doctest.ELLIPSIS, encoding="utf-8"
    )
    assert attempted
    assert not failed
