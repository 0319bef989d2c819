"""What can be an element, and what `batch` makes of it."""

import threading
from collections import namedtuple

import numpy as np
import pytest
import torch

import feedline as fl
from feedline import Dataset
from support.compare import exact, plain
from support.values import VALUES, Box, Point


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_arrives_as_it_was_made(mode, value):
    assert [exact(element) for element in Dataset.range(9).map(lambda _: value)] == [exact(value)] * 9


def test_unlike_values_in_one_dataset(mode):
    assert [exact(element) for element in Dataset.from_sequence(VALUES * 70)] == [
        exact(v) for v in VALUES * 70
    ]


def test_batch_stacks_python_values_to_64_bits_and_text_to_objects(mode):
    rows = [
        {"n": 1, "f": 0.5, "s": "a\0", "l": [1, 2], "o": Box(1)},
        {"n": 2, "f": 1, "s": "bcd", "l": [3, 4], "o": None},
    ]
    (batch,) = Dataset.from_sequence(rows).batch(2)
    assert exact(batch) == exact(
        {
            "n": np.array([1, 2], np.int64),
            "f": np.array([0.5, 1.0], np.float64),
            "s": np.array(["a\0", "bcd"], object),
            "l": np.array([[1, 2], [3, 4]]),
            "o": np.array([Box(1), None], object),
        }
    )


def test_a_later_large_sample_is_not_cast_to_the_first_ones_dtype(mode):
    samples = Dataset.range(3).map(
        lambda n: np.full(30_000, n + 0.5 if n else 0, np.float32 if n else np.uint8)
    )
    (batch,) = samples.batch(3)
    assert batch.dtype == np.float32
    assert batch[:, -1].tolist() == [0, 1.5, 2.5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [3, 20_000])
def test_tensors_arrive_as_tensors(mode, dtype, size):
    table = torch.arange(4).to(dtype)[:, None].repeat(1, size)
    for rows in (Dataset.from_tensor_slices(table), Dataset.range(4).map(lambda n: table[n])):
        assert torch.equal(torch.stack(list(rows)), table)
        assert torch.equal(torch.cat(list(rows.batch(3))), table)


def test_writing_to_inputs_and_results_harms_no_later_epoch(mode):
    def subtract(row):
        row -= 1
        return row

    for source in (Dataset.from_tensor_slices(np.ones((3, 2))), Dataset.from_sequence([np.ones(2)] * 3)):
        for _ in range(2):
            for row in source.map(subtract).repeat(2):
                assert row.tolist() == [0, 0]
                row += 5


def test_a_component_is_mapped_alone(mode):
    pairs = Dataset.from_tensor_slices(([1, 2], {"a": [3, 4]}))
    assert plain(pairs.map(lambda x: -x, component=0)) == [(-1, {"a": 3}), (-2, {"a": 4})]
    assert plain(pairs.map(lambda _, d: d).map(lambda x: -x, component="a")) == [{"a": -3}, {"a": -4}]
    with pytest.raises(fl.ElementError, match="no component 2 in a tuple of 2"):
        pairs.map(abs, component=2).peek()


def test_output_signature_is_declared_and_enforced(mode):
    dataset = Dataset.range(3).map(lambda n: [0] * n, output_signature=fl.TensorSpec([1], np.int32))
    assert dataset.element_spec == fl.TensorSpec([1], np.int32)
    assert exact(dataset.skip(1).peek()) == exact([np.zeros(1, np.int32)])
    with pytest.raises(fl.ElementError, match=r"shape \(0,\), but output_signature declares \(1,\)"):
        dataset.peek()


def test_a_result_that_cannot_travel_fails_only_its_element(daemon):
    iterator = iter(Dataset.range(3).map(lambda n: threading.Lock() if n == 1 else n))
    assert next(iterator) == 0
    with pytest.raises(fl.ElementError, match=r"index 1.*cannot be sent on"):
        next(iterator)
    assert list(iterator) == [2]


def test_a_large_integer_beside_a_float_is_not_rounded(mode):
    (batch,) = Dataset.from_sequence([2**53 + 1, 1.5]).batch(2)
    assert batch.tolist() == [2**53 + 1, 1.5]


def test_a_sparse_tensor_passes_through(mode):
    sparse = Dataset.range(1).map(lambda _: torch.eye(2).to_sparse())
    ((found,),) = sparse.filter(lambda _: True).batch(1).iterator(0)
    assert found.is_sparse and found.to_dense().tolist() == [[1, 0], [0, 1]]


def test_a_component_may_be_a_named_tuples_field(mode):
    (found,) = Dataset.range(1).map(lambda n: Point(1, 2)).map(lambda y: -y, component="y").iterator(0)
    assert (found.x, found.y) == (1, -2)


def test_a_named_tuple_with_a_field_called_values_can_be_resumed(debug):
    sparse = namedtuple("Sparse", ["indices", "values"])
    dataset = Dataset.from_tensor_slices(sparse(np.arange(3), np.arange(3) * 10))
    rows = iter(dataset)
    next(rows)
    assert [row.values for row in dataset.iterator(state=rows.state_dict())] == [10, 20]
