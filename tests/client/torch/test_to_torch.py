"""`to_torch()`, and the batched reads of `from_sequence`."""

import json
from itertools import islice

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.session.leases import mapping_at


def shuffled(**seed):
    return fl.Dataset.range(12).shuffle(**seed).batch(4)


def read(batches):
    return [batch.tolist() for batch in batches]


def test_arrays_become_tensors_and_text_stays(mode):
    rows = [{"x": np.full(2, n, np.float16), "word": str(n), "n": n} for n in range(2)]
    (batch,) = tensors = fl.Dataset.from_sequence(rows).batch(2).to_torch()
    assert len(tensors) == 1
    assert (batch["x"].dtype, batch["n"].dtype) == (torch.float16, torch.int64)
    assert batch["x"].tolist() == [[0, 0], [1, 1]] and list(batch["word"]) == ["0", "1"]
    (ragged,) = fl.Dataset.range(3).map(np.arange).ragged_batch(3).to_torch()
    assert torch.equal(ragged.values, torch.tensor([0, 0, 1])) and torch.is_tensor(ragged.row_splits)
    assert read(fl.Dataset.range(3, 4).map(lambda n: np.arange(n)[::-1]).to_torch()) == [[2, 1, 0]]


def test_tensors_lie_in_the_shared_blocks(daemon):
    kept = list(fl.Dataset.range(4).map(lambda n: np.full(1 << 18, n)).to_torch())
    assert mapping_at(kept[0].data_ptr())
    assert [tensor.unique().tolist() for tensor in kept] == [[0], [1], [2], [3]]


@pytest.mark.parametrize("cut", range(4))
def test_it_resumes_with_the_seed_that_was_drawn(mode, cut):
    first = shuffled().to_torch()
    first.set_epoch(2)
    iterator = iter(first)
    read(islice(iterator, cut))
    state = json.loads(json.dumps(first.state_dict()))
    expected = [read(iterator), read(first)]
    resumed = shuffled().to_torch()
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert [read(resumed) for _ in expected] == expected


@pytest.mark.parametrize("cut", [1, 3])
def test_set_epoch_keeps_only_a_state_of_that_epoch(debug, cut):
    pipeline = shuffled(seed=0)
    tensors = pipeline.to_torch()
    read(islice(tensors, cut))
    state = tensors.state_dict()
    for epoch, skipped in [(0, cut), (5, 0)]:
        tensors.load_state_dict(state)
        tensors.set_epoch(epoch)
        assert read(tensors) == read(pipeline.iterator(epoch))[skipped:]


def test_pytorchs_loader_takes_it_only_without_workers(debug):
    wrapped = torch.utils.data.DataLoader(shuffled(seed=0).to_torch(), batch_size=None)
    assert [read(wrapped), read(wrapped)] == [read(shuffled(seed=0).iterator(epoch)) for epoch in (0, 1)]
    for loader in (torch.utils.data.DataLoader, fl.torch.DataLoader):
        with pytest.raises(fl.FeedlineError, match="num_workers=0"):
            list(loader(shuffled().to_torch(), batch_size=None, num_workers=1))


def test_batched_reads_are_used_and_a_bad_record_fails_alone(daemon):
    class Rows:
        def __init__(self, bad):
            self.bad = bad

        def __len__(self):
            return 2048

        def __getitem__(self, index):
            return self.__getitems__([index])[0]

        def __getitems__(self, indices):
            if self.bad in indices:
                raise ValueError("torn")
            return [(index, len(indices)) for index in indices]

    assert max(sizes.max() for _, sizes in fl.Dataset.from_sequence(Rows(None)).batch(16)) > 1
    good = fl.Dataset.from_sequence(Rows(20)).ignore_errors()
    assert [index for index, _ in good] == [n for n in range(2048) if n != 20]
