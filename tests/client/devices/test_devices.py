"""`prefetch_to_device` with torch. JAX's part is in tests/integrations."""

import ctypes
import json
import os
import signal

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.session.leases import mapping_at
from feedline_protocol.shm.mapping import Mapping, create_memory_file


def read(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("device", ["cpu", torch.device("meta")])
def test_arrays_arrive_on_the_device(mode, device):
    rows = fl.Dataset.from_sequence([(n, str(n)) for n in range(5)]).batch(2)
    batches = list(rows.prefetch_to_device(device))
    assert [(numbers.device, len(numbers)) for numbers, _ in batches] == [
        (torch.device(device), n) for n in (2, 2, 1)
    ]
    assert list(batches[0][1]) == ["0", "1"]


@pytest.mark.parametrize("ahead", [0, 2, 50])
def test_a_state_counts_only_what_was_received(mode, ahead):
    plain = fl.Dataset.range(20).filter(lambda n: n % 3).shuffle(4, seed=0).batch(3)
    whole, placed = read(plain.iterator(0)), plain.prefetch_to_device("cpu", ahead)
    iterator = placed.iterator(0)
    for cut in range(len(whole) + 1):
        state = json.loads(json.dumps(iterator.state_dict()))
        assert read(placed.iterator(state=state)) == read(plain.iterator(state=state)) == whole[cut:]
        next(iterator, None)


def test_a_failure_keeps_its_place(mode):
    iterator = (
        fl.Dataset.range(3).map(lambda n: np.int64(2 // int(n - 1))).prefetch_to_device("cpu").iterator(0)
    )
    assert next(iterator) == -2
    with pytest.raises(fl.ElementError):
        next(iterator)
    assert read(iterator) == [2]


def test_elements_before_a_daemons_death_are_delivered_in_order(start_daemon):
    daemon, seen = start_daemon(workers=1), []
    iterator = (
        fl.Dataset.counter()
        .with_options(fl.Options(reconnect=0))
        .prefetch(4)
        .prefetch_to_device("cpu")
        .iterator(0)
    )
    seen.append(next(iterator))
    os.kill(daemon.pid, signal.SIGKILL)
    with pytest.raises(fl.DaemonError):
        seen.extend(iterator)
    assert read(seen) == list(range(max(3, len(seen))))
    assert iterator.state_dict()["position"] == len(seen)


def test_in_a_file(debug, tmp_path):
    path = tmp_path / "placed.yaml"
    path.write_text("options: {seed: 1}\npipeline:\n- range: 4\n- batch: 2\n- prefetch_to_device: cpu\n")
    batches = list(fl.from_yaml(path))
    assert all(map(torch.is_tensor, batches)) and read(batches) == [[0, 1], [2, 3]]


def test_mistakes_are_refused(debug):
    numbers = fl.Dataset.range(4)
    with pytest.raises(fl.PipelineError, match="must be last"):
        numbers.prefetch_to_device("cpu").with_options(fl.Options(seed=0)).batch(2)
    with pytest.raises(fl.PipelineError, match=r"takes a torch\.device"):
        numbers.prefetch_to_device(0)
    with pytest.raises(fl.PipelineError, match="buffer_size"):
        numbers.prefetch_to_device("cpu", -2)
    with pytest.raises(fl.PipelineError, match="cannot use the torch device"):
        iter(numbers.prefetch_to_device("abacus"))


def test_a_mapping_is_still_there_when_it_is_unpinned():
    descriptor, seen = create_memory_file("test"), []
    os.write(descriptor, b"7")
    mapping = Mapping(descriptor, 1)
    os.close(descriptor)
    mapping.before_unmap = lambda at=mapping.address: seen.append(ctypes.string_at(at, 1))
    del mapping
    assert seen == [b"7"]


@pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a CUDA device, and a torch that is built for one"
)
def test_cuda_copies_from_pinned_blocks_that_outlast_the_copy(daemon):
    frames = fl.Dataset.range(200).map(lambda n: np.full(1 << 20, n, np.int32))
    bounds = [torch.stack(frame.aminmax()) for frame in frames.prefetch_to_device("cuda", 4).iterator(0)]
    assert bounds[0].is_cuda and read(bounds) == [[n, n] for n in range(200)]

    from feedline.devices.cuda import CudaCopier

    copier, (frame,) = CudaCopier(torch.device("cuda", 0)), frames.take(1).peek()
    assert not copier.begin(frame)().any()
    pinned = mapping_at(frame.ctypes.data).pinned(pytest.fail)
    assert torch.from_numpy(pinned.array()).is_pinned() and not torch.from_numpy(frame).is_pinned()
    copier.wait()
