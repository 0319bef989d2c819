"""The format on disk, with real files and processes."""

import collections
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import PipelineError, TensorSpec
from feedline.storage import ChunkStore, abort_save, begin_save, commit_save, open_saved
from feedline_protocol.elements.ragged import Ragged
from support.compare import exact
from support.values import VALUES, Point

GOLDEN = Path(__file__).parents[2] / "compat/stored/saves/every-tag"
Pair = collections.namedtuple("Pair", "left right")
# Never change these or the golden folder: it stands for what users have already saved.
GOLDEN_VALUES = [
    (None, True, -7, 2**80, 1.5, "größe\udcff", b"\0"),
    {"image": np.arange(6, dtype=np.uint8).reshape(2, 3), 7: [np.float16(2), np.datetime64("2020-01-02")]},
    Pair(np.array(["a", None], object), np.array(["a", "bcd"])),
    complex(1, 2),
    "compressed " * 50,
]
GOLDEN_SPEC = {"image": TensorSpec((None, 3), np.uint8), "text": TensorSpec(None, object)}


def read(chunk_store, indices=None):
    return chunk_store.read(np.array(range(len(chunk_store)) if indices is None else indices, np.int64))


def fill(chunk_store, *bounds):
    for start, stop in bounds:
        chunk_store.write(start, list(range(start, stop)))
    return chunk_store


def chunk_files(folder):
    return sorted(Path(folder).glob("*.chunk"))


def save(path, values, class_names=None, spec=None):
    chunk_store = begin_save(path)
    chunk_store.write(0, values)
    commit_save(path, chunk_store, len(values), class_names, spec)
    return chunk_store


def python(code, *arguments):
    preamble = "import os, sys, numpy as np\nfrom feedline.storage import *\n"
    return subprocess.Popen([sys.executable, "-c", preamble + code, *map(str, arguments)])


@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_every_kind_of_element_comes_back_exactly(tmp_path, compression):
    more = [-(2**63), 2**64 - 1, -(2**63) - 1, bytearray(b"a"), np.str_("a"), np.bool_(True), {(1, 2): {3}}]
    more += [np.array([[b"a", (1, 2)]], object), np.array([1], ">i2"), collections.OrderedDict(a=1)]
    values = VALUES + more
    ChunkStore(tmp_path, compression).write(0, values)
    back = read(ChunkStore(tmp_path))
    assert exact(back) == exact(values)
    assert list(map(type, back)) == list(map(type, values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_come_back_as_tensors(tmp_path, dtype):
    values = [torch.arange(6).reshape(2, 3).T.to(dtype), torch.ones((), dtype=dtype)]
    ChunkStore(tmp_path).write(0, values)
    for back, value in zip(read(ChunkStore(tmp_path)), values, strict=True):
        assert back.dtype == dtype and torch.equal(back, value)


def test_ragged_rows_come_back(tmp_path):
    ChunkStore(tmp_path).write(0, [Ragged(np.arange(3), np.array([0, 1, 3]))])
    (back,) = read(ChunkStore(tmp_path))
    assert back.to_list() == [[0], [1, 2]] and back.values.flags.writeable


def test_a_list_that_holds_itself(tmp_path):
    loop = []
    loop += [loop, loop]
    ChunkStore(tmp_path).write(0, [loop])
    (back,) = read(ChunkStore(tmp_path))
    assert back[1] is back


def test_arrays_are_private_and_writable(tmp_path):
    chunk_store = ChunkStore(tmp_path)
    chunk_store.write(0, [(np.zeros(3), np.zeros(2, [("a", "i4")]))])
    first, second = read(chunk_store, [0, 0])
    first[0][:] = first[1]["a"][:] = 1
    assert not second[0].any() and not second[1]["a"].any() and not read(chunk_store)[0][0].any()


def test_compression_shrinks_the_files(tmp_path):
    ChunkStore(tmp_path, "GZIP").write(0, [np.zeros(100_000)])
    assert chunk_files(tmp_path)[0].stat().st_size < 10_000
    with pytest.raises(PipelineError, match="None or 'GZIP', not 'ZIP'"):
        ChunkStore(tmp_path, "ZIP")


def test_an_element_that_cannot_be_stored_is_named(tmp_path):
    with pytest.raises(PipelineError, match="element 11 cannot be stored"):
        ChunkStore(tmp_path).write(10, [1, (n for n in ())])
    assert not os.listdir(tmp_path)


def test_a_gap_ends_the_prefix_and_a_reader_sees_it_grow(tmp_path):
    chunk_store, reader = ChunkStore(tmp_path / "new"), ChunkStore(tmp_path / "new")
    assert (chunk_store.stored(), chunk_store.total(), chunk_store.finish(9)) == (0, None, False)
    fill(chunk_store, (6, 9), (0, 3))
    assert (chunk_store.stored(), chunk_store.finish(9), chunk_store.total(), read(reader)) == (
        3,
        False,
        None,
        [0, 1, 2],
    )
    with pytest.raises(PipelineError, match="no element 4"):
        read(reader, [4])
    fill(chunk_store, (2, 6))
    assert read(reader, [8, 0, 4, 5, 4]) == [8, 0, 4, 5, 4]
    assert chunk_store.finish(9) and chunk_store.total() == 9 and not chunk_store.finish(8)
    assert reader.describe(7) == f"{chunk_files(chunk_store.folder)[2]}, row 1"
    assert read(pickle.loads(pickle.dumps(reader))) == list(range(9))


def test_an_empty_chunk_store_can_be_whole(tmp_path):
    chunk_store = ChunkStore(tmp_path / "new")
    assert chunk_store.finish(0) and chunk_store.total() == 0 and read(chunk_store) == []


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(1, 6)), max_size=8))
def test_any_overlapping_chunks(tmp_path_factory, spans):
    chunk_store = fill(ChunkStore(tmp_path_factory.mktemp("store")), *((a, a + n) for a, n in spans))
    length = min(set(range(20)) - {row for a, n in spans for row in range(a, a + n)})
    assert chunk_store.stored() == length and not chunk_store.finish(length + 1)
    assert chunk_store.finish(length) and read(chunk_store) == list(range(length))


