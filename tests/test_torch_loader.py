"""fl.torch.DataLoader, against PyTorch's."""

import io
import itertools
import json
import os
import random
import signal
import time
from collections import OrderedDict, namedtuple
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import feedline as fl
from compare import debugging

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")

Pair = namedtuple("Pair", "left right")


@pytest.fixture(scope="module", autouse=True)
def sent_by_value():
    """As a script's classes are, so that workers need not import the test tools."""
    module = __import__(__name__)
    cloudpickle.register_pickle_by_value(module)
    yield
    cloudpickle.unregister_pickle_by_value(module)


def exact(value):
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.shape, value.float().tolist()
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, exact(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, list(map(exact, value))
    return type(value), value


def read(loader):
    return list(map(exact, loader))


class Made(data.Dataset):
    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class MadeTogether(Made):
    def __getitems__(self, indices):
        return [self.make(index + len(indices)) for index in indices]


class Sharded(data.IterableDataset):
    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __iter__(self):
        info = data.get_worker_info()
        numbers = range(info.id, self.length - 3 * info.id, info.num_workers) if info else range(self.length)
        return map(self.make, numbers)


SAMPLES = [
    int,
    lambda n: (np.full((40, 40), n, np.float32), n / 2, str(n), n % 2 == 0),
    lambda n: {"x": torch.full((600,), n, dtype=torch.bfloat16), "y": [np.int32(n), b"b"]},
    lambda n: OrderedDict(pair=Pair(torch.tensor(n), np.arange(3) + n)),
]
samples = st.sampled_from(SAMPLES)
batching = st.fixed_dictionaries(
    {"batch_size": st.integers(1, 5), "drop_last": st.booleans()},
    optional={"collate_fn": st.sampled_from([len, lambda rows: (data.default_collate(rows), len(rows))])},
) | st.just({"batch_size": None})
SAMPLERS = [
    lambda n: {},
    lambda n: {"shuffle": True},
    lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), 9)},
    lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    lambda n: {"sampler": [np.int64(n - 1), 0, 0]},
]


def two_epochs(kind, dataset, arguments):
    torch.manual_seed(0)
    loader, found = kind(dataset, **arguments), []
    for epoch in range(2):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        found.append(read(loader))
    return found, torch.rand(1).item(), hasattr(dataset, "__len__") and len(loader)


def test_map_style_datasets_give_pytorchs_batches(daemon):
    tables = st.integers(1, 12).map(lambda n: data.TensorDataset(torch.rand(n, 3), torch.arange(n)))

    @settings(max_examples=80)
    @given(
        st.builds(Made, st.integers(1, 12), samples)
        | st.builds(MadeTogether, st.integers(1, 12), samples)
        | tables,
        batching,
        st.sampled_from(SAMPLERS),
    )
    def check(dataset, batches, sampler):
        ours, theirs = (
            two_epochs(kind, dataset, batches | sampler(len(dataset)))
            for kind in (fl.torch.DataLoader, data.DataLoader)
        )
        assert ours == theirs

    check()


def test_iterable_datasets_give_pytorchs_batches(daemon):
    @settings(max_examples=12)
    @given(
        st.builds(Sharded, st.integers(0, 20), st.sampled_from(SAMPLES[:2])),
        batching,
        st.sampled_from([0, 1, 3]),
    )
    def check(dataset, batches, workers):
        arguments = batches | {"num_workers": workers}
        assert read(fl.torch.DataLoader(dataset, **arguments)) == read(data.DataLoader(dataset, **arguments))

    check()


class Rewinding(data.IterableDataset):
    """Its own iterator, which starts again at `iter` and once it has ended."""

    def __iter__(self):
        self.given = 0
        return self

    def __next__(self):
        self.given = (self.given + 1) % 6
        if not self.given:
            raise StopIteration
        return self.given


@pytest.mark.parametrize(
    "make",
    [
        lambda kind: kind(Rewinding(), 2),
        lambda kind: kind(Rewinding(), None),
        lambda kind: kind(Made(6), None, sampler=Rewinding()),
    ],
)
def test_an_object_that_is_its_own_iterator_is_read_once(debug, make):
    assert read(itertools.islice(make(fl.torch.DataLoader), 9)) == read(make(data.DataLoader))


def test_unbatched_rows_of_a_table_go_through_the_given_collate_fn(debug):
    table = data.TensorDataset(torch.arange(4), torch.arange(4) * 2)
    arguments = {"batch_size": None, "sampler": [[0, 1], [3, 2]], "collate_fn": data.default_collate}
    assert read(fl.torch.DataLoader(table, **arguments)) == read(data.DataLoader(table, **arguments))


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_are_told_who_they_are(mode, persistent):
    def init(number):
        data.get_worker_info().dataset.owner = number

    def make(index):
        info = data.get_worker_info()
        return index, info.id, info.num_workers, info.dataset.owner

    arguments = {"num_workers": 2, "worker_init_fn": init, "persistent_workers": persistent}
    arguments |= {"batch_sampler": [[3, 1], [0], [2, 2, 4]]}
    assert two_epochs(fl.torch.DataLoader, Made(5, make), arguments) == two_epochs(
        data.DataLoader, Made(5, make), arguments
    )
    assert data.get_worker_info() is None


def augment(index):
    """It comes to use each generator only later, which the first batch cannot show."""
    return (
        torch.rand(1).item(),
        random.random() if index > 20 else 0.0,
        np.random.rand() if index > 40 else 0.0,
    )


