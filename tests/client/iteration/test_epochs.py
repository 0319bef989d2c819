"""Which epoch a dataset reads next."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import feedline as fl
from feedline import Dataset
from support.compare import debugging, plain


def epoch_of(dataset):
    with iter(dataset) as iterator:
        return iterator.epoch


def scale(n, by):
    return n * by


@pytest.fixture
def shuffled():
    return Dataset.range(40).shuffle(seed=0)


def test_reading_a_relative_changes_no_order(mode, shuffled):
    train, twin = shuffled.batch(8), shuffled.batch(8)
    for epoch in range(3):
        assert plain(train) == plain(train.iterator(epoch))
        for relative in (shuffled, shuffled.take(10).batch(5), train.take(1), twin):
            plain(relative)
    assert epoch_of(twin) == 3


@pytest.mark.parametrize(
    "derive",
    [
        lambda ds, epoch: ds.shuffle(seed=1).batch(8),
        lambda ds, epoch: ds.take(4),
        lambda ds, epoch: ds.map(lambda n: n + 1),
        lambda ds, epoch: ds.map(lambda n: n + epoch),
        lambda ds, epoch: ds.batch(2 + epoch % 2),
        lambda ds, epoch: Dataset.zip(Dataset.range(40), ds),
        lambda ds, epoch: ds.split([0.5, 0.5])[0],
    ],
)
def test_a_dataset_that_is_derived_anew_counts_on(debug, shuffled, derive):
    assert [epoch_of(derive(shuffled, epoch)) for epoch in range(4)] == [0, 1, 2, 3]


def test_it_counts_on_from_another_line(mode, shuffled):
    first = plain(shuffled.map(lambda n: n + 1))
    second = plain(shuffled.map(lambda n: n + 1))
    assert first != second == [n + 1 for n in shuffled.iterator(1)]


def test_two_that_are_derived_anew_count_apart(debug, shuffled):
    def make(by):
        return shuffled.map(partial(scale, by=by)).batch(8)

    for epoch in range(3):
        assert epoch_of(make(2)) == epoch
        assert [epoch_of(make(3)), epoch_of(make(3))] == [2 * epoch, 2 * epoch + 1]


def test_shards_and_ranks_that_are_derived_in_turn_divide_one_epoch(debug, shuffled):
    for _ in range(2):
        assert sorted(n for index in range(2) for n in shuffled.shard(2, index)) == list(range(40))
        assert sorted(n for rank in range(2) for n in shuffled.distribute(rank, 2)) == list(range(40))


def test_set_epoch_reaches_what_is_derived_and_nothing_else(debug, shuffled):
    train, val = shuffled.batch(8), shuffled.take(4)
    train.set_epoch(7)
    assert [epoch_of(each) for each in (train.prefetch(), train, train, val, shuffled)] == [7, 7, 8, 0, 0]
    shuffled.set_epoch(3)
    assert [epoch_of(each) for each in (train, val, shuffled.batch(8), train)] == [3, 3, 3, 4]


def test_what_is_derived_after_a_resume_counts_on_from_it(mode, shuffled):
    with shuffled.batch(8).iterator(4) as iterator:
        state = iterator.state_dict()
    val = shuffled.take(4)
    shuffled.batch(8).iterator(state=state).close()
    assert [epoch_of(shuffled.batch(8)) for _ in range(2)] == [5, 6]
    assert epoch_of(val) == 0


def test_a_schedule_counts_on_from_a_resume(debug, shuffled):
    def make(size):
        return shuffled.batch(size)

    with make(2).iterator(4) as iterator:
        make(2).iterator(state=iterator.state_dict()).close()
    assert [epoch_of(make(size)) for size in (4, 8)] == [5, 6]


def test_an_epoch_that_cannot_start_is_not_counted(shuffled):
    with pytest.raises(fl.DaemonError):
        iter(shuffled)
    with debugging():
        assert epoch_of(shuffled) == 0


def test_threads_that_start_at_once_get_different_epochs(debug, shuffled):
    barrier = threading.Barrier(4)

    def start(_):
        barrier.wait(20)
        return epoch_of(shuffled)

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(start, range(8))) == list(range(8))


def test_a_pickled_copy_has_the_count(debug, shuffled):
    train = shuffled.batch(8)
    shuffled.set_epoch(2)
    assert epoch_of(train) == 2
    assert epoch_of(pickle.loads(pickle.dumps(train))) == epoch_of(train) == 3
