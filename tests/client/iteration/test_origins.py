"""Skipping steps, and finding the records behind one."""

import re
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import exact, in_debug_mode, plain
from support.corpora import shards, tokens, write_gzipped
from support.service import Calls

NUMBERS = Dataset.range(1, 400, name="web").map(lambda n: n - 1)
DOCUMENTS = NUMBERS.shuffle(seed=0).repeat().filter(lambda n: n % 3).map(tokens)
PIPELINES = {
    "indexed": NUMBERS.shuffle(seed=0).batch(3).batch(2),
    "zipped": Dataset.zip(NUMBERS, NUMBERS.skip(5).filter(bool)).map(lambda a, b: [a, b]).batch(2),
    "cached": NUMBERS.cache().shuffle(seed=0).batch(4),
    "packed": DOCUMENTS.pack(16, pad=-1).shuffle(5).filter(len).distribute(1, 2).batch(2),
    "streams": DOCUMENTS.pack(32, pad=-1, lookahead=9).distribute(0, 2, streams=4).batch(3),
    "streamed": shards(*[30] * 9, name="web").shuffle(seed=0).map(lambda some: some, batch_size=7).batch(5),
    "mixed": Dataset.sample_from_datasets([DOCUMENTS] * 2, length_fn=len).batch_by_tokens(
        60, padding_values=-1
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_origins_are_the_records_in_the_step(mode, name):
    dataset = PIPELINES[name]
    with dataset.iterator(1) as iterator:
        list(islice(iterator, 10))
        state, step = iterator.state_dict(), list(islice(iterator, 18))[-1]
    origins = dataset.origins(27, epoch=1)
    assert {origin.source for origin in origins} == {"web"}
    expected = set(np.ravel(step["tokens"] if isinstance(step, dict) else step).tolist()) - {-1}
    assert {origin.index for origin in origins} == expected
    assert dataset.origins(27, state=state) == origins


@pytest.mark.parametrize("name", PIPELINES)
def test_skip_lands_on_the_same_element(mode, name):
    whole = in_debug_mode(dataset := PIPELINES[name], limit=45)
    fl.enable_debug_mode(mode == "debug")
    with dataset.iterator(0) as iterator:
        assert iterator.skip(3) == 3 and exact(next(iterator)) == whole[3]
        assert (iterator.skip(0), iterator.skip(1), iterator.skip(35)) == (0, 1, 35)
        state = iterator.state_dict()
        assert exact(next(iterator)) == whole[40]
    with dataset.iterator(state=state) as iterator:
        assert exact(next(iterator)) == whole[40]


@pytest.mark.parametrize("dataset", [NUMBERS, NUMBERS.filter(lambda n: True), NUMBERS.share("skipped")])
def test_skip_stops_at_the_end(daemon, dataset):
    with dataset.iterator(0) as iterator:
        assert iterator.skip(1000) == 399 and list(iterator) == []
    with pytest.raises(fl.PipelineError, match="has 399 steps, so it has no step 399"):
        dataset.origins(399)


def test_skipped_elements_are_not_made(daemon, tmp_path):
    calls = Calls(tmp_path / "calls")
    with iter(
        Dataset.range(10**6).filter(lambda n: n % 2).map(calls.noting()).batch(5).prefetch(1)
    ) as iterator:
        iterator.skip(2000)
        assert next(iterator)[0] == 20_001
    assert [n for n in calls.seen() if 100 < n < 20_000] == []


def test_a_description_has_the_file_and_line(mode, tmp_path):
    folder = write_gzipped(tmp_path / "corpus", [30, 50], padding=30_000)
    dataset = fl.read_jsonl(folder).shuffle(seed=0).map(lambda row: row["id"]).batch(6)
    places = (re.search(r"(\d\d).jsonl.gz, line (\d+)", str(origin)) for origin in dataset.origins(4))
    assert [1000 * int(place[1]) + int(place[2]) - 1 for place in places] == plain(dataset)[4]


def test_a_plain_file_gives_positions_and_an_inner_dataset_its_lines(debug, tmp_path):
    (tmp_path / "a.txt").write_text("zero\none\ntwo\n")
    (origin,) = fl.read_text(tmp_path / "a.txt").origins(2)
    assert origin.index == 2 and "a.txt, line 3" in origin.description
    (origin,) = Dataset.list_files(f"{tmp_path}/*.txt").flat_map(fl.read_text).origins(1)
    assert "a.txt, line 2" in origin.description
