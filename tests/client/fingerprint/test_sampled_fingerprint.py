"""The digest in checkpoints: what changes it, what does not, and that it never drifts."""

import functools
import io
import logging
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline.fingerprint import sampled_fingerprint
from feedline.storage import ChunkStore


def payloads(ds):
    return [sampled_fingerprint(node.user) for node in ds._plan.walk() if node.payload is not None]


def of_script(text, name="__main__"):
    namespace = {"__name__": name, "np": np, "functools": functools}
    exec(text, namespace)
    return sampled_fingerprint(namespace["f"])


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_released_digests(tmp_path):
    write(tmp_path, {"a.txt": b"one\ntwo\n", "b.txt": b"line\n" * 50_000, "c.csv": b"x,y\n1,a\n"})
    sources = {
        "range": fl.Dataset.range(10),
        "arrays": fl.Dataset.from_tensor_slices({"x": np.arange(6.0).reshape(3, 2), "y": ["a", "b", "c"]}),
        "large array": fl.Dataset.from_tensor_slices(np.arange(1_000_000, dtype=np.int64)),
        "strings": fl.Dataset.from_sequence(["a", "b", "é"]),
        "many strings": fl.Dataset.from_sequence(list(map(str, range(10_000)))),
        "text": fl.read_text(tmp_path / "*.txt"),
        "csv": fl.read_csv(tmp_path / "c.csv"),
        "names": fl.Dataset.list_files(str(tmp_path / "*.txt"), shuffle=False),
    }
    found = {name: payloads(ds)[0] for name, ds in sources.items()}
    found["ops"] = sampled_fingerprint(fl.ops.one_hot(10))
    assert found == {
        "range": "1338af55e444ffda",
        "arrays": "382156ea97a77b1a",
        "large array": "1a2b28942194b3c1",
        "strings": "f727ce1068b62e23",
        "many strings": "5dec9c94d8036ab7",
        "text": "bb28e6dd8ad25557",
        "csv": "86f66370c1da5655",
        "names": "7592ea3b1738d6a3",
        "ops": "ef78b5b842629f9c",
    }


def test_released_digest_of_a_vision_function():
    assert (
        sampled_fingerprint(pytest.importorskip("feedline.vision", exc_type=ImportError).resize((8, 8)))
        == "7c4b904f1693f65b"
    )


def test_a_renamed_class_keeps_its_released_digest():
    assert sampled_fingerprint(ChunkStore) == "630fdd6b40f0a79a"


def test_importing_feedline_loads_neither_digest():
    code = "import sys, feedline; print(*(name for name in sys.modules if 'feedline.fingerprint.' in name))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"feedline.fingerprint.full", "feedline.fingerprint.sampled"} & set(loaded)


PROGRAM = """
import dataclasses, enum, numpy as np
from feedline.fingerprint import sampled_fingerprint
class Mode(enum.Enum):
    A = 1
    B = 2
@dataclasses.dataclass
class Settings:
    size: int = 3
WORDS, MODES, RNG = {"a", "b", "c", ("d", 1)}, set(Mode), np.random.default_rng()
def helper(x):
    class Local:
        pass
    return x in {"p", "q", "r"} or x in WORDS or x in MODES or f(Settings().size)
def f(x):
    return helper(np.sum(x)), RNG.random(), __file__
print(sampled_fingerprint(f))
"""


def test_equal_in_any_process_and_module(tmp_path):
    (tmp_path / "one.py").write_text(PROGRAM)
    (tmp_path / "two.py").write_text("# moved down\nUNUSED = 1\n" + PROGRAM)
    printed = {
        subprocess.check_output(
            [sys.executable, *command], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": str(seed)}
        )
        for seed, command in enumerate([["one.py"], ["two.py"], ["-c", "import two"]])
    }
    assert len(printed) == 1