def test_finishing_keeps_one_copy_and_does_not_disturb_a_reader(tmp_path):
    reader = fill(ChunkStore(tmp_path), (0, 3), (3, 7), (7, 11))
    assert read(reader) == list(range(11))
    (tmp_path / "notes.txt").touch()
    assert fill(ChunkStore(tmp_path), (0, 6), (6, 12)).finish(12)
    assert len(chunk_files(tmp_path)) == 2 and (tmp_path / "notes.txt").exists()
    assert read(reader, [4, 10]) == [4, 10]


def test_fillers_at_once_all_succeed(tmp_path):
    code = """
store, step = ChunkStore(sys.argv[1]), int(sys.argv[2])
for start in range(0, 300, step):
    rows = list(range(start, min(start + step, 300)))
    store.offer(np.arange(start, start + len(rows)), rows, None, None)
    assert store.read(np.arange(rows[-1] + 1)) == list(range(rows[-1] + 1))
assert store.finish(300) and store.read(np.arange(300)) == list(range(300))
"""
    assert [filler.wait() for filler in [python(code, tmp_path, step) for step in (7, 7, 11)]] == [0] * 3
    assert ChunkStore(tmp_path).total() == 300


def test_finishers_at_once_agree(tmp_path):
    fill(ChunkStore(tmp_path), (0, 4), (4, 9), (0, 5), (5, 9))
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: ChunkStore(tmp_path).finish(9), range(8)))
    assert read(ChunkStore(tmp_path)) == list(range(9))


def test_a_killed_writer_leaves_nothing_that_counts(tmp_path):
    chunk_store = fill(ChunkStore(tmp_path), (0, 2))
    code = "os.fsync = lambda _: os.kill(os.getpid(), 9)\nChunkStore(sys.argv[1]).write(2, [2, 3])"
    assert python(code, tmp_path).wait() == -signal.SIGKILL
    assert chunk_store.stored() == 2 and len(os.listdir(tmp_path)) == 2
    assert fill(chunk_store, (2, 4)).finish(4) and not list(tmp_path.glob(".*"))


def test_a_write_that_runs_out_of_room_leaves_nothing(tmp_path):
    code = f"""
import resource
resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))
try:
    ChunkStore(sys.argv[1]).write(0, [bytes(5000)])
except OSError as error:
    sys.exit(7 if error.filename == sys.argv[1] else 1)
"""
    assert python(code, tmp_path).wait() == 7
    assert not os.listdir(tmp_path)


def test_every_flipped_byte_is_found(tmp_path):
    chunk_store = ChunkStore(tmp_path, "GZIP")
    chunk_store.write(0, [1, Point(np.arange(2), "b"), "a" * 100])
    (path,) = chunk_files(tmp_path)
    intact = path.read_bytes()
    for at in range(len(intact)):
        for bits in (0x01, 0xFF):
            path.write_bytes(intact[:at] + bytes([intact[at] ^ bits]) + intact[at + 1 :])
            with pytest.raises(PipelineError, match=path.name):
                read(chunk_store)


def test_a_damaged_row_fails_alone(tmp_path):
    chunk_store = ChunkStore(tmp_path)
    chunk_store.write(0, [b"first", b"second", b"third"])
    (path,) = chunk_files(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"second", b"sekond"))
    assert read(chunk_store, [2, 0]) == [b"third", b"first"]
    with pytest.raises(PipelineError, match=r"row 1 fails its checksum.*delete"):
        read(chunk_store, [1])


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 30)])
def test_a_lost_chunk_is_named_and_can_be_refilled(tmp_path, harm):
    chunk_store = fill(ChunkStore(tmp_path), (0, 3), (3, 6), (6, 9))
    chunk_store.finish(9)
    harm(path := chunk_files(tmp_path)[1])
    assert (chunk_store.total(), chunk_store.stored(), read(chunk_store, [8, 0])) == (None, 3, [8, 0])
    with pytest.raises(PipelineError, match=path.name):
        read(chunk_store, [4])
    assert fill(chunk_store, (3, 5), (5, 7)).finish(9) and read(chunk_store) == list(range(9))


