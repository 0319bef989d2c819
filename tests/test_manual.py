"""The manual's examples give what it says."""

import doctest
from pathlib import Path


def test_examples(mode):
    page = Path(__file__).parents[1] / "docs" / "operators.md"
    failed, attempted = doctest.testfile(
        str(page), module_relative=False, optionflags=doctest.ELLIPSIS, encoding="utf-8"
    )
    assert attempted
    assert not failed
