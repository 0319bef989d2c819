"""Row 0 of a batch is row 0 in every column."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import feedline as fl
from feedline import Dataset, TensorSpec


def table(lengths):
    return [
        {
            "id": n,
            "tags": [n, n + 1],
            "words": [f"w{n}{k}" for k in range(length)],
            "sentences": [[f"s{n}"] * (k + 1) for k in range(length)],
            "messages": [{"role": f"r{k}", "content": f"c{n}", "box": [n, k]} for k in range(length)],
            "spans": [[n], [n, n]],
        }
        for n, length in enumerate(lengths)
    ]


def listed(value):
    if isinstance(value, dict):
        return {key: listed(part) for key, part in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    return list(map(listed, value)) if isinstance(value, list | np.ndarray | fl.Ragged) else value


def rows_of(batches):
    return [
        {name: listed(column[n]) for name, column in batch.items()}
        for batch in batches
        for n in range(len(batch["id"]))
    ]


@pytest.fixture(params=["jsonl", "parquet", "sequence"])
def read(request, tmp_path):
    def read(rows):
        path = tmp_path / "rows"
        if request.param == "jsonl":
            path.write_text("\n".join(map(json.dumps, rows)))
            return fl.read_jsonl(path)
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
            return fl.read_parquet(path)
        return Dataset.from_sequence(rows)

    return read


@pytest.mark.parametrize("lengths", [[2, 2, 2, 2], [2, 0, 3, 1]])
def test_lists_stay_in_their_rows(mode, read, lengths):
    rows = table(lengths)
    dataset = read(rows)
    for batches in (
        dataset.batch(2),
        dataset.batch(3).rebatch(2),
        dataset.batch(2).rebatch([1, 3]),
        dataset.cache().batch(4),
        dataset.window(2).flat_map(lambda columns: Dataset.zip(columns).batch(2)),
    ):
        assert rows_of(batches) == rows
    assert list(map(listed, dataset.batch(3).unbatch())) == rows
    assert dataset.batch(2).output_shapes == dict.fromkeys(rows[0], (None,)) | {"tags": (None, 2)}


def test_padded_and_ragged_batches_keep_rows_too(mode, read):
    rows = table([1, 2])
    dataset = read(rows)
    padded = rows[0] | {
        "words": ["w00", ""],
        "sentences": [["s0", ""], ["", ""]],
        "messages": [*rows[0]["messages"], None],
        "spans": [[0, 0], [0, 0]],
    }
    for batches in (
        dataset.padded_batch(2),
        dataset.batch_by_tokens(9),
        dataset.bucket_by_sequence_length(lambda row: 1, [5], [2, 2]),
    ):
        first, second = rows_of(batches)
        assert first == padded and second["messages"] == rows[1]["messages"]
    assert rows_of(dataset.ragged_batch(2)) == rows


def test_a_window_keeps_a_column_of_messages_whole(mode, read):
    rows = table([1, 2])
    (window,) = read(rows).window(2)
    assert list(map(listed, window["messages"])) == [row["messages"] for row in rows]


def test_lists_beside_a_large_array_and_in_tuples(mode):
    rows = Dataset.range(3).map(lambda n: (np.full(1 << 14, n), ["w"] * int(n), [int(n), 7], {"n": [n, n]}))
    images, words, tags, extra = rows.batch(3).get_single_element()
    assert (images[:, 0].tolist(), words.tolist()) == ([0, 1, 2], [[], ["w"], ["w", "w"]])
    assert (tags.tolist(), extra["n"].tolist()) == ([[0, 7], [1, 7], [2, 7]], [[0, 0], [1, 1], [2, 2]])


def test_lists_of_arrays_and_whole_elements_are_structure(mode):
    def views(n):
        return [n, {"views": [np.full(1, n), np.full(2, n)]}, ([n, -n], n)]

    numbers, parts, (inputs, _) = Dataset.range(3).map(views).batch(3).get_single_element()
    assert [view.shape for view in parts["views"]] == [(3, 1), (3, 2)]
    assert listed([numbers, inputs]) == [[0, 1, 2], [[0, 1, 2], [0, -1, -2]]]


def test_unbatch_splits_a_list_of_lists_by_row(mode):
    batch = {"words": [["a", "b"], ["c", "d"]], "tags": [[1, 2], [3, 4]]}
    assert list(map(listed, Dataset.from_sequence([batch]).unbatch())) == [
        {"words": ["a", "b"], "tags": [1, 2]},
        {"words": ["c", "d"], "tags": [3, 4]},
    ]


def test_no_number_is_rounded_and_none_is_left_unpadded(debug):
    odd = [{"n": [2**60 + 1, 0.5]}, {"n": [1, None]}]
    assert Dataset.from_sequence(odd).batch(2).get_single_element()["n"].tolist() == [row["n"] for row in odd]
    with pytest.raises(fl.ElementError, match="pad them"):
        list(Dataset.from_sequence([{"n": [1]}, {"n": [1, 2]}]).batch(2))


def test_writing_to_a_batchs_lists_leaves_a_cache_alone(mode):
    def spoil(batch):
        batch["objects"][0][0]["box"] += 1
        return batch["objects"][0][0]["box"].tolist()

    spoilt = (
        Dataset.range(2)
        .map(lambda n: {"objects": [{"box": np.zeros(1 << 12, int)}]})
        .cache()
        .batch(1)
        .map(spoil)
    )
    assert {box[0] for _ in range(2) for box in spoilt} == {1}


class Image(torch.Tensor):
    pass


@pytest.mark.parametrize("size", [2, 1 << 14])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_subclasses_of_tensor_stack(debug, size, dtype):
    images = Dataset.range(2).map(lambda n: torch.full((size,), int(n), dtype=dtype).as_subclass(Image))
    assert type(next(iter(images))) is Image
    for batches in (images.batch(2), images.padded_batch(2), images.batch(1).rebatch(2)):
        (batch,) = batches
        assert (type(batch), batch.dtype, batch[:, -1].tolist()) == (torch.Tensor, dtype, [0, 1])
    assert images.ragged_batch(2).get_single_element().values.shape == (2 * size,)
    assert next(iter(images.prefetch_to_device("meta"))).is_meta


def test_subclasses_of_tensor_stack_in_workers(daemon):
    batches = Dataset.range(4).map(lambda n: torch.nn.Parameter(torch.full((1 << 13,), float(n)))).batch(2)
    assert [batch[:, 0].tolist() for batch in batches] == [[0, 1], [2, 3]]
    assert batches.element_spec == TensorSpec((None, 1 << 13), np.float32)
