"""Each operator's exact output, in debug mode and on a daemon."""

import inspect
import logging
import threading
from collections import Counter, namedtuple

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset, TensorSpec
from feedline.config import catalog
from support.compare import plain, plain_value

pytestmark = pytest.mark.usefixtures("mode")

numbers, items = Dataset.range, Dataset.from_sequence
Pair = namedtuple("Pair", "a b")
INT, ROW = TensorSpec((), np.int64), TensorSpec((None,), np.int64)


def not_thirds(x):
    if x % 3 == 0:
        raise ValueError(f"{x} is a third")
    return x


def with_errors(dataset):
    found = []
    with iter(dataset) as iterator:
        while True:
            try:
                found.append(plain_value(next(iterator)))
            except fl.ElementError:
                found.append("error")
            except StopIteration:
                return found


CASES = {
    "filter": (numbers(7).filter(lambda x: x % 3), [1, 2, 4, 5], INT),
    "failing filter": (numbers(2, 5).filter(not_thirds), [2, "error", 4], INT),
    "flat_map": (numbers(4).flat_map(numbers), [0, 0, 1, 0, 1, 2], INT),
    "endless interleave": (
        Dataset.counter().interleave(lambda x: Dataset.counter(x * 100), 2, 2).take(7),
        [0, 1, 100, 101, 2, 3, 102],
        INT,
    ),
    "huge interleave": (
        numbers(3).interleave(lambda x: numbers(x * 10, 10**15), 3).take(4),
        [0, 10, 20, 1],
        INT,
    ),
    "concatenate": (numbers(2).concatenate(numbers(5, 7)).concatenate(numbers(1)), [0, 1, 5, 6, 0], INT),
    "zip": (
        Dataset.zip({"a": numbers(2), "b": (numbers(3), Dataset.counter(7))}),
        [{"a": 0, "b": (0, 7)}, {"a": 1, "b": (1, 8)}],
        {"a": INT, "b": (INT, INT)},
    ),
    "named zip": (Dataset.zip(Pair(numbers(2), numbers(5, 9))).map(lambda pair: pair.b), [5, 6], INT),
    "failing zip": (Dataset.zip(numbers(2), numbers(2).map(not_thirds)), ["error", (1, 1)], (INT, INT)),
    "enumerate": (numbers(2).enumerate(5), [(5, 0), (6, 1)], (INT, INT)),
    "scan": (numbers(1, 4).scan(0, lambda s, x: (s + x, s + x)).repeat(2), [1, 3, 6, 1, 3, 6], INT),
    "take_while": (Dataset.counter().take_while(lambda x: x < 3), [0, 1, 2], INT),
    "unique": (items([3, np.array(3), np.int8(3), 1, 3]).unique(), [3, 1], INT),
    "unique dicts": (
        items([{"a": 1, "b": 2}, {"b": 2, "a": 1}]).unique(),
        [{"a": 1, "b": 2}],
        {"a": INT, "b": INT},
    ),
    "unbatch": (numbers(5).batch(2).unbatch(), [0, 1, 2, 3, 4], INT),
    "unbatch of lists": (
        items([{"t": [1, 2]}, {"t": [3, 4]}]).unbatch(),
        [{"t": n} for n in (1, 2, 3, 4)],
        {"t": INT},
    ),
    "one batch of all": (numbers(3).batch(10**12).unbatch(), [0, 1, 2], INT),
    "rebatch": (numbers(7).batch(4).rebatch([1, 2]), [[0], [1, 2], [3], [4, 5], [6]], ROW),
    "even rebatch": (numbers(5).batch(4).rebatch([2, 2], True), [[0, 1], [2, 3]], TensorSpec((2,), np.int64)),
    "failing rebatch": (
        numbers(1, 6).map(not_thirds).batch(1).rebatch([1, 2]),
        [[1], "error", [4], [5]],
        ROW,
    ),
    "generator": (
        Dataset.from_generator(
            lambda n: ([i, range(i)] for i in range(n)), args=[3], output_signature=(INT, ROW)
        ),
        [(0, []), (1, [0]), (2, [0, 1])],
        (INT, ROW),
    ),
    "typed generator": (
        Dataset.from_generator(lambda: [[1, 2], 3, [4]], np.int32, [None]),
        [[1, 2], "error", [4]],
        TensorSpec((None,), np.int32),
    ),
    "counter": (Dataset.counter(5, -2, np.int32).take(3), [5, 3, 1], TensorSpec((), np.int32)),
    "choose": (
        Dataset.choose_from_datasets([numbers(2), numbers(10, 13)], items([0, np.array(1), 2, 0, 0, 1])),
        [0, 10, "error", 1],
        INT,
    ),
    "one component": (items([(1, 2)]).map_one_component(1, float), [(1, 2.0)], (INT, TensorSpec((), float))),
    "all components": (items([(1, {"a": 2})]).map_all_components(abs), [(1, {"a": 2})], (INT, {"a": INT})),
    "lists": (numbers(5).map(lambda rows: [len(rows)] * len(rows), batch_size=2), [2, 2, 2, 2, 1], INT),
    "tuple of lists": (
        numbers(2).map(lambda rows: (rows, [7] * len(rows)), batch_size=2),
        [(0, 7), (1, 7)],
        (INT, INT),
    ),
    "dict of lists": (
        items(["a bc", "def"]).map(
            lambda rows: {"n": [list(map(len, r.split())) for r in rows]}, batch_size=8
        ),
        [{"n": [1, 2]}, {"n": [3]}],
        {"n": ROW},
    ),
    "failing list": (
        numbers(2, 5).map(lambda rows: list(map(not_thirds, rows)), batch_size=3),
        [2, "error", 4],
        INT,
    ),
    "window": (
        numbers(5).window(2, 1, 2, True).flat_map(lambda w: w.batch(2, True)),
        [[0, 2], [1, 3], [2, 4]],
        TensorSpec((2,), np.int64),
    ),
    "window of lists": (
        items([[1, 2], [3], [4]]).window(2).flat_map(lambda w: w.padded_batch(2)),
        [[[1, 2], [3, 0]], [[4]]],
        TensorSpec((None, None), np.int64),
    ),
    "group_by_window": (
        numbers(7).group_by_window(
            lambda x: x % 2 - 1, lambda _, w: w.batch(9), window_size_func=lambda k: k + 3
        ),
        [[0, 2], [1, 3, 5], [4, 6]],
        ROW,
    ),
    "limit": (numbers(7).map(not_thirds).ignore_errors(limit=2), [1, 2, 4, 5, "error"], INT),
    "replace": (numbers(7).map(not_thirds).ignore_errors(replace=True), [1, 1, 2, 2, 4, 5, 5], INT),
    "ops": (numbers(6).map(fl.ops.multiply(2)).filter(fl.ops.less(7)).batch(3), [[0, 2, 4], [6]], ROW),
}


