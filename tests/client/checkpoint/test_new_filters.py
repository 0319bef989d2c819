"""Resuming with strict=False, when a filter is new or has changed."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import debugging, through_json
from support.corpora import shards, tokens

LENGTH = 300
NUMBERS, STREAMED = Dataset.range(LENGTH), shards(*[30] * 10)
SHAPES = {
    "last": lambda keep: keep(NUMBERS.shuffle(seed=0)),
    "batched": lambda keep: keep(NUMBERS.shuffle(seed=0)).batch(3),
    "before a shuffle of files": lambda keep: keep(STREAMED).shuffle(seed=0).batch(2),
    "before a buffer": lambda keep: keep(NUMBERS).shuffle(40, seed=0).batch(3),
    "before a second filter": lambda keep: keep(NUMBERS).filter(np.isfinite).shuffle(9, seed=0),
    "before lists": lambda keep: keep(NUMBERS).map(lambda some: some, batch_size=16),
    "repeated": lambda keep: keep(NUMBERS.shuffle(seed=0)).repeat(2).shuffle(20, seed=0).batch(9),
    "flattened": lambda keep: (
        keep(NUMBERS).flat_map(lambda n: Dataset.from_sequence([n] * 3)).shuffle(11, seed=0)
    ),
    "packed": lambda keep: keep(NUMBERS).map(tokens).pack(16, pad=-1).distribute(0, 1).batch(2),
    "best fit": lambda keep: keep(STREAMED).map(tokens).pack(32, pad=-1, lookahead=30),
    "mixed": lambda keep: Dataset.sample_from_datasets(
        [keep(NUMBERS.shard(2, n)).map(tokens) for n in range(2)], length_fn=len
    ).pack(20, pad=-1),
}


def counted(elements):
    arrays = (np.ravel(each["tokens"] if isinstance(each, dict) else each) for each in elements)
    return Counter(n for array in arrays for n in array.tolist() if n >= 0)


def read(dataset, state, count, in_place):
    with debugging(in_place), dataset.iterator(0, state, strict=False) as iterator:
        return counted(islice(iterator, count)), through_json(iterator.state_dict())


def without(divisor):
    return lambda dataset: dataset.filter(lambda n: n % divisor != 1)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("first", ["none", "another"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_filter_takes_effect_at_once_and_nothing_repeats(daemon, shape, first, in_place):
    before = SHAPES[shape](without(1000) if first == "another" else lambda dataset: dataset)
    _, state = read(before, None, 37, in_place)
    rest, _ = read(before, state, None, in_place)
    changed, found = SHAPES[shape](without(2)), Counter()
    for leg, count in enumerate([0, 2, 5, None]):
        more, state = read(changed, state, count, in_place != leg % 2)
        found += more
    assert found == {n: times for n, times in rest.items() if n % 2 != 1}


def test_a_filter_that_keeps_everything_changes_nothing(daemon):
    def rows(dataset, state):
        with dataset.iterator(state=state, strict=False) as iterator:
            return [batch["tokens"].tolist() for batch in iterator]

    before = SHAPES["packed"](lambda dataset: dataset)
    _, state = read(before, None, 20, False)
    assert rows(SHAPES["packed"](lambda dataset: dataset.filter(np.isfinite)), state) == rows(before, state)


def test_a_new_filter_may_come_before_a_shuffle_of_positions(mode, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(100)))
    lines = fl.read_text(tmp_path / "a.txt").map(int)
    with iter(lines.map(abs).shuffle(seed=0).distribute(0, 1)) as iterator:
        list(islice(iterator, 30))
        state, rest = iterator.state_dict(), list(iterator)
    changed = lines.filter(lambda n: n % 2).map(abs).shuffle(seed=0).distribute(0, 1)
    with changed.iterator(state=state, strict=False) as iterator:
        found, state = list(islice(iterator, 9)), iterator.state_dict()
    assert [*found, *changed.iterator(state=state)] == [n for n in rest if n % 2]


def test_streams_take_a_new_filter_on_other_ranks(daemon):
    def run(keep, rank, ranks):
        return keep(STREAMED.shuffle(seed=0).repeat()).shuffle(4, seed=0).distribute(rank, ranks, streams=2)

    legs = [read(run(lambda dataset: dataset, rank, 2), None, 20, False) for rank in range(2)]
    legs += [read(run(without(2), rank, 2), legs[rank][1], 10, False) for rank in range(2)]
    legs.append(read(run(without(2), 0, 1), fl.merge_states([state for _, state in legs[2:]]), 30, False))
    assert sum((counts for counts, _ in legs), Counter()).most_common(1)[0][1] == 1
    assert all(n % 2 == 0 for counts, _ in legs[2:] for n in counts)
    with pytest.raises(fl.PipelineError, match="merge_states"):
        run(without(2), 0, 1).iterator(state=legs[2][1])


def test_a_variable_keeps_its_present_value(mode):
    blocked = fl.Variable("blocked", [])
    dataset = NUMBERS.filter(lambda n: n not in blocked.read()).shuffle(50, seed=0)
    with iter(dataset) as iterator:
        list(islice(iterator, 100))
        state, rest = iterator.state_dict(), list(iterator)
    blocked.assign(rest[:20])
    assert list(dataset.iterator(state=state)) == rest
    assert sorted(dataset.iterator(state=state, strict=False)) == sorted(rest[20:])


@pytest.mark.parametrize(
    "later",
    [
        lambda ds: ds.shuffle(seed=0),
        lambda ds: ds.cache(),
        lambda ds: ds.shard(2, 0),
        lambda ds: ds.batch(2).shuffle(3),
    ],
)
def test_a_change_that_could_repeat_elements_is_refused(debug, later):
    _, state = read(later(without(3)(NUMBERS)), None, 5, True)
    with pytest.raises(fl.PipelineError, match=r"depends on what it kept before.*add a filter after"):
        read(later(without(2)(NUMBERS)), state, 1, True)


def test_a_strict_resume_says_how_to_accept_it(debug):
    with pytest.raises(fl.PipelineError, match="strict=False"):
        without(2)(NUMBERS).iterator(state=NUMBERS.iterator().state_dict())
