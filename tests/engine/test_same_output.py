import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from support.compare import in_debug_mode, on_daemon
from support.pipelines import pipelines


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_random_pipelines_give_debug_modes_bytes(start_daemon, workers):
    start_daemon(workers=workers)

    @seed(workers)
    @settings(max_examples=14)
    @given(pipelines, st.integers(0, 2))
    def check(dataset, epoch):
        expected = in_debug_mode(dataset, epoch, limit=400)
        assert on_daemon(dataset, epoch, limit=400) == expected
        if dataset.cardinality() >= 0:
            assert len(expected) == min(400, dataset.cardinality())

    check()