@pytest.mark.parametrize(
    "script",
    [
        "f = lambda x: x + {}",
        "def f(x, y={}): return x",
        "def f(x, *, y={}): return x",
        "f = (lambda n: lambda x: x + n)({})",
        "N = {}\ndef f(x): return [N for _ in x]",
        "def g(x): return x + {}\ndef f(x): return g(x)",
        "@functools.cache\ndef g(x): return x + {}\ndef f(x): return g(x)",
        "import contextlib\n@contextlib.contextmanager\ndef g(): yield {}\ndef f(x): return g()",
        "f = functools.partial(np.clip, a_min={})",
        "f = np.vectorize(lambda x: x + {})",
        "f = [0, np.sum, np.mean][{}]",
        "f = [0, np.sin, np.cos][{}]",
        "f = dict(a={}).get",
        "import operator\nf = operator.itemgetter({})",
        "import re\nf = re.compile('a{}').sub",
        "import datetime\nf = datetime.date(2000, 1, {})",
        "import argparse\nargs = argparse.Namespace(n={})\nf = lambda: args.n",
        "import collections\nf = collections.namedtuple('P', 'a')({})",
        "import collections\nf = collections.defaultdict(int, a={})",
        "import types\nm = types.ModuleType('settings')\nm.N = {}\nf = lambda: m.N",
        "class C:\n def __call__(self): return {}\nf = C()",
        "class C: pass\nf = C()\nf._n = {}",
        "class C: __slots__ = ('n',)\nf = C()\nf.n = {}",
        "class C:\n def __fingerprint__(self): return {}\nf = C()",
        "class C: pass\nbig = [[C()] * 2000] * 2000\nf = (big, big, big, lambda: {})",
    ],
)
def test_code_and_settings_count(script):
    assert of_script(script.format(1)) == of_script("\n\n" + script.format(1), "elsewhere")
    assert of_script(script.format(1)) != of_script(script.format(2))


@pytest.mark.parametrize(
    "script",
    [
        "def f(x):\n 'Version {}.'\n return x",
        "MODEL = {}\ndef f(x):\n global MODEL\n MODEL = MODEL or 3",
        "class C:\n n = {}\n def __fingerprint__(self): return 0\nf = C()",
        "import feedline\nv = feedline.Variable('sampled', {})\nf = lambda: v.read()",
        "import types\nm = types.ModuleType('settings')\nm.N, m.OTHER = 0, {}\nf = lambda: m.N",
    ],
)
def test_these_do_not_count(script):
    assert of_script(script.format(1)) == of_script(script.format(2))


def test_running_state_does_not_count():
    lock, counter, stream = threading.Lock(), multiprocessing.RawValue("i", 0), io.StringIO()
    log, cached = logging.getLogger("sampled"), functools.cache(abs)
    value = lock, counter, stream, log, cached, random.random, np.random.rand, os.environ
    before = sampled_fingerprint(value)
    counter.value += 1
    stream.write("x"), log.setLevel(5), cached(1), random.random(), np.random.rand()
    with lock:
        assert sampled_fingerprint(value) == before


def test_odd_objects_do_not_raise():
    class Hostile:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    class BadHook:
        def __fingerprint__(self):
            raise OSError

    loop, deep, wide = [], [], [0]
    loop.append(loop)
    for _ in range(5000):
        deep, wide = [deep], [wide, wide]
    for value in (Hostile(), BadHook(), loop, deep, wide, iter([]), ..., 10**5000, "\udc80"):
        assert len(sampled_fingerprint(value)) == 16


@pytest.mark.parametrize("length", [2000, 300_000])
@pytest.mark.parametrize(
    "make",
    [
        list,
        np.array,
        dict.fromkeys,
        lambda numbers: [(str(n), n) for n in numbers],
        lambda numbers: np.array(list(map(str, numbers)), object),
        lambda numbers: np.array(numbers).tobytes(),
    ],
)
def test_data_counts(make, length):
    numbers = list(range(length))
    variants = [numbers, numbers[:-1], numbers[::-1], [*numbers[:-1], -1]]
    if length <= 2000:
        variants.append([*numbers[:777], -1, *numbers[778:]])
    assert len({sampled_fingerprint(make(each)) for each in variants}) == len(variants)
    assert sampled_fingerprint(make(numbers)) == sampled_fingerprint(make(list(numbers)))


def test_arrays_count_by_dtype_and_shape_but_not_layout():
    zeros = np.zeros((4, 4), np.int32)
    assert len(set(map(sampled_fingerprint, [zeros, zeros.reshape(2, 8), zeros.view(np.float32)]))) == 3
    large = np.arange(1_000_000).reshape(1000, 1000)
    assert sampled_fingerprint(large) == sampled_fingerprint(np.asfortranarray(large))
    assert sampled_fingerprint(np.broadcast_to(1, (10**6, 10**6))) != sampled_fingerprint(
        np.broadcast_to(2, (10**6, 10**6))
    )


