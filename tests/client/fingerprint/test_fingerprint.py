"""Fingerprints are equal for the same pipeline in any process, and differ when its output could."""

import os
import subprocess
import sys
import threading
from dataclasses import field
from typing import ClassVar

import numpy as np
import pytest
import torch

import feedline as fl
from feedline import Dataset
from feedline.fingerprint import fingerprint
from feedline_engine.plan import Node, Payload, with_fields
from feedline_engine.source import Source

PRELUDE = """
import abc, collections, dataclasses, enum, functools, logging, math, re, threading, typing
import numpy as np
import feedline as fl
from feedline import Dataset
numbers = Dataset.range(9)
"""


def of(dataset, **keywords):
    return fingerprint(dataset._plan, **keywords)


def of_script(text):
    """Fingerprint the `ds` of a script, or a map of its `f`."""
    names = {"__name__": "__main__"}
    exec(PRELUDE + text, names)
    return of(names["ds"] if "ds" in names else names["numbers"].map(names["f"]))


# Each is a script with a 1 or a 2 in place of the @.
EDITS = {
    "constant": "f = lambda x: x + @",
    "operation": "f = eval('lambda x: x ' + ' +-'[@] + ' 3')",
    "type of a constant": "k = [0, 1, 1.0][@]\nf = lambda x: x * k",
    "default": "def f(x, k=@): return x + k",
    "keyword default": "def f(x, *, k=@): return x + k",
    "closure": "f = (lambda k: lambda x: x + k)(@)",
    "global in a nested function": "k = @\nf = lambda x: [k for _ in range(x)]",
    "helpers in a cycle": "def g(x): return f(x - @)\ndef f(x): return x and g(x)",
    "function attribute": "def f(x): return f.k\nf.k = @",
    "partial": "f = functools.partial(np.add, @)",
    "installed function": "f = [0, np.sin, np.cos][@]",
    "builtin": "f = [0, math.sin, math.cos][@]",
    "bound builtin": "f = {0: @}.get",
    "lru_cache": "@functools.lru_cache\ndef f(x): return @ ",
    "library's wrapper": "f = np.errstate(all='ignore')(lambda x: @)",
    "vectorize": "f = np.vectorize(lambda x: @)",
    "state": "class F:\n def __call__(self, x): return self.k\nf = F()\nf.k = @",
    "slots": "class F:\n __slots__ = 'k'\n def __call__(self, x): return self.k\nf = F()\nf.k = @",
    "base class": "class B(abc.ABC):\n k = property(lambda s: @)\nclass F(B):\n def m(s, x): s.k\nf = F().m",
    "cached_property": "class F:\n k = functools.cached_property(lambda s: @)\nf = lambda x: F().k",
    "dataclass": "@dataclasses.dataclass\nclass F:\n x: int\n k: typing.Any = @\nf = F",
    "named tuple": "f = collections.namedtuple('P', 'x@')",
    "enum": "class E(enum.Enum):\n A = @\nf = lambda x: E.A.value",
    "pattern": "p = re.compile('@')\nlog = logging.getLogger('a')\nf = lambda x: log.info(p)",
    "set": "s = {'a', 'b', ('c', @)}\nf = lambda x: x in s",
    "dict order": "d = dict.fromkeys([@, 1, 2])\nf = lambda x: d",
    "array": "a = np.zeros((400, 400)).T\na[399, 7] = @\nf = lambda x: a",
    "dates": "a = np.array([@], 'M8[D]')\nf = lambda x: a",
    "dtype": "ds = Dataset.from_tensor_slices(np.zeros(4, [0, 'i4', 'u4'][@]))",
    "strings": "ds = Dataset.from_tensor_slices(['a'] * 2000 + ['@'])",
    "sequence": "ds = Dataset.from_sequence([{'k': 0}] * 2000 + [{'k': @}])",
    "factory": "ds = Dataset.from_factory(lambda: [@])",
    "range": "ds = Dataset.range(@, 9, @)",
    "held dataset": "inner = Dataset.range(@)\nf = lambda x: inner",
    "field": "ds = numbers.batch(@)",
    "seed": "ds = numbers.shuffle(seed=@)",
    "option": "ds = numbers.with_options(fl.Options(seed=@))",
    "seed_globals": "ds = numbers.with_options(fl.Options(seed_globals=@ == 1))",
    "vision": "f = fl.vision.resize(@)",
}


