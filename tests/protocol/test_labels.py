"""Labels keep their meaning through padding, packing, joins and caches."""

import os

import numpy as np
import pytest
import torch

import feedline as fl
from feedline import Dataset
from feedline.compile import released_caches
from support.compare import plain

CHATS = [
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 1]},
    {"input_ids": [4], "labels": [4], "attention_mask": [1]},
]
chats = Dataset.from_sequence(CHATS)
PADDERS = {
    "padded_batch": lambda rows, **given: rows.padded_batch(2, **given),
    "batch_by_tokens": lambda rows, **given: rows.batch_by_tokens(6, **given),
    "buckets": lambda rows, **given: rows.bucket_by_sequence_length(lambda *_: 1, [9], [2, 2], **given),
}
padders = pytest.mark.parametrize("padded", PADDERS.values(), ids=PADDERS)


@padders
@pytest.mark.parametrize(
    ("values", "token", "label"),
    [(None, 0, -100), (7, 7, -100), ({"input_ids": 7}, 7, -100), ({"labels": -1}, 0, -1)],
)
def test_padding_is_left_out_of_the_loss(mode, padded, values, token, label):
    (batch,) = plain(padded(chats, padding_values=values))
    assert {name: rows[1] for name, rows in batch.items()} == {
        "input_ids": [4, token, token],
        "labels": [4, label, label],
        "attention_mask": [1, 0, 0],
    }


@padders
@pytest.mark.parametrize(
    "convert", [lambda n: np.ones(n, np.uint16), lambda n: torch.ones(n, dtype=torch.uint8)]
)
def test_unsigned_labels_are_widened_at_any_depth(debug, padded, convert):
    dataset = padded(Dataset.range(1, 3).map(lambda n: (n, {"input_ids": convert(n), "labels": convert(n)})))
    assert dataset.get_single_element()[1]["labels"].tolist() == [[1, -100], [1, 1]]
    assert dataset.element_spec[1]["labels"].dtype == np.int64


def test_other_labels_are_padded_as_any_field_is(debug):
    for rows, expected in [
        ([{"x": [1], "labels": [1]}, {"x": [1], "labels": [1, 2]}], [[1, 0], [1, 2]]),
        ([{"input_ids": [1], "labels": 1}, {"input_ids": [1, 2], "labels": 0}], [1, 0]),
        (
            [{"input_ids": [1], "labels": ["O"]}, {"input_ids": [1], "labels": ["O", "B"]}],
            [["O", ""], ["O", "B"]],
        ),
    ]:
        assert plain(Dataset.from_sequence(rows).padded_batch(2))[0]["labels"] == expected


def test_batch_by_tokens_takes_padding_values_in_a_file_and_across_a_state(mode, tmp_path):
    path = tmp_path / "tokens.yaml"
    path.write_text(
        "pipeline:\n- from_sequence: [[1, 2], [3], [4], [5, 6]]\n"
        "- batch_by_tokens: {max_tokens: 4, padding_values: 9}\n"
    )
    with fl.from_yaml(path).iterator(0) as iterator:
        assert next(iterator).tolist() == [[1, 2], [3, 9]]
        state = iterator.state_dict()
    assert [batch.tolist() for batch in fl.from_yaml(path).iterator(state=state)] == [[[4, 9], [5, 6]]]
    with pytest.raises(fl.PipelineError, match="collate_fn"):
        chats.batch_by_tokens(6, collate_fn=len, padding_values=0)


@pytest.mark.parametrize("eos", [99, {"input_ids": 99}, {"input_ids": 99, "labels": 99}])
@pytest.mark.parametrize("length", [1, 4, 5, 64])
def test_packing_adds_no_loss(mode, eos, length):
    documents = [
        ([1, 2, 3], [-100, 2, 3]),
        ([4, 5, 6, 7], [4, 5, -100, -100]),
        ([8], [-100]),
        ([9, 10], [9, 10]),
    ]
    rows = Dataset.from_sequence([{"input_ids": ids, "labels": labels} for ids, labels in documents])
    packed = rows.pack(length, eos=eos, pad=50).batch(99).get_single_element()
    real = packed["segment_ids"] > 0
    expected = np.array([-100, 2, 3, 99, 4, 5, -100, -100, -100, -100, -100, 9, 10, 99])
    expected[packed["positions"][real] == 0] = -100
    assert packed["labels"][real].tolist() == expected.tolist()
    assert (packed["labels"][~real] == -100).all() and (packed["input_ids"][~real] == 50).all()


