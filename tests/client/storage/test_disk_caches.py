"""cache(path), snapshot, save and load."""

import os
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import in_debug_mode, on_daemon, outcomes, plain
from support.service import Calls, run_trainer, start_trainer, wait_until

Pair = namedtuple("Pair", "left right")


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kept"


def is_whole(folder):
    return any(folder.glob("*/manifest.json"))


def varied(n):
    return {"n": n, "text": f"é{n}\0", "pair": Pair(np.arange(n % 4), None), "mixed": [int(n), b"\0", 0.5]}


@pytest.mark.parametrize(
    "keep", [Dataset.cache, lambda ds, path: ds.snapshot(path, "GZIP")], ids=["cache", "snapshot"]
)
def test_filling_resuming_and_whole_give_one_output(mode, calls, tmp_path, keep):
    def pipeline(name):
        made = Dataset.range(200).shuffle().filter(lambda n: n % 5).map(calls.noting()).map(varied)
        kept = keep(made, tmp_path / name)
        return kept, kept.shuffle(seed=1).random_map(lambda e, rng: (e, rng.random())).repeat(2)

    filling = outcomes(pipeline("a")[1].iterator(3))
    assert outcomes(pipeline("a")[1].iterator(3)) == filling
    assert calls.seen() == Counter(n for n in range(200) if n % 5)
    pipeline("b")[0].peek(5)
    assert outcomes(pipeline("b")[1].iterator(3)) == filling


def test_debug_mode_and_the_daemon_read_each_others_caches(daemon, calls, tmp_path):
    made = Dataset.range(50).map(calls.noting()).map(varied)
    assert on_daemon(made.cache(tmp_path / "a")) == in_debug_mode(made.cache(tmp_path / "a"))
    assert in_debug_mode(made.cache(tmp_path / "b")) == on_daemon(made.cache(tmp_path / "b"))
    assert set(calls.seen().values()) == {2}


def test_a_cache_that_feeds_another_keeps_its_own_order(mode, tmp_path):
    inner = Dataset.range(100).shuffle().cache(tmp_path / "inner")
    outer = inner.map(abs).cache(tmp_path / "outer")
    first = inner.peek(3)
    assert sorted(plain(outer)) == list(range(100))
    assert outer.peek(3) == first


FILLER = """
    import fcntl

    def make(n):
        with open({log!r}, "a") as log:
            log.write(f"{{n}}\\n")
        if n == 5000:
            open({gate!r} + f"/holder-{{os.getpid()}}", "w").close()
            with open({gate!r} + "/lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
        return n

    fl.enable_debug_mode({debug})
    print(list(fl.Dataset.range(6000).map(make).cache({folder!r})) == list(range(6000)))
"""


@pytest.fixture
def filler(daemon, calls, gate, folder):
    return lambda debug: FILLER.format(
        log=str(calls.path), gate=str(gate.folder), folder=str(folder), debug=debug
    )


@pytest.mark.parametrize("in_place", [False, True])
def test_a_killed_fill_goes_on_where_it_stopped(daemon, filler, calls, gate, folder, in_place):
    with start_trainer(filler(in_place)) as trainer:
        try:
            gate.wait_for_holder()
            wait_until(lambda: any(int(path.name.split("-")[0]) == 0 for path in folder.glob("*/*.chunk")))
        finally:
            trainer.kill()
    wait_until(lambda: all(job["client_pid"] != trainer.pid for job in daemon.status()["jobs"]))
    assert not is_whole(folder)
    gate.open()
    assert run_trainer(filler(not in_place)) == "True\n"
    assert is_whole(folder)
    assert calls.seen()[0] == 1


def test_two_fillers_at_once_both_succeed(start_daemon, filler, calls, gate, folder):
    start_daemon(workers=3)
    with ThreadPoolExecutor(3) as threads:
        fills = [threads.submit(run_trainer, filler(in_place)) for in_place in (False, False, True)]
        try:
            wait_until(lambda: len(gate.holders()) == 3)
        finally:
            gate.open()
        assert [fill.result() for fill in fills] == ["True\n"] * 3
    before = calls.seen()
    assert run_trainer(filler(False)) == "True\n"
    assert calls.seen() == before


