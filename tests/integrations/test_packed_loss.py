"""A Hugging Face model's loss on packed rows is that on the separate documents."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import feedline as fl


@pytest.mark.parametrize("has_labels", [False, True])
def test_packing_changes_no_loss(daemon, has_labels):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=50, initializer_range=0.5, use_cache=False, **sizes)
    ).eval()
    rng = np.random.default_rng(0)
    documents = [rng.integers(1, 50, length) for length in rng.integers(4, 30, 12)]
    labels = [np.where(np.arange(len(each)) < 2 * has_labels, -100, each) for each in documents]
    chats = [{"input_ids": each, "labels": own} for each, own in zip(documents, labels, strict=True)]
    rows = fl.Dataset.from_sequence(chats if has_labels else documents).pack(64, "error", lookahead=8)
    (batch,) = rows.batch(99).map(fl.ops.unpad()).to_torch()

    counts = [np.count_nonzero(own[1:] != -100) for own in labels]
    with torch.inference_mode():
        alone = [
            model(**{name: torch.tensor(field)[None] for name, field in chat.items()}).loss for chat in chats
        ]
        packed = model(batch["input_ids"], position_ids=batch["position_ids"], labels=batch["labels"]).loss
        leaking = model(batch["input_ids"], labels=batch["labels"]).loss
    assert packed.item() == pytest.approx(np.average(alone, weights=counts), rel=1e-5)
    assert leaking.item() != pytest.approx(packed.item(), rel=1e-3)
    assert sorted(batch["cu_seqlens"].diff().tolist()) == sorted(map(len, documents))
