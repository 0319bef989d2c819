"""Every operator can be written in a pipeline file."""

import inspect
import textwrap

import pytest

import feedline as fl
from feedline.config import catalog
from feedline.config.schema import json_schema
from support.compare import plain

FUNCTIONS = """
import feedline as fl

def parity(x): return x % 2
def whole(key, window, size=9): return window.batch(size)
def size_of(key): return key + 1
def upto(x): return fl.Dataset.range(x)
def total(state, x): return state + x, state + x
def pairs(n): return ((i, [i] * i) for i in range(n))
def lengths(rows): return [len(rows)] * len(rows)
def invert(x): return 6 // int(x)
def halves(dataset): return dataset.shard(2, 0)
def real_tokens(row): return (row["segment_ids"] > 0).sum()
def batched(window): return window.batch(9)
"""
A, B = "{pipeline: [range: 2]}", "{pipeline: [range: [10, 13]]}"
DOCUMENTS = "from_sequence: [[1, 2, 3], [4], [5, 6]]"
CASES = [
    ([f"zip: [{A}, {B}]"], [(0, 10), (1, 11)]),
    ([f"zip: {{datasets: {{a: {A}, b: {B}}}, name: both}}"], [{"a": 0, "b": 10}, {"a": 1, "b": 11}]),
    (["range: 1", f"concatenate: {B}"], [0, 10, 11, 12]),
    ([f"sample_from_datasets: {{datasets: [{A}, {B}], weights: [0, 1], seed: 1}}"], [10, 11, 12]),
    (
        [f"sample_from_datasets: {{datasets: [{A}, {B}], weights: {{pipeline: [from_tensors: [1, 0]]}}}}"],
        [0],
    ),
    (
        [f"choose_from_datasets: {{datasets: [{A}, {B}], choice_dataset: {{pipeline: [range: 2, repeat]}}}}"],
        [0, 10, 1, 11],
    ),
    (
        [
            "range: 5",
            "group_by_window: {key_func: f:parity, reduce_func: f:whole, window_size_func: f:size_of}",
        ],
        [[0], [2], [1, 3], [4]],
    ),
    (
        [
            "range: 4",
            "group_by_window: {fn: f:parity, reduce_func: {fn: f:whole, kwargs: {size: 1}}, window_size: 2}",
        ],
        [[0], [2], [1], [3]],
    ),
    (
        [
            "from_generator: {fn: f:pairs, args: [2], "
            "output_signature: [{dtype: int32}, {shape: [null], dtype: float32}]}"
        ],
        [(0, []), (1, [1.0])],
    ),
    (["range: 4", "flat_map: f:upto", "unique", "enumerate: 1"], [(1, 0), (2, 1), (3, 2)]),
    (
        ["range: [2, 4]", "interleave: {fn: f:upto, cycle_length: auto, num_parallel_calls: auto}"],
        [0, 0, 1, 1, 2],
    ),
    (["counter: 1", "scan: {initial_state: 0, fn: f:total}", "take_while: f:parity"], [1, 3]),
    (
        ["range: 6", "filter: {fn: feedline.ops:less, with: {y: 5}}", "batch: 4", "rebatch: [1, 3]"],
        [[0], [1, 2, 3], [4]],
    ),
    (["range: 3", "window: {size: 2, shift: 1}", "flat_map: f:batched", "unbatch"], [0, 1, 1, 2, 2]),
    (["range: 3", "map: {fn: f:lengths, batch_size: 2}", "optimize: map_fusion", "apply_options"], [2, 2, 1]),
    (["range: 3", "map: f:invert", "ignore_errors: {replace: true, limit: 1}"], [6, 6, 3]),
    (["range: 3", "sample: {weights: [0, 0.5, 0], num_samples: 2}"], [1, 1]),
    (["range: 3", "rejection_resample: {fn: f:parity, target_dist: [0, 1]}"], [(1, 1)]),
    (
        [
            "range: [3, 4]",
            "enumerate: 2",
            "map_one_component: {index: 1, fn: f:invert}",
            "map_all_components: f:invert",
        ],
        [(3, 3)],
    ),
    (["range: 4", "apply: f:halves"], [0, 2]),
    (
        [DOCUMENTS, "take: 2", "padded_batch: {batch_size: 2, padded_shapes: [null], padding_values: -1}"],
        [[[1, 2, 3], [4, -1, -1]]],
    ),
    (
        [DOCUMENTS, "ragged_batch: {batch_size: 2, row_splits_dtype: int32}", "unbatch"],
        [[1, 2, 3], [4], [5, 6]],
    ),
    (
        [
            DOCUMENTS,
            "bucket_by_sequence_length: {fn: builtins:len, bucket_boundaries: [2], bucket_batch_sizes: [1, 2]}",
        ],
        [[[4]], [[1, 2, 3], [5, 6, 0]]],
    ),
    ([DOCUMENTS, "pack: {length: 3, overflow: error, lookahead: 9}", "map: f:real_tokens"], [3, 3]),
    ([DOCUMENTS, "batch_by_tokens: {max_tokens: 9, lookahead: 9}", "map: builtins:len"], [3]),
    (["range: 1", "shuffle: {seed: 0, buffer_bytes: 1MiB}", "cache: {max_bytes: 1MiB}"], [0]),
    (
        [
            "range: 4",
            "repeat",
            "distribute: {rank: 0, world_size: 1, streams: 2}",
            "take: 4",
            "batch: 4",
            "map: builtins:sum",
        ],
        [6],
    ),
    (
        [f"sample_from_datasets: {{datasets: [{{pipeline: [{DOCUMENTS}]}}], length_fn: builtins:len}}"],
        [[1, 2, 3], [4], [5, 6]],
    ),
    ([DOCUMENTS, "batch_by_tokens: 4"], [[[1, 2, 3]], [[4, 0], [5, 6]]]),
    (
        [DOCUMENTS, "pack: {length: 2, overflow: drop, eos: 9}", "take: 1"],
        [{"tokens": [4, 9], "segment_ids": [1, 1], "positions": [0, 1]}],
    ),
]
NOT_OPERATORS = {
    "to_torch",
    *("as_numpy_iterator", "iterator", "make_initializable_iterator", "make_one_shot_iterator", "peek"),
    *("cardinality", "explain", "fingerprint", "options", "origins", "set_epoch"),
    *("get_single_element", "reduce", "save"),
}