def test_packing_keeps_the_first_of_labels_that_no_model_shifts(debug):
    rows = Dataset.from_sequence([np.arange(1, 4, dtype=np.uint16), np.arange(5, 8, dtype=np.uint16)])
    packed = rows.map(lambda row: {"input_ids": row[:-1], "labels": row[1:]}).pack(5)
    assert plain(packed)[0]["labels"] == [2, 3, 6, 7, -100]


def named(*names):
    dataset = Dataset.range(len(names))
    dataset.class_names = list(names)
    return dataset


JOINS = {
    "concatenate": lambda a, b: a.concatenate(b),
    "third": lambda a, b: a.concatenate(Dataset.range(1)).concatenate(b),
    "sample": lambda a, b: Dataset.sample_from_datasets([a, b]),
    "choose": lambda a, b: Dataset.choose_from_datasets([a, b], named("left", "right")),
    "streams": lambda a, b: Dataset.from_streams(lambda n: [a, b][n].repeat(), 2),
}


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_a_join_never_gives_one_label_two_names(join):
    with pytest.raises(fl.PipelineError, match="label 1 is 'cat' in one and 'bee' in another"):
        join(named("ant", "bee", "cat"), named("ant", "cat").shuffle())
    assert join(named("ant"), named("ant", "bee")).class_names == ["ant", "bee"]


def test_zip_has_class_names_only_if_its_inputs_agree():
    assert Dataset.zip(named("ant"), named("bee")).class_names is None
    assert Dataset.zip(Dataset.range(1), named("bee")).class_names == ["bee"]


def same(batch):
    return batch


def labels_of(batch):
    return batch["labels"]


words = Dataset.from_sequence([{"words": ["a", "b"]}, {"words": ["c", "d"]}])
EARLY = {
    "padded": (chats.padded_batch(2), False),
    "mapped": (chats.padded_batch(2).map(labels_of), False),
    "tokens": (chats.batch_by_tokens(6).shuffle(seed=0), False),
    "packed": (chats.pack(6), False),
    "mask": (chats.map(fl.ops.select("input_ids", "attention_mask")).padded_batch(2, None, 7), False),
    "told": (chats.padded_batch(2, padding_values={"labels": -100}), True),
    "told and packed": (chats.pack(6, pad={"labels": -100}), True),
    "no labels": (chats.map(fl.ops.select("input_ids")).padded_batch(2).map(same), True),
    "no labels, packed": (chats.map(fl.ops.select("input_ids")).pack(6), True),
    "rows kept whole": (words.batch(2), True),
}


@pytest.mark.parametrize(("dataset", "is_kept"), EARLY.values(), ids=EARLY)
def test_an_early_cache_is_filled_again_only_if_its_padding_was_wrong(debug, tmp_path, dataset, is_kept):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            released_caches, "chunk_store_folder", lambda cache, key: os.path.join(cache.folder, key)
        )
        expected = plain(dataset.cache(tmp_path))
    for _ in range(2):
        assert plain(dataset.cache(tmp_path)) == expected
        assert len(os.listdir(tmp_path)) == (1 if is_kept else 2)


def test_an_early_cache_of_transposed_lists_is_filled_again(debug, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("feedline_protocol.elements.structure.is_list_value", lambda *_: False)
        (batch,) = words.batch(2).cache(tmp_path)
        assert batch["words"][0].tolist() == ["a", "c"]
    assert plain(words.batch(2).cache(tmp_path)) == [{"words": [["a", "b"], ["c", "d"]]}]


def test_a_new_cache_of_labels_is_filled_once(mode, tmp_path):
    for _ in range(2):
        assert plain(chats.padded_batch(2).cache(tmp_path))[0]["labels"][1] == [4, -100, -100]
    assert len(os.listdir(tmp_path)) == 1
