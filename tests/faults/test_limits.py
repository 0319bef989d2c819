"""Each stated limit, from both sides."""

import os
import subprocess
import sys

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from feedline_engine.plan import MAX_DEPTH

STEPS = {
    "shuffle": lambda dataset: dataset.shuffle(3, seed=1),
    "filter": lambda dataset: dataset.filter(lambda n: True),
    "map": lambda dataset: dataset.map(lambda n: n),
    "repeat": lambda dataset: dataset.repeat(1),
}


@pytest.mark.parametrize("step", STEPS)
def test_the_deepest_pipeline_runs_and_resumes(mode, step):
    dataset = Dataset.range(20)
    for _ in range(MAX_DEPTH - 1):
        dataset = STEPS[step](dataset)
    with iter(dataset) as iterator:
        first, state = next(iterator), iterator.state_dict()
    assert sorted([first, *dataset.iterator(state=state)]) == list(range(20))
    with pytest.raises(fl.PipelineError, match="201 operators deep"):
        STEPS[step](dataset)


def test_a_length_must_fit_in_64_bits(mode):
    longest = Dataset.range(2**63 - 1)
    assert longest.skip(2**63 - 2).peek(2) == [2**63 - 2]
    for make in (lambda: longest.concatenate(longest), lambda: Dataset.range(2**40).repeat(2**40).shuffle()):
        with pytest.raises(fl.PipelineError, match=r"the limit is 2\*\*63 - 1"):
            make().peek()


def test_a_huge_exception_is_shortened(daemon):
    def fail(_):
        raise ValueError("start" + "x" * (20 << 20) + "end")

    with pytest.raises(fl.ElementError, match=r"startx+ \[[0-9,]+ characters left out\] x+end") as raised:
        Dataset.range(1).map(fail).peek()
    assert len(str(raised.value)) < 200_000
    assert raised.value.__cause__ is None


def test_a_huge_key_is_shortened_before_it_is_printed(daemon):
    with pytest.raises(fl.ElementError, match=r"KeyError: .*\[20,963,328 characters left out\]"):
        Dataset.range(1).map(lambda _: {}[bytes(20 << 20)]).peek()


def test_a_detached_daemons_log_is_bounded(tmp_path):
    script = f"""
import logging
from feedline_server.daemon.log import MOST_BYTES, log_to
log_to({str(tmp_path / "log")!r})
for _ in range(30):
    logging.warning("x" * (MOST_BYTES // 10))
print("last")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert sorted(os.listdir(tmp_path)) == ["log", "log.1"]
    assert all(path.stat().st_size < 9 << 20 for path in tmp_path.iterdir())
    assert (tmp_path / "log").read_text().endswith("last\n")


def test_a_shuffle_buffer_holds_little_more_than_its_rows(start_daemon):
    daemon = start_daemon(workers=1, memory=2 << 30)
    rows = Dataset.range(100_000).flat_map(lambda n: Dataset.from_tensor_slices(np.full((8, 512), n)))
    dataset = rows.take(60_000).shuffle(8192, seed=0).batch(500).map(lambda batch: batch[:, -1])
    got, kept = [], []
    for batch in dataset.prefetch(1).iterator(0):
        got += batch.tolist()
        kept.append(daemon.rows_kept())
    assert got == list(Dataset.range(60_000).map(lambda n: n // 8).shuffle(8192, seed=0).iterator(0))
    assert np.median(kept) < 3.5 * 8192 * 4096
