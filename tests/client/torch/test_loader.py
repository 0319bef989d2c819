"""fl.torch.DataLoader gives what PyTorch's gives."""

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

import feedline as fl
from support.loader_cases import (
    QUIET,
    SAMPLERS,
    SAMPLES,
    Made,
    MadeTogether,
    Pair,
    Rewinding,
    Sharded,
    augment,
    exact,
    leftovers,
    read,
    seed_all,
    set_epoch,
)
from support.service import wait_until

pytestmark = QUIET


def table(length, _):
    return data.TensorDataset(torch.rand(length, 3), torch.arange(length))


def datapipe(length, make):
    return IterableWrapper(range(length)).shuffle().sharding_filter().map(make)


def noisy_collate(rows):
    return data.default_collate(rows), torch.rand(1)


@settings(max_examples=80, phases=[Phase.generate])
@given(
    st.sampled_from([Made, Made, MadeTogether, table, Sharded, Rewinding, datapipe]),
    st.integers(1, 12),
    st.sampled_from(SAMPLES),
    st.sampled_from(SAMPLERS),
    st.fixed_dictionaries(
        {"batch_size": st.integers(1, 4), "drop_last": st.booleans()},
        optional={"collate_fn": st.sampled_from([len, noisy_collate])},
    )
    | st.just({"batch_size": None}),
    st.just({})
    | st.fixed_dictionaries(
        {"num_workers": st.integers(1, 3), "persistent_workers": st.booleans()},
        optional={"prefetch_factor": st.integers(1, 3), "worker_init_fn": st.just(np.random.seed)},
    ),
    st.none() | st.integers(0, 2),
)
def test_three_epochs_are_pytorchs_bit_for_bit(dataset, length, sample, sampler, batching, workers, limit):
    def run(kind):
        seed_all(length)
        made = dataset(length, augment if dataset is datapipe else sample())
        is_iterable = isinstance(made, data.IterableDataset)
        loader, found = kind(made, **batching, **workers, **({} if is_iterable else sampler(length))), []
        for epoch in range(3):
            set_epoch(loader, epoch)
            # In PyTorch, timing decides how far an IterableDataset's workers get in an epoch that is left early.
            for step, batch in enumerate(loader):
                found.append((exact(batch), torch.rand(1).item()))
                if step == limit and epoch == 1 and not is_iterable:
                    break
        return found, augment(0)

    assert run(fl.torch.DataLoader) == run(data.DataLoader)


class Image(torch.Tensor):
    pass


def odd_batch(_):
    whole = torch.arange(24.0).reshape(2, 3, 4)
    marked = whole.clone()
    marked.note = "kept"
    return {
        "views": Pair(whole[:, :-1], whole[:, 1:]),
        "channels last": torch.rand(2, 3, 60, 60).contiguous(memory_format=torch.channels_last),
        "expanded": whole[0, 0].expand(5, 4),
        "row of a table": torch.arange(10_000).reshape(100, 100)[7],
        "subclass": whole.as_subclass(Image),
        "marked": marked,
        "empty": torch.empty(0, 3),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "leaf": torch.ones(2, requires_grad=True),
        "arrays": [
            np.broadcast_to(np.arange(3), (2, 3)),
            np.asfortranarray(np.eye(3)),
            np.array(["a", "bc"]),
        ],
        "packed": torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False),
        "sparse": [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
        "nested": [torch.nested.nested_tensor([whole[0], whole[1, :2]], layout=kind) for kind in LAYOUTS],
    }


