"""A function may refill and return the same array."""

import dataclasses

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from feedline_engine.functions.reuse import shared_parts

LARGE = 1 << 12  # numbers


@dataclasses.dataclass
class Sample:
    row: np.ndarray


def refilling(form, size=3):
    out, record = np.zeros(size), {}

    def fill(n):
        out[:] = n
        record["row"] = out.copy()
        forms = {
            "array": out,
            "view": out[1:],
            "in a tuple": (out, 1),
            "in a dataclass": Sample(out),
            "dict": record,
            "seldom": out if n > 40 else out.copy(),
        }
        return forms[form]

    return fill


def first_numbers(batches):
    def rows(batch):
        batch = batch[0] if isinstance(batch, tuple) else batch["row"] if isinstance(batch, dict) else batch
        return [getattr(row, "row", row) for row in batch]

    return [int(row[0]) for batch in batches for row in rows(batch)]


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("form", ["array", "view", "in a tuple", "in a dataclass", "dict", "seldom"])
def test_each_result_keeps_its_value(mode, form, size):
    assert first_numbers(Dataset.range(200).map(refilling(form, size)).batch(8)) == list(range(200))


def test_every_kind_of_function_may_refill(mode):
    fill, numbers = refilling("array"), Dataset.range(60)

    class Rows:
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return fill(index)

    for dataset in (
        Dataset.from_sequence(Rows()),
        numbers.map(fill).shuffle(1),
        numbers.map(fill, num_parallel_calls=1),
        numbers.random_map(lambda n, _: fill(n)),
        numbers.map(lambda ns: [fill(ns[0])], batch_size=1),
        numbers.batch(1, collate_fn=lambda ns: fill(ns[0])),
        numbers.batch(20).flat_map(lambda ns: Dataset.from_tensor_slices(ns).map(fill)),
    ):
        assert first_numbers(dataset.padded_batch(8)) == list(range(60))


@pytest.mark.parametrize("through_a_view", [False, True])
def test_an_array_that_long_looked_constant_may_change(start_daemon, through_a_view):
    start_daemon(workers=1)
    mask, views = np.zeros(LARGE), []

    def mark(n):
        views.append(mask[:1])
        if n >= 500:
            (views[0] if through_a_view else mask)[0] = n if through_a_view or n % 50 == 7 else 0
        return mask

    expected = [n if n >= 500 and (through_a_view or n % 50 == 7) else 0 for n in range(800)]
    assert first_numbers(Dataset.range(800).map(mark).batch(16)) == expected


def test_a_later_function_may_write_to_a_constant(mode):
    zeros = np.zeros(LARGE)
    dataset = Dataset.range(100).map(lambda _: zeros).map(lambda row: np.add(row, 1, out=row))
    assert first_numbers(dataset.batch(8)) == [1] * 100


def test_tensors_may_be_refilled(mode):
    torch = pytest.importorskip("torch")
    tensor, array = torch.zeros(3), np.zeros(3)
    for fill in (
        lambda n: tensor.fill_(n),
        lambda n: tensor.fill_(n).detach(),
        lambda n: tensor.fill_(n)[1:],
        lambda n: tensor.fill_(n).numpy(),
        lambda n: torch.from_numpy(array).fill_(n),
    ):
        assert first_numbers(Dataset.range(40).map(fill).batch(8)) == list(range(40))


def test_new_results_and_inputs_that_are_passed_on_are_not_copied():
    torch = pytest.importorskip("torch")
    given = [np.ones(4), torch.ones(4)]

    def shifted():
        tokens = np.arange(9)
        return tokens[:-1], tokens[1:]

    for make in (
        lambda: {"image": np.ones((2, 2)).T, "tokens": [1, 2], "shape": (2, 2), "boxes": [np.ones(4)]},
        lambda: np.frombuffer(b"read-only", np.uint8),
        lambda: (torch.ones(2), torch.ones(2, 2).T, torch.ones(2).numpy()),
        lambda: (given[0][::-1], given[1][1:], given),
        shifted,
    ):
        assert not shared_parts([make(), make()], [given])


def test_threads_still_serve_a_function_that_returns_a_constant(daemon):
    row = np.arange(3)
    dataset = Dataset.range(50).map(lambda _: row, num_parallel_calls=fl.AUTOTUNE).batch(10)
    assert [batch.tolist() for batch in dataset] == [[[0, 1, 2]] * 10] * 5
