"""read_npy, against numpy's own reading."""

import gzip
import io
import random
from contextlib import suppress

import numpy as np
import pytest

import feedline as fl
from feedline.readers import npy
from support.compare import exact, outcomes

CUBE = np.arange(60).reshape(10, 2, 3)
ARRAYS = {
    "cube": CUBE.astype(np.float32),
    "flat": np.arange(10, dtype=np.uint8),
    "flags": CUBE % 2 == 0,
    "fortran": np.asfortranarray(CUBE),
    "big": CUBE.astype(">i4"),
    "words": np.array([f"é{n}" * n for n in range(10)]),
    "dates": np.arange(10).astype("datetime64[D]"),
    "hollow": np.zeros((10, 0)),
}


def as_batched(array):
    return array.astype(object if array.dtype.kind in "SU" else array.dtype.newbyteorder("="))


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("suffix", ["npy", "npy.gz"])
def test_rows_and_batches_of_several_files(mode, tmp_path, name, suffix):
    for number, part in enumerate(np.split(ARRAYS[name], [4, 4])):
        data = saved(np.save, np.asfortranarray(part) if name == "fortran" else part)
        (tmp_path / f"{number}.{suffix}").write_bytes(gzip.compress(data) if "gz" in suffix else data)
    (tmp_path / "README").write_text("not an array")
    dataset, expected = fl.read_npy(tmp_path), as_batched(ARRAYS[name])
    assert len(dataset) == 10
    assert exact(list(dataset)) == exact(list(expected))
    assert exact(list(dataset.batch(3))) == exact(np.split(expected, [3, 6, 9]))
    assert dataset.element_spec == fl.TensorSpec(expected.shape[1:], expected.dtype)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_archives_keep_their_arrays_in_step(mode, tmp_path, save):
    for number, rows in enumerate([slice(7), slice(7, None)]):
        save(tmp_path / f"{number}.npz", **{name: array[rows] for name, array in ARRAYS.items()})
    (batch,) = fl.read_npy(tmp_path).shuffle(seed=0).batch(10)
    order = batch["flat"]
    assert sorted(order) == list(range(10)) != list(order)
    assert exact(batch) == exact({name: as_batched(array)[order] for name, array in ARRAYS.items()})


def test_every_block_size_gives_the_same_rows(debug, tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", **ARRAYS)
    for size in range(1, 2200, 97):
        monkeypatch.setattr(npy, "BLOCK_BYTES", size)
        (batch,) = fl.read_npy(tmp_path).batch(10)
        assert exact(batch) == exact({name: as_batched(array) for name, array in ARRAYS.items()})


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_structured_rows_with_a_version_3_header(mode, tmp_path):
    array = np.array([(1, 2.5), (3, 4.5)], [("数", ">i2"), ("x", "<f8")])
    np.save(tmp_path / "a.npy", array)
    (batch,) = fl.read_npy(tmp_path).batch(2)
    assert (batch["数"].tolist(), batch["x"].tolist()) == ([1, 3], [2.5, 4.5])
    assert [row["数"] for row in fl.read_npy(tmp_path)] == [1, 3]


def test_more_files_than_maps(debug, tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "_MOST_MAPS", 2)
    for number in range(5):
        np.save(tmp_path / f"{number}.npy", [number, number + 5])
    assert sorted(fl.read_npy(tmp_path).shuffle()) == list(range(10))


def test_columns_choose_among_unlike_arrays(debug, tmp_path):
    np.savez(tmp_path / "a.npz", x=CUBE, y=np.arange(10), test=np.arange(3), meta={"pickled": 1})
    with pytest.raises(fl.PipelineError, match=r"'meta' holds pickled objects.*columns="):
        fl.read_npy(tmp_path)
    with pytest.raises(fl.PipelineError, match=r"\(3,\).*columns="):
        fl.read_npy(tmp_path, ["x", "test"])
    with pytest.raises(fl.PipelineError, match="no array 'z'"):
        fl.read_npy(tmp_path, ["z"])
    (tmp_path / "p.yaml").write_text("pipeline:\n  - read_npy: {path: a.npz, columns: [y]}\n")
    assert list(fl.from_yaml(tmp_path / "p.yaml")) == [{"y": n} for n in range(10)]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not how a .npy"),
        (saved(np.save, CUBE)[:-1], "needs 480 bytes, but has 479"),
        (saved(np.save, np.array([{}])), "pickled"),
        (saved(np.save, CUBE) * 2, "a second array"),
        (saved(np.savez, x=np.full(9000, 7, np.uint8)).replace(b"\7\7PK", b"\7\6PK"), "Bad CRC"),
        (saved(np.save, 3), "first axis"),
        (saved(np.save, CUBE[:, 0]), "rows of one kind"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(tmp_path, data, words):
    np.save(tmp_path / "a.npy", CUBE)
    (tmp_path / "b.npy").write_bytes(data)
    with pytest.raises(fl.PipelineError, match=words) as caught:
        fl.read_npy(tmp_path)
    assert "b.npy" in str(caught.value)


def test_rows_lost_from_a_cut_stream_fail_in_their_places(mode, tmp_path):
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress(saved(np.save, CUBE)[:-1]))
    np.save(tmp_path / "b.npy", CUBE)
    dataset = fl.read_npy(tmp_path)
    results = outcomes(iter(dataset))
    assert len(results) == len(dataset) == 20
    assert "a.npy.gz, row 9" in results[9][1]
    assert results[10:] == list(map(exact, CUBE))


def test_a_second_array_in_a_compressed_file_is_an_error(debug, tmp_path):
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress(saved(np.save, CUBE) * 2))
    assert "a second array" in outcomes(iter(fl.read_npy(tmp_path)))[-1][1]


def test_a_changed_file_changes_the_fingerprint_and_is_not_read(mode, tmp_path):
    np.save(tmp_path / "a.npy", CUBE)
    dataset = fl.read_npy(tmp_path)
    before = dataset.fingerprint()
    assert len(list(dataset)) == 10
    np.save(tmp_path / "a.npy", CUBE[:1])
    assert dataset.fingerprint() != before
    with pytest.raises(fl.ElementError, match="has changed"):
        list(dataset)


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_read_or_refused(debug, tmp_path):
    rng = random.Random(0)
    intact = [
        saved(np.save, CUBE),
        *(saved(save, x=CUBE, y=CUBE) for save in (np.savez, np.savez_compressed)),
    ]
    for number in range(400):
        data = bytearray(rng.choice(intact))
        data[rng.randrange(rng.choice([128, len(data)]))] = rng.choice([rng.randrange(256), *b"09-,OU"])
        (path := tmp_path / f"{number}").write_bytes(data)
        with suppress(fl.PipelineError):
            dataset = fl.read_npy(path)
            assert len(outcomes(iter(dataset))) == len(dataset)
