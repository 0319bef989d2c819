import pytest

import feedline
from conformance.run import check, load_cases

CASES = load_cases()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@pytest.mark.filterwarnings("ignore:batch's `deterministic`")
def test_gives_what_tf_data_gives(case, mode):
    check(case, feedline)
