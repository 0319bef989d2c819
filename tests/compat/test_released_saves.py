"""Saves that an earlier release wrote load whole."""

import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from released_saves import PIPELINE_FILES

import feedline as fl
from support.compare import exact

HERE = Path(__file__).parent
SAVES = HERE / "stored" / "saves"


def loaded(name):
    return list(fl.Dataset.load(SAVES / name))


def test_arrays_keep_their_spec_and_class_names(mode):
    dataset = fl.Dataset.load(SAVES / "arrays")
    assert exact(list(dataset)) == exact(
        list(zip(np.eye(3, dtype=np.float32), np.array([0, 1, 0]), strict=True))
    )
    assert dataset.class_names == ["cat", "dog"]
    assert dataset.element_spec == (fl.TensorSpec((3,), np.float32), fl.TensorSpec((), np.int64))


def test_ragged_batches(mode):
    batches = loaded("ragged")
    assert {type(batch) for batch in batches} == {fl.Ragged}
    assert [batch.to_list() for batch in batches] == [[[0], [0, 1]], [[0, 1, 2], [0, 1, 2, 3]]]


def test_tensors(debug):
    assert [[(part.dtype, part.tolist()) for part in each.values()] for each in loaded("tensors")] == [
        [(torch.float32, [n, n + 1, n + 2]), (torch.bfloat16, [1.5, n])] for n in range(2)
    ]
    assert [(type(each.values), each.to_list()) for each in loaded("ragged-tensors")] == [
        (torch.Tensor, [[n], [n + 1, n + 2]]) for n in range(2)
    ]


def test_pickled_objects(mode):
    assert loaded("pickled") == [{"part": Fraction(1, n), "set": {n}} for n in (1, 2, 3)]


def test_a_class_that_was_stored_with_its_code(mode):
    if sys.version_info[:2] == (3, 11):
        assert [each.value() for each in loaded("local-class")] == [0, 2]
    else:
        with pytest.raises(fl.ElementError, match=r"ran on Python 3\.11"):
            loaded("local-class")


def test_classes_of_a_pipeline_files_folder(mode, tmp_path):
    project = shutil.copytree(HERE / "project", tmp_path / "project")
    script = [sys.executable, HERE / "released_saves.py", mode, *(SAVES / name for name in PIPELINE_FILES)]
    printed = subprocess.run(script, cwd=project, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.splitlines() == [
        "[" + ", ".join(f"Box(label='box {n}', corners=({n}, {n + 1}))" for n in range(3)) + "] user_steps",
        "[" + ", ".join(f"Pair(left={n}, right='{n}')" for n in range(3)) + "] user_steps",
    ]
