"""A DataLoader goes on from its state as if it had never stopped."""

import io
import json

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils import data

import feedline as fl
from support.loader_cases import (
    QUIET,
    SAMPLERS,
    Counting,
    Made,
    Noise,
    Resumable,
    Sharded,
    augment,
    exact,
    read,
    seed_all,
    set_epoch,
)
from support.service import Calls

pytestmark = QUIET
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1}]


def train(loader, first_epoch=0):
    """Return each step's batch and the trainer's own draw. After each step and epoch, also the state."""
    steps, states = [], []
    for epoch in range(first_epoch, 3):
        set_epoch(loader, epoch)
        for batch in loader:
            steps.append((exact(batch), torch.rand(1).item()))
            states.append((epoch, len(steps), loader.state_dict()))
        states.append((epoch + 1, len(steps), loader.state_dict()))
    return steps, states


@settings(max_examples=30, phases=[Phase.generate])
@given(
    st.sampled_from([Made, Made, Sharded, Resumable]),
    st.sampled_from(SAMPLERS),
    st.sampled_from(WORKERS),
    st.data(),
)
def test_the_rest_of_a_run_is_the_same_after_a_resume(dataset, sampler, workers, choices):
    def make():
        noise = Noise()
        made = dataset(11, lambda n: (augment(n), noise(n)))
        return fl.torch.DataLoader(made, 2, **workers, **(sampler(11) if dataset is Made else {}))

    seed_all(0)
    whole, states = train(make())
    for epoch, done, state in choices.draw(st.lists(st.sampled_from(states[:-1]), min_size=2, max_size=2)):
        seed_all(1)
        resumed = make()
        resumed.load_state_dict(json.loads(json.dumps(state)))
        rest, later_states = train(resumed, epoch)
        assert rest == whole[done:]
    epoch, more, state = later_states[0]
    resumed.load_state_dict(state) if dataset is Made else (resumed := make()).load_state_dict(state)
    assert train(resumed, epoch)[0] == whole[done + more :]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Made, Resumable])
def test_no_sample_is_loaded_twice(tmp_path, dataset, workers):
    calls, loader = Calls(tmp_path / "calls"), fl.torch.DataLoader(dataset(20), 2, num_workers=workers)
    iterator = iter(loader)
    had = torch.cat([next(iterator) for _ in range(3)]).tolist()
    resumed = fl.torch.DataLoader(dataset(20, calls.noting()), 2, num_workers=workers)
    resumed.load_state_dict(loader.state_dict())
    assert read(resumed) == read(iterator)
    assert calls.seen().keys().isdisjoint(had) and set(calls.seen().values()) == {1}


def test_a_sampler_with_a_state_is_not_read_again():
    loader, resumed = (fl.torch.DataLoader(Made(20), 2, sampler=Counting(20)) for _ in range(2))
    iterator = iter(loader)
    read(iterator, 4)
    resumed.load_state_dict(loader.state_dict())
    assert read(resumed) == read(iterator) and resumed.sampler.given == 12


class Stepper:
    """An iterator with a state, as torchdata's samplers and datasets give."""

    def __init__(self, given):
        self.done, self.given = 0, given

    def __iter__(self):
        return self

    def __next__(self):
        if self.done == 12:
            raise StopIteration
        self.done += 1
        self.given.append(self.done - 1)
        return self.done - 1

    def state_dict(self):
        return {"done": torch.tensor(self.done)}

    def load_state_dict(self, state):
        self.done = int(state["done"])


class Steps(data.IterableDataset):
    def __init__(self):
        self.given = []

    def __iter__(self):
        return Stepper(self.given)


@pytest.mark.parametrize("as_sampler", [False, True])
def test_an_iterators_own_state_is_used_and_torch_can_load_it_safely(as_sampler):
    steps, file = [Steps(), Steps()], io.BytesIO()
    loader, resumed = (
        fl.torch.DataLoader(Made(12), 2, sampler=each) if as_sampler else fl.torch.DataLoader(each, 2)
        for each in steps
    )
    read(loader, 3)
    torch.save(loader.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.cat(list(resumed)).tolist() == steps[1].given == list(range(6, 12))


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 0), (0, 2)])
def test_another_number_of_workers_gets_the_same_samples_and_new_draws(before, after):
    loader, resumed = (
        fl.torch.DataLoader(Made(20, augment), shuffle=True, num_workers=n) for n in (before, after)
    )
    iterator = iter(loader)
    batches = [next(iterator) for _ in range(7)]
    resumed.load_state_dict(loader.state_dict())
    batches += resumed
    assert sorted(int(batch[0]) for batch in batches) == list(range(20))
    assert len({float(batch[2]) for batch in batches}) == 20


def test_a_closed_iterator_has_not_finished_its_epoch():
    loader, resumed = (fl.torch.DataLoader(Made(3)) for _ in range(2))
    iterator = iter(loader)
    next(iterator)
    iterator.close()
    assert list(iterator) == []
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat(list(resumed)).tolist() == [1, 2]


def test_a_state_before_the_first_epoch_resumes_with_the_same_order_and_yields_to_set_epoch():
    loader, resumed = (fl.torch.DataLoader(Made(20), shuffle=True) for _ in range(2))
    resumed.load_state_dict(loader.state_dict())
    assert read(loader) == read(resumed)
    loader, resumed = (fl.torch.DataLoader(Made(7), **SAMPLERS[4](7)) for _ in range(2))
    resumed.load_state_dict(loader.state_dict())
    for each in (loader, resumed):
        set_epoch(each, 4)
    assert read(loader) == read(resumed)


@pytest.mark.parametrize("workers", WORKERS)
def test_a_rank_goes_on_from_rank_0s_state_with_its_own_order(monkeypatch, workers):
    def make(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        seed_all(0)
        own = torch.Generator().manual_seed(rank)
        return fl.torch.DataLoader(
            Made(99), 2, sampler=data.RandomSampler(range(99), True, 8, own), generator=own, **workers
        )

    _, states = train(make(0))
    whole, _ = train(make(1))
    for epoch, done, state in states[:-1:3]:
        resumed = make(1)
        resumed.load_state_dict(state)
        assert train(resumed, epoch)[0] == whole[done:]


def test_another_number_of_ranks_is_refused_within_an_epoch(monkeypatch):
    def make(ranks):
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        return fl.torch.DataLoader(Made(12), sampler=data.DistributedSampler(range(12), ranks, 0))

    _, states = train(make(2))
    resumed = make(3)
    resumed.load_state_dict(states[1][2])
    with pytest.raises(fl.PipelineError, match="on 2 ranks, and now there are 3"):
        iter(resumed)
    resumed.load_state_dict(states[6][2])
    assert len(read(resumed)) == 4


def test_a_state_that_does_not_fit_or_is_damaged_is_refused():
    loader = fl.torch.DataLoader(Made(7), 2)
    read(loader, 1)
    edited = loader.state_dict()
    edited["progress"]["batches"] = 2
    other = fl.torch.DataLoader(Made(7), 3).state_dict()
    for state in (None, {"feedline_loader_state": 9}, {"feedline_loader_state": 1}, edited, other):
        with pytest.raises(fl.PipelineError):
            loader.load_state_dict(state)