def test_augmentations_repeat_at_any_worker_count(daemon):
    def draws(workers, in_place=False):
        torch.manual_seed(3)
        with debugging(in_place):
            loader = fl.torch.DataLoader(Made(60, augment), 4, num_workers=workers, collate_fn=list)
            return [[*itertools.chain(*loader)] for _ in range(2)], torch.rand(1).item()

    (first, second), _ = expected = draws(0, in_place=True)
    assert draws(0) == draws(5) == expected
    drawn = [value for sample in first + second for value in sample if value]
    assert len(set(drawn)) == len(drawn) == 2 * (60 + 39 + 19)


def test_an_iterable_dataset_keeps_its_own_random_stream(daemon):
    dataset = Sharded(30, lambda _: (random.random(), torch.rand(1)))
    found = []
    for kind in (fl.torch.DataLoader, data.DataLoader):
        torch.manual_seed(0)
        found.append(read(kind(dataset, 2, num_workers=2)))
    assert found[0] == found[1]


def test_changes_between_epochs_are_seen(daemon):
    dataset = Made(3)
    loader = fl.torch.DataLoader(dataset, 8, num_workers=1, persistent_workers=True)
    assert next(iter(loader)).tolist() == [0, 1, 2]
    dataset.length, dataset.make = 2, lambda n: n - 5
    assert next(iter(loader)).tolist() == [-5, -4]


def test_an_endless_sampler_is_read_in_stretches(daemon):
    class Slow:
        def __iter__(self):
            for index in itertools.count():
                time.sleep(0.001)
                yield index

    batches = itertools.islice(fl.torch.DataLoader(Made(1), 2, sampler=Slow()), 300)
    assert torch.cat(list(batches)).tolist() == list(range(600))


def test_an_error_has_the_datasets_class_and_names_the_sample(mode):
    iterator = iter(fl.torch.DataLoader(Made(6, lambda n: {}["label"] if n == 3 else n), 2))
    assert next(iterator).tolist() == [0, 1]
    with pytest.raises(KeyError, match=r"(?s)batch 1 \(indices \[2, 3\]\).*dataset\[3\]") as caught:
        next(iterator)
    assert isinstance(caught.value, fl.ElementError)
    assert next(iterator).tolist() == [4, 5]


def test_a_dead_worker_is_survived_and_a_slow_one_times_out(start_daemon, gate):
    start_daemon(workers=1)
    iterator = iter(fl.torch.DataLoader(Made(4, gate.pause_at(2)), 2))
    os.kill(gate.wait_for_holder(), signal.SIGKILL)
    gate.open()
    assert [batch.tolist() for batch in iterator] == [[0, 1], [2, 3]]
    with pytest.raises(RuntimeError, match="timed out"):
        list(fl.torch.DataLoader(Made(1, lambda _: time.sleep(600)), num_workers=1, timeout=0.3))


def test_without_order_a_slow_batch_is_overtaken(daemon, gate):
    loader = fl.torch.DataLoader(Made(3, gate.pause_at(0)), num_workers=2, in_order=False, pin_memory=True)
    iterator = iter(loader)
    assert next(iterator).item() == 1
    gate.open()
    assert sorted(batch.item() for batch in iterator) == [0, 2]
    with pytest.raises(fl.PipelineError, match="in_order=False"):
        loader.state_dict()


RESUMED = [
    *(lambda make=make: fl.torch.DataLoader(Made(7, augment), 2, **make(7)) for make in SAMPLERS),
    lambda: fl.torch.DataLoader(Sharded(9, augment), 2, num_workers=2),
]


@pytest.mark.parametrize("make", RESUMED)
def test_it_resumes_at_every_batch(daemon, make):
    loader = make()
    read(loader)
    getattr(loader.sampler, "set_epoch", int)(1)
    iterator, whole = iter(loader), []
    states = [loader.state_dict()]
    for batch in iterator:
        whole.append(exact(batch))
        states.append(loader.state_dict())
    for cut, state in enumerate(states):
        resumed = make()
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert read(resumed) == whole[cut:]


def test_a_finished_epoch_resumes_as_the_next(daemon):
    loader, resumed, file = RESUMED[2](), RESUMED[2](), io.BytesIO()
    read(loader)
    torch.save(loader.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert read(resumed) == read(loader)


def test_a_closed_iterator_has_not_finished_its_epoch(debug):
    loader, resumed = (fl.torch.DataLoader(Made(3)) for _ in range(2))
    iterator = iter(loader)
    next(iterator)
    iterator.close()
    assert list(iterator) == []
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat(list(resumed)).tolist() == [1, 2]


def test_a_state_before_the_first_epoch_yields_to_set_epoch(debug):
    loader, expected = RESUMED[4](), data.DistributedSampler(range(7), 2, 1)
    loader.dataset.make = int
    loader.state_dict()
    for sampler in (loader.sampler, expected):
        sampler.set_epoch(4)
    assert torch.cat(list(loader)).tolist() == list(expected)


@pytest.mark.parametrize("state", [None, {"feedline_loader_state": 9}, {"feedline_loader_state": 1}, "other"])
def test_a_state_that_does_not_fit_is_refused(state):
    with pytest.raises(fl.PipelineError):
        RESUMED[0]().load_state_dict(
            fl.torch.DataLoader(Made(7), 3).state_dict() if state == "other" else state
        )


def test_a_state_of_version_1_still_resumes(debug):
    golden = json.loads((Path(__file__).parent / "compat/stored/loader-state-random.json").read_text())
    loader = fl.torch.DataLoader(Made(9, lambda n: (n, random.randrange(1000))), 2, shuffle=True)
    loader.load_state_dict(golden["state"])
    assert [[part.tolist() for part in batch] for batch in loader] == golden["rest"]
