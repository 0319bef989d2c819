import pytest

import feedline
from conformance.run import check, load_cases

GROUPS = ("core", "stream")
CASES = [case for case in load_cases() if case["group"] in GROUPS]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@pytest.mark.filterwarnings("ignore:batch's `deterministic`")
def test_gives_what_tf_data_gives(case, mode):
    check(case, feedline)