@pytest.mark.parametrize("name", CASES)
def test_elements_and_spec(name):
    dataset, elements, spec = CASES[name]
    assert with_errors(dataset) == elements
    assert dataset.element_spec == spec


def test_unordered_interleave_keeps_each_inner_order():
    found = plain(numbers(4).interleave(lambda x: numbers(x * 50, x * 50 + 50), 3, 1, fl.AUTOTUNE, False))
    assert sorted(found, key=lambda x: x // 50) == list(range(200))


def test_skipped_elements_are_listed_and_logged(caplog):
    iterator = iter(numbers(5).map(not_thirds, name="check").ignore_errors(log_warning=True))
    with caplog.at_level(logging.WARNING):
        assert plain(iterator) == [1, 2, 4]
    skipped = iterator.stats()["skipped"]
    assert [line.partition(" failed on ")[2] for line in skipped] == [
        f"index {n}: ValueError: {n} is a third" for n in (0, 3)
    ]
    assert all("'check'" in line for line in skipped)
    assert caplog.messages == [f"Skipped an element: {line}" for line in skipped]


def test_a_window_owns_its_elements():
    first, second = numbers(4).map(lambda _: np.random.random(1)).window(2)
    one, other = iter(first), iter(first)
    value = next(one)
    before, value[0] = value[0], -1
    assert next(other)[0] == before
    assert plain(first) == plain(first) != plain(second)


def test_mixtures_follow_their_weights():
    constant = [Dataset.from_tensors(n).repeat() for n in range(3)]
    for weights in ([1, 0, 3], Dataset.from_tensors([1, 0, 3]).repeat()):
        mixed = Dataset.sample_from_datasets(constant, weights, seed=0).take(400)
        counts = Counter(first := plain(mixed))
        assert set(counts) == {0, 2}
        assert 70 < counts[0] < 130
        assert plain(mixed) == first
        anew = Dataset.sample_from_datasets(constant, weights, 0, rerandomize_each_iteration=True).take(50)
        assert plain(anew) != plain(anew)


def test_rejection_resample_reaches_its_target():
    found = plain(
        numbers(2000).rejection_resample(lambda x: int(x % 10 == 0), [0.5, 0.5], [0.9, 0.1], seed=0)
    )
    assert [x for label, x in found if label == 1] == list(range(0, 2000, 10))
    assert 360 < len(found) < 440


def test_results():
    assert numbers(5).reduce(10, lambda total, x: total + x) == 20
    assert numbers(3).apply(lambda dataset: dataset.batch(3)).get_single_element().tolist() == [0, 1, 2]
    for count, word in ((0, "none"), (2, "more")):
        with pytest.raises(fl.PipelineError, match=f"has {word}"):
            numbers(count).get_single_element()


def test_iterator_forms():
    iterator = numbers(2).make_initializable_iterator()
    with pytest.raises(fl.PipelineError, match="initializer"):
        iterator.get_next()
    for epoch in range(2):
        iterator.initializer()
        assert (iterator.epoch, iterator.get_next(), iterator.get_next_as_optional().get_value()) == (
            epoch,
            0,
            1,
        )
        assert not iterator.get_next_as_optional().has_value()

    either = fl.Iterator.from_structure(np.int64, [None])
    assert (either.output_types, either.output_shapes) == (np.int64, (None,))
    for size, batches in ((2, [[0, 1], [2]]), (3, [[0, 1, 2]])):
        either.make_initializer(numbers(3).batch(size))()
        assert plain(either) == batches
    with pytest.raises(fl.PipelineError, match="is for elements like"):
        either.make_initializer(numbers(3))


def test_rewrites_show_and_change_nothing():
    dataset = numbers(6).skip(0).map(fl.ops.add(1)).map(fl.ops.multiply(2)).batch(4)
    assert "map_vectorization" in dataset.explain()
    assert "Rewrites: none" in dataset.optimize([]).explain()
    for variant in (dataset, dataset.optimize([]), dataset.optimize("map_fusion"), dataset.apply_options()):
        assert plain(variant) == [[2, 4, 6, 8], [10, 12]]
    with pytest.raises(fl.PipelineError, match="no rewrite 'fusion'"):
        dataset.optimize(["fusion"])


class Counts:
    calls = 0

    def __call__(self, _):
        self.calls += 1
        return self.calls


class OpensOnFirstUse:
    lock = None

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.lock = self.lock or threading.Lock()
        return index


def test_a_function_with_state_starts_anew_in_each_iteration():
    dataset = numbers(3).map(Counts(), num_parallel_calls=1)
    assert (dataset.element_spec, dataset.peek()) == (INT, [1])
    with iter(dataset) as iterator:
        assert next(iterator) == 1
        state = iterator.state_dict()
    assert plain(dataset.iterator(state=state)) == [2, 3]
    assert plain(dataset) == [1, 2, 3]


def test_inferring_a_spec_leaves_objects_and_global_generators_as_they_were():
    source, table = OpensOnFirstUse(), OpensOnFirstUse()
    dataset = items(source).map(lambda n: table[n] + int(np.random.random()))
    np.random.seed(0)
    assert dataset.element_spec == INT
    assert np.random.random() == np.random.RandomState(0).random()
    assert source.lock is table.lock is None
    assert plain(dataset) == [0, 1]


def test_a_variable_that_cannot_be_copied_is_named():
    held = fl.Variable("held", threading.Lock())
    try:
        with pytest.raises(fl.PipelineError, match=r"Variable\('held'\)"):
            iter(numbers(1))
    finally:
        held.assign(0)


def test_an_iteration_sees_the_variables_that_it_started_with():
    factor, late = fl.Variable("factor", 2), fl.Variable(f"late {np.random.random()}")
    dataset = numbers(1, 3).flat_map(
        lambda x: numbers(x, x + 1).map(lambda y: (y * factor.read(), late.is_initialized()))
    )
    started = iter(dataset)
    factor.assign(10)
    late.assign(0)
    assert plain(started) == [(2, False), (4, False)]
    assert plain(dataset) == [(10, True), (20, True)]


def test_importing_a_variable_in_a_function_keeps_its_value(tmp_path, monkeypatch, mode):
    (tmp_path / f"sizes_{mode}.py").write_text(
        "import feedline as fl\nsize = fl.Variable('imported size', 3)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    fl.Variable("imported size").assign(5)
    dataset = numbers(1).map(lambda _: __import__(f"sizes_{mode}").size.read())
    assert plain(dataset) == plain(dataset) == [5]


def test_every_operator_takes_a_name():
    unnamed = [
        each.name
        for each in catalog.everything()
        if "name" not in inspect.signature(each.function).parameters
    ]
    assert unnamed == ["apply"]
    with pytest.raises(
        fl.ElementError, match=r"filter\(not_thirds\) 'sieve' at test_operators.py:\d+ failed on index 0"
    ):
        next(iter(numbers(3).filter(not_thirds, name="sieve")))