def test_a_cut_chunk_of_an_unfinished_chunk_store_is_named(tmp_path):
    fill(ChunkStore(tmp_path), (0, 3))
    os.truncate(path := chunk_files(tmp_path)[0], 30)
    with pytest.raises(PipelineError, match=path.name):
        read(ChunkStore(tmp_path), [1])


def test_a_damaged_manifest_is_written_again_and_a_newer_one_is_refused(tmp_path):
    chunk_store, path = fill(ChunkStore(tmp_path), (0, 3)), tmp_path / "manifest.json"
    chunk_store.finish(3)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total": 2}))
    assert chunk_store.total() is None and chunk_store.finish(3) and chunk_store.total() == 3
    path.write_text(json.dumps({"format": "feedline-shelf", "version": 2}))
    for call in (chunk_store.total, chunk_store.stored, lambda: chunk_store.finish(3)):
        with pytest.raises(PipelineError, match=r"version 2.*Upgrade"):
            call()


def test_a_random_read_takes_only_its_own_bytes_and_keeps_no_file_open(tmp_path, monkeypatch):
    chunk_store, sizes, pread = ChunkStore(tmp_path), [], os.pread
    chunk_store.write(0, [bytes(100)] * 5000)
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))
    assert read(chunk_store, [4000, 17]) == [bytes(100)] * 2
    assert sum(sizes) < 400
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().suffix == ".chunk"]


def test_the_golden_save_opens():
    chunk_store, class_names = open_saved(GOLDEN)
    *values, tensor = read(chunk_store)
    assert exact(values) == exact(GOLDEN_VALUES) and values[2]._fields == Pair._fields
    assert tensor.dtype == torch.bfloat16 and tensor.tolist() == [1.5, 2]
    assert (class_names, chunk_store.spec(), chunk_store.total()) == (["cat", "dog"], GOLDEN_SPEC, 6)


def test_a_save_replaces_the_last_only_when_it_is_committed(tmp_path):
    first = save(tmp_path, [1, 2], ["a"])
    abandoned, busy = fill(begin_save(tmp_path), (0, 1)), begin_save(tmp_path)
    os.utime(abandoned.folder, (0, 0))
    second = fill(begin_save(tmp_path), (0, 3))
    with pytest.raises(PipelineError, match="holds 3 of 4"):
        commit_save(tmp_path, second, 4, None, None)
    assert read(open_saved(tmp_path)[0]) == [1, 2]
    commit_save(tmp_path, second, 3, None, None)
    abort_save(tmp_path, second)
    chunk_store, class_names = open_saved(tmp_path)
    assert (read(chunk_store), class_names) == ([0, 1, 2], None)
    assert sorted(map(str, tmp_path.glob("shelf-*"))) == sorted([busy.folder, second.folder])
    with pytest.raises(PipelineError, match="later save"):
        read(first, [0])


def test_an_empty_save_keeps_its_spec(tmp_path):
    spec = Point(TensorSpec((None, 2), np.int8), {"k": TensorSpec((), str)})
    save(tmp_path, [], spec=spec)
    chunk_store = pickle.loads(pickle.dumps(open_saved(tmp_path)[0]))
    assert len(chunk_store) == 0 and chunk_store.spec() == spec and type(chunk_store.spec()) is Point


def test_a_fingerprint_follows_the_content(tmp_path):
    save(tmp_path / "a", [1, 2])
    save(tmp_path / "b", [1, 3])
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    a, b, copy = (open_saved(tmp_path / name)[0].__fingerprint__() for name in ("a", "b", "copy"))
    assert a == copy != b


def test_folders_that_cannot_be_loaded_or_saved_to(tmp_path):
    def refused(call, path, text):
        with pytest.raises(PipelineError, match=text):
            call(path)

    path = tmp_path / "data"
    refused(open_saved, path, "does not exist")
    chunk_store = begin_save(path)
    refused(open_saved, path, "has not finished")
    abort_save(path, chunk_store)
    assert not os.listdir(path)
    refused(open_saved, tmp_path, "not a dataset that Feedline saved")
    refused(begin_save, tmp_path, "holds 'data'")
    os.truncate(chunk := chunk_files(save(path, [1]).folder)[0], 5)
    refused(open_saved, path, chunk.name)
    refused(begin_save, chunk, "not a folder")
    (path / "feedline-save.json").write_text(json.dumps({"format": "feedline-save", "version": 2}))
    refused(open_saved, path, "Upgrade")
    refused(begin_save, path, "Upgrade")