@pytest.fixture
def load(tmp_path):
    def load(steps):
        (tmp_path / "f.py").write_text(FUNCTIONS)
        (tmp_path / "p.yaml").write_text("pipeline:\n" + textwrap.indent("\n".join(steps), "  - "))
        return fl.from_yaml(tmp_path / "p.yaml")

    return load


@pytest.mark.parametrize(
    ("steps", "elements"), CASES, ids=[steps[-1].partition(":")[0] for steps, _ in CASES]
)
def test_elements(mode, load, steps, elements):
    assert plain(load(steps)) == elements


def test_a_wrong_choice_names_the_nearest(load):
    with pytest.raises(fl.PipelineError, match=r"p.yaml:3: .*Did you mean 'truncate'"):
        load([DOCUMENTS, "pack: {length: 2, overflow: trunkate}"])


def test_every_operator_is_in_the_catalog_and_the_schema():
    methods = {
        name for name, _ in inspect.getmembers(fl.Dataset, inspect.isroutine) if not name.startswith("_")
    }
    methods -= {"element_spec"}  # a cached property counts as a routine
    operators = methods - NOT_OPERATORS | {name for name in fl.__all__ if name.startswith("read_")}
    assert operators <= {each.name for each in catalog.everything()}
    steps = [json_schema()["definitions"][kind]["properties"] for kind in ("Source", "Operator")]
    assert operators <= {*steps[0], *steps[1]}