def edited(script, digit):
    return "\n".join(line if line[0] == "@" else line.replace("@", digit) for line in script.splitlines())


@pytest.mark.parametrize("script", EDITS.values(), ids=EDITS)
def test_an_edit_changes_it_and_a_rerun_does_not(script):
    first = of_script(edited(script, "1"))
    assert first == of_script("\n\n# moved\nunused = 3\n" + edited(script, "1"))
    assert first != of_script(edited(script, "2"))


def test_it_is_equal_in_other_processes_and_places(tmp_path):
    scripts = [edited(script, "1") for script in EDITS.values()]
    scripts.append(
        "from random import random\nfrom numpy.random import rand\nf = lambda x: random() + rand()"
    )
    scripts.append(
        "class N:\n def __init__(s, k): s.k, s.near = k, all\n def __hash__(s): return hash(s.k)\n"
        "all = set()\nall.update(map(N, 'abcd'))\nf = lambda x: x in {'p', 'q', 'r'} and all"
    )
    body = f"""
from feedline.fingerprint import fingerprint
for script in {scripts!r}:
    ds = None
    exec({PRELUDE!r} + script)
    print(fingerprint((ds or numbers.map(f))._plan))
"""
    runs = []
    for seed in "12":
        (path := tmp_path / f"run{seed}.py").write_text("\n" * int(seed) + body)
        environment = os.environ | {"PYTHONHASHSEED": seed}
        runs.append(subprocess.Popen([sys.executable, path], env=environment, stdout=subprocess.PIPE))
    first, second = (run.communicate()[0].split() for run in runs)
    assert first == second and len(first) == len(scripts)


def test_sharing_objects_does_not_count():
    shared = "a = [np.ones(3), 'x' * 99]\nk = [a, a]\nf = lambda x: k"
    assert of_script(shared) == of_script(shared.replace("[a, a]", "[a, [np.ones(3), ''.join(a[1])]]"))


def test_using_a_pipeline_does_not_change_it(debug):
    inner = Dataset.from_factory(lambda: [1, 2])
    dataset = inner.map(lambda _: len(inner))
    before = of(dataset)
    assert list(dataset) == [2, 2] and dataset.element_spec
    assert of(dataset) == before


def test_tuning_and_names_do_not_count():
    tuned = Dataset.range(9, name="n").prefetch(2).map(abs, 3, False, name="m")
    options = fl.Options(deterministic=False, seed_globals=False, autotune={"cpu_budget": 1})
    assert of(tuned.with_options(options)) == of(Dataset.range(9).map(abs))


def test_drawn_seeds_count_only_on_request_and_where_they_are_used():
    def two(make):
        return [of(make(Dataset.range(9)), drawn=drawn) for drawn in (False, False, True, True)]

    for make in (Dataset.shuffle, lambda ds: ds.with_options(fl.Options(seed_globals=True))):
        a, b, c, d = two(make)
        assert a == b and c != d
    assert len(set(two(lambda ds: ds.shuffle(seed=1)))) == 1


def test_derived_fields_and_payloads_do_not_count():
    @with_fields
    class Kept(Node):
        size: int
        key: str = field(metadata={"no_effect": True})
        payload_is_derived: ClassVar = True

    def kept(size, key):
        return fingerprint(Kept(size=size, key=key, payload=Payload(key)))

    assert kept(1, "a") == kept(1, "b") != kept(2, "a")


def test_tensors_and_models_count_by_their_values():
    def model(weight):
        layer = torch.nn.Linear(2, 2, bias=False, dtype=torch.bfloat16)
        torch.nn.init.constant_(layer.weight, weight)
        return of(Dataset.range(3).map(layer))

    assert model(1) == model(1) != model(2)


def test_frozen_data_is_read_once_and_other_data_each_time():
    class Counted(Source):
        def __len__(self):
            return 1

        def read(self, indices):
            return [0] * len(indices)

        def __getstate__(self):
            self.looks += 1

    for frozen, looks in ((True, 1), (False, 2)):
        source = Counted()
        source.frozen, source.looks = frozen, 0
        assert of(Dataset.from_source(source)) == of(Dataset.from_source(source))
        assert source.looks == looks