def test_torch_objects():
    torch = pytest.importorskip("torch")
    data = torch.utils.data

    def variants():
        rows = data.TensorDataset(torch.arange(9))
        yield from (
            rows,
            data.TensorDataset(torch.arange(9) + 1),
            data.Subset(rows, [1]),
            data.Subset(rows, [2]),
        )
        yield from (torch.ones(2, dtype=torch.bfloat16), torch.ones(2), torch.sin, torch.cos, torch.int8)
        yield from (torch.nn.Sequential(torch.nn.Dropout(share)) for share in (0.1, 0.2))

    digests = list(map(sampled_fingerprint, variants()))
    assert digests == list(map(sampled_fingerprint, variants()))
    assert len(set(digests)) == len(digests)


def test_tokenizers_count_by_their_vocabulary():
    tokenizers = pytest.importorskip("tokenizers")
    made = [tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, word: 1}, "?")) for word in "aab"]
    for group in (made, [each.compile() if hasattr(each, "compile") else each for each in made]):
        first, same, other = map(sampled_fingerprint, group)
        assert first == same != other


READERS = {
    "text": lambda folder: fl.read_text(folder),
    "list_files": lambda folder: fl.Dataset.list_files(f"{folder}/*/*", shuffle=False),
    "images": lambda folder: fl.read_image_folder(folder),
    "parallel": lambda folder: fl.TextLineDataset(sorted(folder.glob("*/*")), num_parallel_reads=2),
    "in a closure": lambda folder: (lambda ds: fl.Dataset.range(2).flat_map(lambda _: ds))(
        fl.read_text(folder)
    ),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("count", [3, 100])
def test_files_count_by_content_and_not_by_folder(tmp_path, read, count):
    files = {f"{n % 2}/{n:03}.png": b"%03d\n" % n for n in range(count)}
    first = payloads(read(write(tmp_path / "first", files)))
    moved = shutil.copytree(tmp_path / "first", tmp_path / "else" / "where", copy_function=shutil.copy)
    os.utime(moved / "0/000.png", (1, 1))
    assert payloads(read(moved)) == first
    for number, change in enumerate([{"0/000.png": b"999\n"}, {"0/002.png": b"longer\n"}, {"1/z.png": b"x"}]):
        assert payloads(read(write(tmp_path / str(number), files | change))) != first


def test_a_large_file_rewritten_in_place(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.zeros(100_000))
    before = payloads(fl.read_npy(path))
    np.save(path, np.ones(100_000))
    os.utime(path, (1, 1))
    assert payloads(fl.read_npy(path)) != before


def test_a_readers_settings_count(tmp_path):
    path = write(tmp_path, {"a.csv": b"x,y\n1,2\n"}) / "a.csv"
    readers = [
        *(fl.read_text(path), fl.read_text(path, encoding="latin-1"), fl.TextLineDataset(path)),
        *(fl.read_csv(path), fl.read_csv(path, columns=["x"])),
        *(fl.FixedLengthRecordDataset(path, size) for size in (2, 4)),
    ]
    assert len({tuple(payloads(ds)) for ds in readers}) == len(readers)


def test_remote_files_count_by_name_and_size():
    store = pytest.importorskip("fsspec").filesystem("memory")
    store.pipe({"/sampled/a/x.txt": b"1\n", "/sampled/b/x.txt": b"2\n", "/sampled/c/x.txt": b"33\n"})
    try:
        a, b, c = (payloads(fl.read_text(f"memory://sampled/{name}/x.txt")) for name in "abc")
    finally:
        store.rm("/sampled", recursive=True)
    assert a == b != c


def test_a_saved_dataset_can_move(tmp_path):
    golden = Path(__file__).parents[2] / "compat/stored/saves/every-tag"
    copy = shutil.copytree(golden, tmp_path / "copy")
    assert payloads(fl.Dataset.load(copy)) == payloads(fl.Dataset.load(golden))


def test_a_functions_slices_count():
    functions = [lambda x: x[1:], lambda x: x[2:], lambda x: x[1:, :2], lambda x: x[1:, :3]]
    assert len(set(map(sampled_fingerprint, functions))) == 4