def test_a_changed_file_function_or_module_fills_it_again(daemon, tmp_path):
    (tmp_path / "lines.txt").write_text("a\nb\n")
    (tmp_path / "steps.py").write_text("import suffixes\ndef mark(line):\n    return line + suffixes.MARK\n")
    (tmp_path / "suffixes.py").write_text("MARK = '!'\n")

    def read(fn="steps.mark"):
        script = f"import steps; print(*fl.read_text('lines.txt').map({fn}).cache('kept'))"
        return run_trainer(script, cwd=tmp_path).strip(), len(os.listdir(tmp_path / "kept"))

    assert read() == read() == ("a! b!", 1)
    (tmp_path / "suffixes.py").write_text("MARK = '??'\n")
    assert read() == ("a?? b??", 2)
    (tmp_path / "lines.txt").write_text("c\n")
    assert read() == ("c??", 3)
    assert read("lambda line: 2 * line") == ("cc", 4)


def test_a_failed_element_is_tried_again(mode, tmp_path, folder):
    mended = str(tmp_path / "mended")

    def make(n):
        if n == 3 and not os.path.exists(mended):
            raise OSError("not yet")
        return int(n)

    cached = Dataset.range(6).map(make).cache(folder)
    assert plain(cached.repeat(2).ignore_errors()) == [0, 1, 2, 4, 5] * 2
    assert not is_whole(folder)
    os.mkdir(mended)
    assert plain(cached) == list(range(6))
    assert is_whole(folder)


def test_empty_datasets(mode, tmp_path):
    for number, empty in enumerate([Dataset.range(0), Dataset.range(5).filter(lambda _: False)]):
        cached = empty.cache(tmp_path / f"cache-{number}")
        assert list(cached.repeat()) == list(cached) == []
        empty.save(tmp_path / f"save-{number}")
        loaded = Dataset.load(tmp_path / f"save-{number}")
        assert (list(loaded), len(loaded), loaded.element_spec) == ([], 0, empty.element_spec)


def test_a_folder_that_cannot_be_made_is_named(mode, tmp_path):
    (tmp_path / "file").touch()
    for dataset in (Dataset.range(3), Dataset.range(3).filter(lambda _: False)):
        with pytest.raises(fl.FeedlineError, match=r"cannot write to .*file/kept"):
            list(dataset.cache(tmp_path / "file" / "kept"))


def test_load_gives_what_was_saved(mode, folder):
    dataset = Dataset.range(300).shuffle().filter(lambda n: n % 3).map(varied)
    dataset.class_names = ["cat", "dog"]
    dataset.save(folder, compression="GZIP")
    loaded = Dataset.load(folder)
    assert outcomes(iter(loaded)) == outcomes(dataset.iterator(0))
    assert (len(loaded), loaded.class_names) == (200, ["cat", "dog"])


@pytest.mark.parametrize(("compression", "shrinks"), [("gzip", True), ("SNAPPY", False)])
def test_compressions_as_tf_data_and_the_readers_spell_them(debug, folder, compression, shrinks):
    assert plain(Dataset.from_tensors(np.zeros(9999)).snapshot(folder, compression).map(len)) == [9999]
    assert (sum(path.stat().st_size for path in folder.rglob("*.chunk")) < 9999) == shrinks


def test_a_failed_save_leaves_the_last_one(mode, folder):
    Dataset.range(3).save(folder)
    with pytest.raises(fl.ElementError, match="ZeroDivisionError"):
        Dataset.range(9).map(lambda n: 1 // (int(n) - 5)).save(folder)
    assert plain(Dataset.load(folder)) == [0, 1, 2]


def test_load_enforces_an_element_spec(mode, tmp_path):
    spec = fl.TensorSpec((), np.int64)
    Dataset.range(2).save(tmp_path / "bare")
    Dataset.range(2).map(lambda n: (n,)).save(tmp_path / "tuples")
    assert plain(Dataset.load(tmp_path / "bare", spec)) == [0, 1]
    assert plain(Dataset.load(tmp_path / "tuples", (spec,))) == [(0,), (1,)]
    assert Dataset.load(tmp_path / "tuples", (spec,)).element_spec == (spec,)
    for name, wrong in (("bare", (spec,)), ("tuples", spec)):
        with pytest.raises(fl.ElementError):
            list(Dataset.load(tmp_path / name, wrong))


def test_pipeline_files_keep_their_folders_beside_them(mode, tmp_path):
    Dataset.range(4).save(tmp_path / "saved")
    steps = "load: saved", "cache: kept", "snapshot: {path: snap, compression: GZIP}", "cache", "batch: 4"
    (tmp_path / "kept.yaml").write_text("pipeline:\n" + "".join(f"  - {step}\n" for step in steps))
    for _ in range(2):
        assert plain(fl.from_yaml(tmp_path / "kept.yaml")) == [[0, 1, 2, 3]]
    assert is_whole(tmp_path / "kept") and is_whole(tmp_path / "snap")
