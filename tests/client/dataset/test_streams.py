"""distribute(streams=)."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from feedline.compile.streams import divide
from support.compare import debugging, exact, in_debug_mode, on_daemon, plain, through_json
from support.corpora import shards, tokens, write_gzipped
from support.service import Calls


def run(rank, ranks):
    sources = [shards(40, 3, 90, 20, 20, name="web"), Dataset.range(1000, 1200, name="books")]
    documents = [each.shuffle(seed=0).repeat().filter(lambda n: n % 5).map(tokens) for each in sources]
    mixture = Dataset.sample_from_datasets(documents, [0.7, 0.3], length_fn=len)
    return mixture.pack(32).distribute(rank, ranks, streams=4)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_sequence_is_one_for_any_number_of_ranks(daemon, ranks):
    whole = in_debug_mode(run(0, 1), limit=120)
    for rank in range(ranks):
        assert on_daemon(run(rank, ranks), limit=120 // ranks) == whole[rank::ranks]


def test_four_ranks_resume_on_two(daemon):
    whole, states = in_debug_mode(run(0, 1), limit=200), []
    for rank in range(4):
        with run(rank, 4).iterator(0) as iterator:
            list(islice(iterator, 30))
            states.append(through_json(iterator.state_dict()))
    for rank, state in enumerate([fl.merge_states(states), states[0]]):
        with run(rank, 2).iterator(state=state) as iterator:
            assert list(map(exact, islice(iterator, 40))) == whole[120 + rank :: 2]


def test_a_rank_computes_only_its_own_share(daemon, tmp_path):
    calls = Calls(tmp_path / "calls")
    dataset = (
        shards(*[50] * 8).repeat().map(calls.noting()).filter(lambda n: True).distribute(1, 4, streams=4)
    )
    with iter(dataset) as iterator:
        assert len(set(islice(iterator, 300))) == len(calls.seen()) == 100


@pytest.mark.parametrize("streams", [1, 16])
@pytest.mark.parametrize(
    "source", ["few shards", "uneven shards", "few records", "gzipped", "plain", "list of files", "held out"]
)
def test_every_record_is_seen_about_equally_often(debug, source, streams, tmp_path):
    for number, size in enumerate([150, 5, 45]):
        (tmp_path / f"{number}.txt").write_text("".join(f"{number}-{line}\n" for line in range(size)))
    dataset = {
        "few shards": lambda: shards(300, 300),
        "uneven shards": lambda: shards(400, 3, 0, 77, *[10] * 12),
        "few records": lambda: Dataset.range(10),
        "gzipped": lambda: fl.read_jsonl(write_gzipped(tmp_path / "gz", [400, 5, 95])).map(
            lambda row: row["id"]
        ),
        "plain": lambda: fl.read_text(tmp_path / "*.txt"),
        "list of files": lambda: Dataset.list_files(f"{tmp_path}/*.txt", seed=0).flat_map(fl.read_text),
        "held out": lambda: shards(100, 150).skip(50),
    }[source]()
    records = plain(dataset)
    endless = dataset.shuffle(seed=0).repeat().distribute(0, 1, streams=streams)
    seen = Counter(plain(islice(endless, len(records) * 16)))
    assert seen.keys() == set(records)
    assert 13 <= min(seen.values()) <= max(seen.values()) <= 19


def test_many_files_stay_whole():
    sizes = np.random.default_rng(0).lognormal(18, 0.5, 1000)
    pieces = divide(sizes.tolist(), 64)
    loads = [np.dot(sizes[own[:, 0]], own[:, 2] - own[:, 1]) / 2**32 for own in pieces]
    assert np.isclose(sum(loads), sizes.sum()) and max(loads) < 1.05 * min(loads)
    assert sum(sizes[own[:, 0]].sum() for own in pieces) < 1.05 * sizes.sum()


def test_a_pipeline_that_ends_is_refused():
    with pytest.raises(fl.PipelineError, match="endless"):
        Dataset.range(9).filter(bool).distribute(streams=2)


def test_another_number_of_streams_does_not_resume():
    with debugging():
        state = Dataset.counter().distribute(0, 1, streams=2).iterator().state_dict()
        with pytest.raises(fl.PipelineError, match="streams=4, and had 2"):
            Dataset.counter().distribute(0, 1, streams=4).iterator(state=state)
