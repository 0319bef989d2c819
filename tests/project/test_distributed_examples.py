"""The examples that feed several trainers, run as their docstrings say."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from support.examples import EXAMPLES, output, python


def test_sweep(daemon, tmp_path):
    for colour in ("red", "blue"):
        (tmp_path / colour).mkdir()
        for n in range(40):
            Image.new("RGB", (80 + n, 80), colour).save(tmp_path / colour / f"{n}.jpg")
    trials = list(map(json.loads, output(python(EXAMPLES / "sweep.py", tmp_path)).splitlines()))
    assert [(trial["batch_size"], trial["images"]) for trial in trials] == [(n, 240) for n in (8, 16, 32, 64)]
    assert all(trial["loss"] < np.log(2) / 2 for trial in trials)


def test_language_model(daemon):
    pytest.importorskip("tokenizers")
    fetched = python(
        "-c", "from tokenizers import Tokenizer; Tokenizer.from_pretrained('distilbert/distilgpt2')"
    )
    if fetched.returncode:
        pytest.skip(f"cannot fetch distilbert/distilgpt2: {fetched.stderr[-300:]}")
    steps = list(map(json.loads, output(python(EXAMPLES / "language_model.py")).splitlines()))
    assert [step["shape"] for step in steps] == [[4, 128]] * 20

    before, after = ("".join(step["text"] for step in half) for half in (steps[:10], steps[10:]))
    assert before.count("Story") > 4 * before.count("def") and after.count("def") > 2 * after.count("Story")
    *documents, _ = (before + after).split("<|endoftext|>")
    assert len(set(documents)) == len(documents)
    whole = (
        r"Story (\d+): the ferry left at dawn with \1 crates of pears\.|def add_(\d+)\(x\): return x \+ \2"
    )
    assert all(re.fullmatch(whole, document) for document in documents)