def test_an_image_folder_is_checked_each_time(tmp_path):
    (tmp_path / "cat").mkdir()
    (path := tmp_path / "cat" / "1.jpg").write_bytes(b"a")
    photos = fl.read_image_folder(tmp_path)
    held = Dataset.from_sequence([photos])
    before = of(photos), of(held)
    assert of(fl.read_image_folder(tmp_path)) == before[0]
    os.utime(path, (1, 1))
    assert of(photos) != before[0] and of(held) != before[1]


def test_what_cannot_be_read_names_the_operator_and_the_hook_mends_it():
    lock = threading.Lock()
    with pytest.raises(fl.PipelineError, match=r"'guarded' at test_fingerprint.py.*lock.*__fingerprint__"):
        of(Dataset.range(3).map(lambda x: lock, name="guarded").batch(2))
    script = (
        "class F:\n __call__ = __fingerprint__ = lambda s: s.k\nf = F()\nf.lock = threading.Lock()\nf.k = "
    )
    assert of_script(script + "1") == of_script(script + "1") != of_script(script + "2")


PROJECT = {
    "fp_steps.py": "import threading\nLOCK = threading.Lock()\ndef f(x):\n with LOCK:\n  import fp_kit.a\n",
    "fp_kit/__init__.py": "",
    "fp_kit/a.py": "from . import b\nimport numpy, fp_absent",
    "fp_kit/b.py": "def g():\n from fp_deep import K",
    "fp_deep.py": "K = 1",
    "fp_unused.py": "K = 1",
    "p.yaml": "pipeline:\n- range: 3\n- map: fp_steps:f",
}


def write_project(folder):
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def check_edits(folder, take):
    before = take()
    (folder / "fp_unused.py").write_text("K = 2")
    (folder / "fp_deep.py").write_text("# a comment\nK = 1")
    assert take() == before
    (folder / "fp_deep.py").write_text("# a comment\nK = 2")
    assert take() != before


@pytest.mark.parametrize(
    "script",
    [
        "from fp_steps import f",
        "import fp_steps\nf = lambda x: fp_steps.f(x)",
        "def f(x):\n from fp_kit import a",
    ],
)
def test_the_users_modules_count_through_all_their_imports(tmp_path, monkeypatch, script):
    monkeypatch.syspath_prepend(write_project(tmp_path))
    try:
        check_edits(tmp_path, lambda: of_script(script))
        assert "fp_kit" not in sys.modules
    finally:
        sys.modules.pop("fp_steps", None)


def test_a_pipeline_files_functions_count_by_their_text_and_not_their_folder(tmp_path):
    here, there = write_project(tmp_path / "he.re"), write_project(tmp_path / "there")
    assert of(fl.from_yaml(here / "p.yaml")) == of(fl.from_yaml(there / "p.yaml"))
    check_edits(here, lambda: of(fl.from_yaml(here / "p.yaml")))


def test_an_installed_package_counts_by_its_version(tmp_path):
    site = tmp_path / "site-packages"
    (info := site / "fp_maker-1.dist-info").mkdir(parents=True)
    (info / "RECORD").write_text("fp_lib.py,,\n")
    code = (
        PRELUDE
        + "import fp_lib, feedline.fingerprint as p\nprint(p.fingerprint(numbers.map(fp_lib.f)._plan))"
    )

    def take(text):
        (site / "fp_lib.py").write_text(text)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
        return subprocess.check_output([sys.executable, "-B", "-c", code], env=environment)

    first = take("def f(x): return 1")
    assert take("def f(x): return 22") == first
    info.rename(site / "fp_maker-2.dist-info")
    assert take("def f(x): return 22") != first


def test_arrays_count_by_value_and_not_by_layout():
    table = np.arange(6).reshape(2, 3)
    assert of(Dataset.from_sequence(table)) == of(Dataset.from_sequence(np.asfortranarray(table)))
    assert of(Dataset.from_sequence(table)) != of(Dataset.from_sequence(table.reshape(2, 3, 1)))
