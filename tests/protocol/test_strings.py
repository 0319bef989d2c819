"""Text and bytes that stay in their buffers between stages, and reach functions and trainers as objects."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline_protocol.elements.column_batches import stacked
from feedline_protocol.elements.columns import Columns, concatenate, pile, take
from feedline_protocol.elements.padding import pad, pad_vectors
from feedline_protocol.shm.segments import SegmentReader, lay_out_segment
from support.compare import exact, in_debug_mode, on_daemon


def through_the_heap(values):
    trace = (np.arange(len(values)),) * 3
    segment = lay_out_segment(values, trace)
    return SegmentReader(segment.copy_to(np.zeros(segment.size, np.uint8))).values(
        slice(0, len(values)), False
    )


def runs_of(rows):
    return st.lists(st.lists(rows, min_size=1, max_size=12), min_size=1, max_size=4)


@settings(max_examples=200, deadline=None)
@given(
    st.sampled_from(["ab", "a€\ud800", "a\0", "a\0€"]).flatmap(
        lambda letters: runs_of(st.lists(st.sampled_from(letters), max_size=3).map("".join))
    )
    | runs_of(st.binary(max_size=3)),
    st.sampled_from([1, 150, 20_000]),
    st.data(),
)
def test_rows_survive_joining_picking_batching_and_storing(runs, stretch, data):
    runs = [[row * stretch for row in run] for run in runs]
    rows = [row for run in runs for row in run]
    joined = concatenate(list(map(through_the_heap, runs)))
    assert isinstance(joined, Columns)
    assert list(joined) == rows

    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=10)) * 2
    picked, expected = take(joined, np.array(chosen)), [rows[row] for row in chosen]
    assert list(picked) == list(through_the_heap(picked)) == expected
    halves = stacked(picked, np.arange(3) * len(chosen) // 2, ())
    for batches in (halves, through_the_heap(halves)):
        assert [(batch.dtype, batch.tolist()) for batch in batches] == [
            (object, expected[: len(chosen) // 2])
        ] * 2


@pytest.mark.parametrize("width", [1, 10_000])
def test_runs_are_stored_as_if_joined(width):
    numbers = np.arange(18 * width).reshape(9, 2 * width)[:, ::2]
    texts = through_the_heap(list("abcdefghi"))
    runs = [Columns(b - a, (numbers[a:b], texts.arrays[a:b])) for a, b in [(0, 1), (1, 5), (5, 9)]]
    for rows in (pile(runs), through_the_heap(pile(runs))):
        assert [(row.tolist(), text) for row, text in rows] == list(zip(numbers.tolist(), texts, strict=True))


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary()])
def test_functions_and_trainers_see_arrays_of_objects(mode, tmp_path, kind):
    # A row group each of plain, wide, NUL-holding and long text.
    texts = [f"{word}{n}" * (n % 3) for word in ("a", "é€", "\0", "long" * 200) for n in range(100)]
    table = pa.table({"text": pa.array(texts).cast(kind), "n": range(400)})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=100)
    expected = table["text"].to_pylist()
    for size in (7, 150, 400):
        batches = fl.read_parquet(path).batch(size)
        for dataset in (batches, batches.map(lambda batch: {"text": batch["text"].copy()})):
            found = [batch["text"] for batch in dataset]
            assert {(type(batch), batch.dtype) for batch in found} == {(np.ndarray, np.dtype(object))}
            assert np.concatenate(found).tolist() == expected


@pytest.mark.parametrize("longest", [0, 3, 600])
@pytest.mark.parametrize("last", [np.int32, np.int64])
def test_padding_is_the_same_for_short_long_and_mixed_rows(longest, last):
    rows = [
        np.arange(longest, dtype=np.int32)[::-1],
        np.arange(0, dtype=np.int32),
        np.ones(longest // 2, last),
    ]
    batch = pad(rows, np.empty, 700, -1)
    assert batch.dtype == last
    assert batch.tolist() == [[*row.tolist(), *[-1] * (700 - len(row))] for row in rows]


@settings(max_examples=300)
@given(
    st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4), min_size=2, max_size=4),
    st.sampled_from([np.uint8, np.int32, np.float16, np.complex128, bool, ">i4"]),
    st.sampled_from([None, -1, 3, [5], [None], [2, 2]]),
    st.sampled_from([None, 1, -1, 0.5, "x", np.array([1, 2])]),
)
def test_padding_many_batches_at_once_gives_each_or_gives_way(lengths, dtype, shape, value):
    groups = [[np.arange(1, length + 1).astype(dtype) for length in group] for group in lengths]
    rows, bounds = [row for group in groups for row in group], np.cumsum([0, *map(len, groups)])
    batches = pad_vectors(rows, bounds, np.empty, shape, value)
    if batches is None:
        assert shape is not None or value is not None
    else:
        assert exact(batches) == exact([pad(group, np.empty, shape, value) for group in groups])


@pytest.mark.parametrize("word", ["a", "é\ud800", "\0"])
def test_a_functions_text_is_batched_alike_in_both_modes(daemon, word):
    texts = fl.Dataset.range(3000).map(lambda n: word * int(n % 4))
    for dataset in (texts.batch(7), texts.batch(4).batch(3), fl.Dataset.zip(texts.batch(5), texts.batch(6))):
        assert on_daemon(dataset) == in_debug_mode(dataset)
