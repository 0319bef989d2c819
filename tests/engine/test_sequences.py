"""Padding, bucketing and packing sequences of differing lengths."""

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset, TensorSpec
from support.compare import plain, plain_value

pytestmark = pytest.mark.usefixtures("mode")

DOCUMENTS = [[1, 2, 3], [4], [], [5, 6, 7, 8, 9]]
documents = Dataset.from_sequence(DOCUMENTS)


def first_error(dataset):
    """What comes before the first error, and its message."""
    before = []
    with pytest.raises(fl.ElementError) as caught:
        before.extend(map(plain_value, dataset))
    return before, str(caught.value)


def test_padded_batch():
    assert plain(documents.padded_batch(3)) == [[[1, 2, 3], [4, 0, 0], [0, 0, 0]], [[5, 6, 7, 8, 9]]]
    fixed = documents.map(lambda row: (row, len(row))).padded_batch(
        3, ([4], []), (-1, 0), drop_remainder=True
    )
    assert plain(fixed) == [([[1, 2, 3, -1], [4, -1, -1, -1], [-1] * 4], [3, 1, 0])]
    assert fixed.element_spec == (TensorSpec((3, 4), np.int64), TensorSpec((3,), np.int64))
    assert plain(Dataset.from_sequence([["a"], ["b", "c"]]).padded_batch(2)) == [[["a", ""], ["b", "c"]]]


def test_padding_values_may_name_only_some_fields():
    both = documents.take(2).map(lambda row: {"ids": row, "labels": row})
    assert plain(both.padded_batch(2, padding_values={"labels": -100})) == [
        {"ids": [[1, 2, 3], [4, 0, 0]], "labels": [[1, 2, 3], [4, -100, -100]]}
    ]
    assert "['label']" in first_error(both.padded_batch(2, padding_values={"label": -100}))[1]
    assert "['label']" in first_error(both.pack(4, pad={"label": -100}))[1]


def test_a_filler_is_never_rounded_or_wrapped():
    small = documents.map(lambda row: np.array(row, np.uint8))
    for dataset in (
        small.padded_batch(2, None, 0.5),
        small.pack(4, eos=np.int64(300)),
        small.pack(4, pad=-1),
    ):
        assert "which uint8 cannot hold" in first_error(dataset)[1]


def test_lists_that_differ_in_length_have_a_spec():
    rows = Dataset.range(1, 4).flat_map(lambda n: Dataset.from_sequence([[1] * n]))
    assert rows.element_spec == rows.concatenate(documents).element_spec == TensorSpec((None,), np.int64)


def test_bfloat16_is_padded_and_cast_by_value():
    torch = pytest.importorskip("torch")
    rows = Dataset.from_sequence([torch.ones(n, dtype=torch.bfloat16) for n in (1, 2)])
    assert plain(rows.padded_batch(2, padding_values=2.5)) == [[[1, 2.5], [1, 1]]]
    assert rows.pack(4, pad=2.5).get_single_element()["tokens"].tolist() == [1, 1, 1, 2.5]
    (cast,) = rows.take(1).map(lambda row: row, output_signature=TensorSpec((None,), np.float32))
    assert (cast.dtype, cast.tolist()) == (torch.float32, [1])


def test_ragged_batch():
    dataset = documents.ragged_batch(4, row_splits_dtype=np.int32)
    ragged = dataset.map(lambda r: r, output_signature=dataset.element_spec).get_single_element()
    assert (ragged.values.tolist(), ragged.row_splits.tolist()) == (list(range(1, 10)), [0, 3, 4, 4, 9])
    assert (ragged.row_splits.dtype, ragged.row_lengths().tolist()) == (np.int32, [3, 1, 0, 5])
    assert (ragged[1:3].to_list(), ragged[-1].tolist(), ragged[9:].to_list()) == ([[4], []], DOCUMENTS[3], [])
    assert plain(dataset.unbatch()) == DOCUMENTS


def test_buckets():
    assert plain(
        documents.bucket_by_sequence_length(len, [3, 7], [2, 2, 2], pad_to_bucket_boundary=True)
    ) == [
        [[4, 0], [0, 0]],
        [[1, 2, 3, 0, 0, 0], [5, 6, 7, 8, 9, 0]],
    ]
    alike = Dataset.from_sequence([[1], [2, 3], [4]]).bucket_by_sequence_length(
        len, [2], [2, 2], no_padding=True
    )
    assert plain(alike) == [[[1], [4]], [[2, 3]]]


def test_the_token_budget_counts_padding():
    assert plain(documents.batch_by_tokens(6)) == [[[1, 2, 3], [4, 0, 0]], [[]], [[5, 6, 7, 8, 9]]]
    assert plain(documents.batch_by_tokens(9, collate_fn=len)) == [3, 1]


def test_an_error_comes_after_all_earlier_documents():
    assert first_error(documents.batch_by_tokens(4))[0] == [[[1, 2, 3]], [[4], [0]]]
    before, message = first_error(documents.pack(3, "error"))
    assert [sequence["tokens"] for sequence in before] == [[1, 2, 3], [4, 0, 0]]
    assert "index 3" in message


def test_pack_marks_documents():
    packed = documents.pack(4, eos=99, pad=-1)
    assert plain(packed.batch(9)) == [
        {
            "tokens": [[1, 2, 3, 99], [4, 99, 99, 5], [6, 7, 8, 9], [99, -1, -1, -1]],
            "segment_ids": [[1, 1, 1, 1], [1, 1, 2, 3], [1, 1, 1, 1], [1, 0, 0, 0]],
            "positions": [[0, 1, 2, 3], [0, 1, 0, 0], [0, 1, 2, 3], [0, 0, 0, 0]],
        }
    ]
    assert packed.output_shapes == {"tokens": (4,), "segment_ids": (4,), "positions": (4,)}


@pytest.mark.parametrize(
    ("overflow", "tokens"), [("truncate", [[1, 2, 3, 4], [5, 6, 7, 8]]), ("drop", [[1, 2, 3, 4]])]
)
def test_pack_can_keep_documents_whole(overflow, tokens):
    assert [sequence["tokens"] for sequence in plain(documents.pack(4, overflow))] == tokens


@pytest.mark.parametrize("length", [1, 7, 64])
def test_pack_loses_no_token(length):
    rows = [np.arange(n * 7 % 23) + n for n in range(60)]
    dataset = Dataset.from_sequence(rows).map(lambda row: {"input_ids": row, "labels": -row})
    packed = dataset.pack(length, eos=1000).batch(10_000).get_single_element()
    real = packed["segment_ids"] > 0
    assert packed["input_ids"][real].tolist() == [token for row in rows for token in (*row, 1000)]
    assert packed["labels"][real].tolist() == [token for row in rows for token in (*-row, 1000)]
    assert real[:-1].all()
