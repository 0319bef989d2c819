"""read_tokens, and memory maps in pipelines."""

import os
import struct

import numpy as np
import pytest

import feedline as fl
from support.compare import plain

TOKENS = np.arange(50, dtype=np.uint16)


def write_megatron(prefix, documents):
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array(list(map(len, sequences)), "<i4")
    np.concatenate(sequences).astype("<u2").tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(documents) + 1))
        index.write(lengths.tobytes() + (2 * (lengths.cumsum() - lengths)).astype("<i8").tobytes())
        index.write(np.cumsum([0, *map(len, documents)]).astype("<i8").tobytes())


@pytest.mark.parametrize("overlap", [0, 1, 11])
@pytest.mark.parametrize("form", ["flat", "npy", "shard", "megatron"])
def test_rows_start_every_length(mode, form, overlap, tmp_path):
    for name in "ab":
        if form == "megatron":
            write_megatron(tmp_path / name, [[TOKENS[:20]], [TOKENS[20:]]])
        elif form == "npy":
            np.save(tmp_path / name, TOKENS)
        else:
            header = np.pad(np.array([20240520, 1, 50], "<i4"), (0, 253)).tobytes() * (form == "shard")
            (tmp_path / f"{name}.bin").write_bytes(header + TOKENS.tobytes())
    rows = fl.read_tokens(tmp_path, 7, np.uint16 if form == "flat" else None, overlap)
    expected = 2 * [list(range(start, start + 7 + overlap)) for start in range(0, 44 - overlap, 7)]
    assert plain(rows) == expected and len(rows) == len(expected)
    assert sorted(np.concatenate(list(rows.shuffle().batch(5))).tolist()) == sorted(expected)
    assert rows.element_spec == fl.TensorSpec([7 + overlap], np.uint16)


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
def test_megatrons_documents(mode, suffix, tmp_path):
    write_megatron(tmp_path / "corpus", [[[1, 2], [3]], [], [[4]]])
    assert plain(fl.read_tokens(f"{tmp_path}/corpus{suffix}")) == [[1, 2, 3], [], [4]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"length": 4}, "Give dtype="),
        ({"dtype": "u2"}, "Give length="),
        ({"length": 4, "dtype": "i8"}, "Check the dtype"),
    ],
)
def test_what_a_flat_file_cannot_say_is_asked_for(arguments, message, tmp_path):
    TOKENS.tofile(tmp_path / "train.bin")
    with pytest.raises(fl.PipelineError, match=message):
        fl.read_tokens(tmp_path / "train.bin", **arguments)


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_pair_that_is_cut_anywhere_is_refused(suffix, tmp_path):
    write_megatron(tmp_path / "corpus", [[[1, 2]], [[3]]])
    for size in reversed(range((path := tmp_path / f"corpus{suffix}").stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(fl.PipelineError, match="corpus"):
            fl.read_tokens(tmp_path / "corpus")


@pytest.mark.parametrize("use", ["closure", "view", "slices", "sequence", "ranks"])
def test_a_memory_map_travels_as_its_path(daemon, use, tmp_path):
    with open(tmp_path / "train.bin", "wb") as file:
        file.write(TOKENS.tobytes())
        file.truncate(1 << 38)
    tokens = np.memmap(tmp_path / "train.bin", np.uint16, "r")
    view = np.asarray(tokens)[3:]
    dataset = {
        "closure": lambda: fl.Dataset.range(9).map(lambda n: tokens[n + 3]),
        "view": lambda: fl.Dataset.range(9).map(lambda n: view[n]),
        "slices": lambda: fl.Dataset.from_tensor_slices(tokens[3:]),
        "sequence": lambda: fl.Dataset.from_sequence(tokens[3:]),
        "ranks": lambda: fl.Dataset.range(9).map(lambda n: view[n]).filter(bool).cache().distribute(0, 2),
    }[use]()
    with iter(dataset) as iterator:
        assert next(iterator) == 3
        assert iterator.state_dict()["position"] == 1


@pytest.mark.parametrize("change", ["written privately", "replaced"])
def test_a_map_that_its_path_does_not_show_is_copied(daemon, change, tmp_path):
    np.ones(1 << 20, np.uint16).tofile(path := tmp_path / "train.bin")
    tokens = np.memmap(path, np.uint16, "c" if change == "written privately" else "r+")
    tokens[0] = 7
    if change == "replaced":
        path.unlink()
        np.ones(1 << 20, np.uint16).tofile(path)
    assert plain(fl.Dataset.range(1).map(lambda n: tokens[n])) == [7]
