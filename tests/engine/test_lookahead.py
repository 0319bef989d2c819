"""Packing and batching that look ahead for a better fit."""

import numpy as np
import pytest

import feedline as fl
from support.compare import in_debug_mode, on_daemon, read_in_legs
from support.corpora import tokens

LENGTHS = np.clip(np.random.default_rng(0).lognormal(6.2, 0.8, 3000), 20, 2040).astype(int)
CHATS = fl.Dataset.from_tensor_slices(LENGTHS).enumerate(1).map(lambda n, size: np.full(size, n, np.int32))


def test_best_fit_keeps_documents_whole_and_pads_little(daemon):
    rows = np.stack([row["tokens"] for row in CHATS.pack(2048, "error", lookahead=1000)])
    assert np.mean(rows == 0) < 0.02
    assert np.bincount(rows.ravel())[1:].tolist() == LENGTHS.tolist()
    assert sum(len(set(row) - {0}) for row in rows.tolist()) == len(LENGTHS)


def test_only_a_document_longer_than_a_row_is_split(debug):
    documents = fl.Dataset.from_sequence([[1], [2, 2], list(range(10, 21)), [3, 3, 3]])
    assert [row["tokens"].tolist() for row in documents.pack(4, lookahead=9)] == [
        [10, 11, 12, 13],
        [14, 15, 16, 17],
        [18, 19, 20, 1],
        [3, 3, 3, 0],
        [2, 2, 0, 0],
    ]


def test_like_lengths_pad_little_and_keep_the_ranks_alike(daemon):
    batches = list(CHATS.batch_by_tokens(8192, lookahead=1000))
    assert max(batch.size for batch in batches) <= 8192
    assert sorted(n for batch in batches for n in batch[:, 0]) == list(range(1, 3001))
    assert 1 - LENGTHS.sum() / sum(batch.size for batch in batches) < 0.1
    steps = np.reshape([np.count_nonzero(batch) for batch in batches][: len(batches) // 4 * 4], (-1, 4))
    assert np.mean(1 - steps.min(1) / steps.max(1)) < 0.15


@pytest.mark.parametrize("overflow", ["split", "truncate", "drop", None])
def test_both_modes_and_resumes_agree(daemon, overflow):
    documents = fl.Dataset.range(150).map(lambda n: tokens(n + 0 // (int(n) - 40)))
    if overflow:
        dataset = documents.pack(20, overflow, eos=-1, lookahead=12)
    else:
        dataset = documents.batch_by_tokens(60, lookahead=25)
    whole = in_debug_mode(dataset)
    assert on_daemon(dataset) == whole
    assert read_in_legs(dataset, [1, 2, 9, 5, 11, 6, 35, 20, 100]) == whole


def test_unpadding_keeps_each_label_within_its_document(debug):
    rows = fl.Dataset.from_sequence([[7, 8, 9], [5, 6], [4]]).pack(4, "error").batch(2)
    (batch,) = rows.map(fl.ops.unpad())
    assert batch["labels"].tolist() == [[-100, 8, 9, -100, 6, -100]]
    assert (batch["cu_seqlens"].tolist(), batch["cu_seqlens"].dtype, batch["max_seqlen"]) == (
        [0, 3, 5, 6],
        np.int32,
        3,
    )