LAYOUTS = torch.strided, torch.jagged


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|invariant)")
def test_whatever_collate_fn_returns_arrives_as_it_was():
    def make(_):
        torch.manual_seed(0)
        return odd_batch(_)

    (got,), made = fl.torch.DataLoader(Made(1), num_workers=1, collate_fn=make), make(None)
    for ours, theirs in zip(got.pop("sparse"), made.pop("sparse"), strict=True):
        assert ours.layout == theirs.layout and ours.to_dense().equal(theirs.to_dense())
    for ours, theirs in zip(got.pop("nested"), made.pop("nested"), strict=True):
        assert ours.layout == theirs.layout and exact(ours.unbind()) == exact(theirs.unbind())
    made["arrays"][0] = made["arrays"][0].copy()
    assert exact(got) == exact(made)
    assert got["marked"].note == "kept" and got["leaf"].requires_grad and got["arrays"][1].flags.f_contiguous
    got["views"].left[0, 1, 0] = -1
    assert got["views"].right[0, 0, 0] == -1


def test_kept_batches_stay_right_and_the_others_reuse_their_memory():
    loader = fl.torch.DataLoader(Made(240, lambda n: (np.full(9000, n), n)), 2, num_workers=2)
    before = set(os.listdir("/dev/shm"))
    labels, places = [], set()
    for _ in range(2):
        for images, label in loader:
            labels.append(label)
            places.add(images.data_ptr())
    assert len(places) < 12 and torch.cat(labels).tolist() == [*range(240)] * 2
    kept = [images for images, _ in loader]
    read(loader)
    assert torch.cat(kept)[:, -1].tolist() == list(range(240))
    assert not any(images.is_shared() for images in kept) and set(os.listdir("/dev/shm")) <= before


def test_a_view_does_not_carry_its_whole_tensor_to_a_worker_or_back():
    class Sizes(Made):
        boxes = torch.zeros(10_000, 4)

        def __getitem__(self, index):
            return int(index), index.untyped_storage().nbytes(), self.boxes[5:5]

    loader = fl.torch.DataLoader(Sizes(99), 2, sampler=torch.arange(99), num_workers=1, collate_fn=list)
    _, (index, nbytes, boxes) = next(iter(loader))
    assert (index, nbytes, boxes.shape, boxes.untyped_storage().nbytes()) == (1, 8, (0, 4), 0)


def test_a_subclass_that_makes_its_own_iterator_gets_feedlines():
    iterator = fl.torch.DataLoader(Made(3), num_workers=1)._get_iterator()
    iterator._workers[0].kill()
    assert torch.cat(list(iterator)).tolist() == [0, 1, 2]


def test_a_collate_fn_may_keep_what_it_has_returned():
    kept = []

    def with_the_last(rows):
        kept.append(data.default_collate(rows))
        return kept[0]

    loader = fl.torch.DataLoader(
        Made(40, lambda n: torch.full((9000,), n)), 2, num_workers=1, collate_fn=with_the_last
    )
    assert {tuple(batch[:, 0].tolist()) for batch in loader} == {(0, 1)}


def test_no_process_or_memory_is_left():
    gc.collect()
    before = leftovers()
    loader = fl.torch.DataLoader(Made(40, lambda n: np.full(9000, n)), 2, num_workers=2)
    iterator = iter(loader)
    workers = iterator._workers
    next(iterator)
    del iterator
    assert [worker.exitcode for worker in workers] == [0, 0]
    read(loader)
    del loader
    wait_until(lambda: leftovers() == before)  # The thread that frees idle blocks may be looking at them.


def test_a_value_in_shared_memory_reaches_persistent_workers_and_other_changes_do_not():
    epoch = multiprocessing.Value("i", 0)
    dataset = Made(1, lambda _: (epoch.value, dataset.length))
    loader = fl.torch.DataLoader(dataset, None, sampler=[0], num_workers=1, persistent_workers=True)
    assert list(loader) == [[0, 1]]
    epoch.value = dataset.length = 5
    assert list(loader) == [[5, 1]]


def test_prefetch_factor_bounds_how_far_the_sampler_is_read():
    taken = []
    sampler = map(lambda index: taken.append(index) or index, range(99))  # noqa: C417
    iterator = iter(fl.torch.DataLoader(Made(99), sampler=sampler, num_workers=2, prefetch_factor=3))
    assert len(taken) == 6
    next(iterator)
    assert len(taken) == 7


