"""A state is refused if it was changed, or if any part of its source's data was."""

import copy
import json

import numpy as np
import pytest
import torch
from test_checkpoints import places_in

import feedline as fl
from feedline import Dataset
from support.compare import plain

SIZE = 300_000


def pipeline(step=1):
    return Dataset.range(40).shuffle().filter(lambda n: n % 3).shuffle(4).map(lambda n: n + step).batch(2)


def state_of(dataset):
    with dataset.iterator(0) as iterator:
        next(iterator)
        return iterator.state_dict()


def test_any_change_to_a_state_is_refused(debug):
    dataset = pipeline()
    state = state_of(dataset)
    for holder, key in list(places_in(state)):
        kept = holder[key]
        if not isinstance(kept, dict | list):
            holder[key] = not kept if kept in (None, True, False) else kept + type(kept)(1)
            with pytest.raises(fl.PipelineError, match="state"):
                dataset.iterator(state=state)
        if isinstance(holder, dict) and key != "content":
            del holder[key]
            with pytest.raises(fl.PipelineError, match="state"):
                dataset.iterator(state=state)
        holder[key] = kept
    for changed in ({"feedline_state": 1}, {"unknown": 0}):
        with pytest.raises(fl.PipelineError, match="checksum"):
            dataset.iterator(state=state | changed)


def test_the_order_of_keys_does_not_count(debug):
    dataset = pipeline()
    state = state_of(dataset)
    reordered = json.loads(json.dumps(state), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    assert plain(dataset.iterator(state=reordered)) == plain(dataset.iterator(0))[1:]


def test_deleting_an_operators_content_accepts_its_change(debug):
    state = state_of(pipeline())
    with pytest.raises(fl.PipelineError, match='delete that operator\'s "content"'):
        pipeline(2).iterator(state=state)
    expected = [[n + 1 for n in batch] for batch in plain(pipeline().iterator(state=state))]
    del state["pipeline"]["inputs"][0]["content"]
    assert plain(pipeline(2).iterator(state=state)) == expected


def test_merge_states_and_to_torch_check_it_too(debug):
    tensors = pipeline().to_torch()
    next(iter(tensors))
    state = tensors.state_dict()
    with pytest.raises(fl.PipelineError, match="checksum"):
        tensors.load_state_dict(state | {"finished": True})
    with pytest.raises(fl.PipelineError, match="checksum"):
        fl.merge_states([state | {"position": 2}])
    assert fl.merge_states([state, state]) == state


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


SOURCES = {
    "slices": Dataset.from_tensor_slices,
    "a column": lambda array: Dataset.from_tensor_slices({"x": array, "y": np.zeros(SIZE)}),
    "a tensor": lambda array: Dataset.from_tensor_slices(torch.from_numpy(array)),
    "one element": Dataset.from_tensors,
    "a sequence": Dataset.from_sequence,
    "a strided view": lambda array: Dataset.from_sequence(array[::-1]),
    "a list": lambda array: Dataset.from_sequence(array[:9000].tolist()),
    "a list of dicts": lambda array: Dataset.from_sequence([{"n": n} for n in array[:9000]]),
    "strings": lambda array: Dataset.from_tensor_slices(list(map(str, array[:9000]))),
    "an object": lambda array: Dataset.from_sequence(Rows(array)),
    "a TensorDataset": lambda array: Dataset.from_sequence(
        torch.utils.data.TensorDataset(torch.from_numpy(array))
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_that_differs_in_one_value_is_another(debug, name):
    array = np.arange(SIZE)
    state = state_of(SOURCES[name](array))
    SOURCES[name](array.copy()).iterator(state=state).close()
    array[1234] += 1
    with pytest.raises(fl.PipelineError, match=r"files or data .* have changed"):
        SOURCES[name](array).iterator(state=state)
    accepted = copy.deepcopy(state)
    del accepted["pipeline"]["content"]
    SOURCES[name](array).iterator(state=accepted).close()


def test_a_source_is_read_whole_only_for_its_first_state(debug):
    class Counted(fl.Source):
        frozen = True

        def __len__(self):
            return 3

        def read(self, indices):
            return indices.tolist()

        def __fingerprint__(self):
            looks.append(1)

    looks, per_epoch = [], []
    dataset = Dataset.from_source(Counted())
    for asks in (False, True, True):
        with iter(dataset) as iterator:
            for _ in range(2 * asks):
                iterator.state_dict()
        per_epoch.append(len(looks))
        looks.clear()
    assert per_epoch == [1, 3, 2]  # It is sampled at the start and for a state, and read whole once.


def test_a_function_that_keeps_state_has_its_own_fingerprint_and_cache(debug, tmp_path):
    plans = [Dataset.range(3).map(abs, num_parallel_calls=calls) for calls in (None, 2, fl.AUTOTUNE, 1)]
    *parallel, sequential = [dataset.fingerprint() for dataset in plans]
    assert len(set(parallel)) == 1 and sequential not in parallel
    for dataset in plans:
        list(dataset.cache(tmp_path))
    assert len(list(tmp_path.iterdir())) == 2