def test_large_requests_and_a_deep_prefetch_do_not_block_each_other():
    loader = fl.torch.DataLoader(
        range(10**6), 20_000, num_workers=1, prefetch_factor=40, collate_fn=lambda rows: rows[:5000]
    )
    assert [batch[0] for batch in loader] == list(range(0, 10**6, 20_000))


def test_an_unordered_loader_does_not_wait_for_a_slow_batch(gate):
    loader = fl.torch.DataLoader(Made(4, gate.pause_at(0)), num_workers=2, in_order=False)
    iterator = iter(loader)
    assert next(iterator).item() == 1
    gate.open()
    assert sorted(batch.item() for batch in iterator) == [0, 2, 3]
    with pytest.raises(fl.PipelineError, match="in_order=False"):
        loader.state_dict()


class Pinnable:
    def __init__(self, samples):
        self.samples = samples

    def pin_memory(self):
        return [*self.samples, "pinned"]


def test_batches_are_pinned(monkeypatch):
    fakes = {"is_available": lambda: True, "current_device_index": int, "set_device_index": int}
    for name, fake in (fakes | {"current_accelerator": lambda: None}).items():
        monkeypatch.setattr(torch.accelerator, name, fake)
    if torch.__version__ < "2.7":  # It asks CUDA itself.
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for workers in (0, 2):
        loader = fl.torch.DataLoader(range(9), num_workers=workers, collate_fn=Pinnable, pin_memory=True)
        assert list(loader) == [[number, "pinned"] for number in range(9)]


@pytest.mark.parametrize(
    ("variables", "workers"),
    [({}, 32), ({"LOCAL_WORLD_SIZE": "8"}, 4), ({"SLURM_STEP_TASKS_PER_NODE": "64(x2),3"}, 1)],
)
def test_autotune_takes_this_ranks_share_of_the_cores(monkeypatch, variables, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))
    monkeypatch.setattr("feedline.torch.loader.data_loader.cpu_quota", lambda: None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    loader = fl.torch.DataLoader[int](range(9), 1, False, None, None, fl.AUTOTUNE, persistent_workers=True)
    assert loader.num_workers == workers == pickle.loads(pickle.dumps(loader)).num_workers


def test_spawned_workers_give_the_same_batches_and_nothing_is_printed_at_exit(tmp_path):
    (tmp_path / "train.py").write_text("""if True:
        import torch, feedline as fl
        class Noise(torch.utils.data.Dataset):
            def __len__(self): return 40
            def __getitem__(self, index): return torch.rand(9000)
        if __name__ == "__main__":
            firsts = []
            for context in ("spawn", "fork"):
                torch.manual_seed(0)
                loader = fl.torch.DataLoader(Noise(), 2, num_workers=1, multiprocessing_context=context)
                firsts.append((iterator := iter(loader), next(iterator)))
            print(firsts[0][1].equal(firsts[1][1]))
    """)
    done = subprocess.run(
        [sys.executable, tmp_path / "train.py"], capture_output=True, text=True, timeout=100
    )
    assert (done.stdout, done.stderr, done.returncode) == ("True\n", "", 0)


def test_a_loader_shows_in_top_with_or_without_a_daemon(daemon, address, monkeypatch):
    def loaders():
        return [job for job in daemon.status()["jobs"] if job["pipeline"] == "DataLoader(Made)"]

    with closing(iter(fl.torch.DataLoader(Made(9), num_workers=1))) as iterator:
        next(iterator)
        wait_until(lambda: [job["delivered"] for job in loaders()] == [1])
        monkeypatch.setenv("FEEDLINE_ADDRESS", address)
        wait_until(lambda: not loaders() and os.listdir(os.path.dirname(address)))
        screen = subprocess.check_output(["feedline", "top"], text=True)
        assert "no daemon" in screen and "DataLoader(Made)" in screen and str(os.getpid()) in screen
    wait_until(lambda: not os.listdir(os.path.dirname(address)))
