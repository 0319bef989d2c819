"""A function computes in a worker what it would compute in the trainer."""

import decimal
import importlib
import os
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline import Dataset
from support.service import run_trainer, start_trainer, wait_until

_numbers = count()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Write and import a module of the user's. In its text, `NAME` stands for the name of the last one."""
    monkeypatch.syspath_prepend(tmp_path)
    names = [""]

    def write(text):
        text = textwrap.dedent(text).replace("NAME", names[-1])
        names.append(f"users_module_{next(_numbers)}")
        (tmp_path / f"{names[-1]}.py").write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module(names[-1])

    yield write
    for name in names[1:]:
        del sys.modules[name]


def outputs(fn):
    return set(Dataset.range(40).map(fn))


WAYS_TO_READ = {
    "attribute": "import NAME\ndef size(_): return NAME.SIZE",
    "import in the function": "def size(_):\n    from NAME import SIZE\n    return SIZE",
    "getattr": "import NAME\ndef size(_, name='SIZE'): return getattr(NAME, name)",
    "another function": "from NAME import read\ndef size(_): return read()",
    "memoised function": "from NAME import remembered\ndef size(_): return remembered()",
    "property": "from NAME import Crop\ndef size(_): return Crop().size",
    "module held by an object": "import NAME, types\nheld = types.SimpleNamespace(config=NAME)\n"
    "def size(_): return held.config.SIZE",
    "decorated": "import NAME, functools\n"
    "def logged(fn): return functools.wraps(fn)(lambda x: fn(x))\n@logged\ndef size(_): return NAME.SIZE",
}


def test_a_module_variable_reaches_the_workers_however_it_is_read(daemon, module):
    config = module("""
        import functools
        SIZE = 224
        def read(): return SIZE
        @functools.cache
        def remembered(): return SIZE
        class Crop:
            @property
            def size(self): return SIZE
    """)
    steps = {way: module(text.replace("NAME", config.__name__)) for way, text in WAYS_TO_READ.items()}
    for config.SIZE in (384, 224, 512):
        assert outputs(lambda _: config.SIZE) == {config.SIZE}
        for way, each in steps.items():
            assert outputs(each.size) == {config.SIZE}, way


def test_class_attributes_objects_defaults_and_patched_functions_reach_the_workers(daemon, module):
    steps = module("""
        import numpy as np
        CONFIG, TABLE = {"size": 1}, np.zeros(100_000)
        class Base:
            mosaic = True
        class Photos(Base):
            def __len__(self): return 9
            def __getitem__(self, index, config=CONFIG):
                return self.mosaic, CONFIG["size"], config["size"], TABLE[-1], decode()
        def decode(): return "plain"
    """)
    dataset = Dataset.from_sequence(steps.Photos())
    assert set(dataset) == {(True, 1, 1, 0, "plain")}
    steps.Base.mosaic, steps.CONFIG["size"], steps.TABLE[-1], steps.decode = False, 2, 3, lambda: "fast"
    assert set(dataset) == {(False, 2, 2, 3, "fast")}


def test_open_iterators_each_keep_the_values_that_they_started_with(daemon, module):
    steps = module("MODE = 'train'\ndef mode(_): return MODE")
    dataset = Dataset.range(300).map(steps.mode).prefetch(1)
    train = iter(dataset)
    steps.MODE = "validate"
    assert set(zip(train, dataset, strict=True)) == {("train", "validate")}


def test_a_variable_that_cannot_be_sent_is_refused_by_name_only_if_it_was_changed(daemon, module):
    steps = module("""
        import sqlite3, threading
        class Settings:
            def __init__(self): self.lock, self.size = threading.Lock(), 1
        SETTINGS, DATABASE, _opened = Settings(), None, None
        def size(_): return SETTINGS.size, DATABASE is None
        def opened(_):
            global _opened
            _opened = _opened or sqlite3.connect(":memory:")
            return _opened.execute("select 7").fetchone()[0]
    """)
    assert outputs(steps.size) == {(1, True)}
    assert outputs(steps.opened) == {steps.opened(0)} == outputs(steps.opened)
    steps.SETTINGS.size = 2
    with pytest.raises(fl.PipelineError, match=rf"{steps.__name__}\.SETTINGS is not what importing.*lock"):
        outputs(steps.size)
    steps.SETTINGS.size, steps.DATABASE = 1, threading.Lock()
    with pytest.raises(fl.PipelineError, match=rf"{steps.__name__}\.DATABASE"):
        outputs(steps.size)


def test_a_mapped_file_in_a_variable_is_not_copied(daemon, module, tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(1 << 20))
    steps = module("TOKENS = None\ndef token(n): return TOKENS[n]")
    steps.TOKENS = np.load(tmp_path / "tokens.npy", mmap_mode="r")[5::2]
    before = daemon.status()["memory"]["inputs"]
    dataset = Dataset.range(3).map(steps.token)
    assert list(dataset) == [5, 7, 9]
    assert daemon.status()["memory"]["inputs"] - before < 1 << 20


def test_process_wide_settings_reach_the_workers_and_go_with_the_job(daemon):
    torch = pytest.importorskip("torch")
    dataset = Dataset.range(9).map(lambda _: (str(torch.ones(1).dtype), np.geterr()["divide"]))
    torch.set_default_dtype(torch.float64)
    try:
        with np.errstate(divide="raise"):
            assert set(dataset) == {("torch.float64", "raise")}
    finally:
        torch.set_default_dtype(torch.float32)
    assert set(dataset) == {("torch.float32", "warn")}


def test_what_a_function_does_to_its_process_does_not_reach_the_next_job(daemon, tmp_path):
    def meddle(_):
        os.chdir(tmp_path)
        os.environ["MEDDLED"] = os.environ["PATH"] = "yes"

    list(Dataset.range(99).map(meddle))
    seen = outputs(lambda _: (os.getcwd(), os.environ.get("MEDDLED"), os.environ["PATH"]))
    assert seen == {(os.getcwd(), None, os.environ["PATH"])}


def test_a_new_trainer_gets_fresh_workers_even_while_the_last_one_lives(start_daemon, tmp_path):
    daemon = start_daemon(workers=1)
    (tmp_path / "steps.py").write_text(
        "import functools, os\n@functools.cache\ndef words(): return open('words').read()\n"
        "def encode(_): return words(), os.getpid()"
    )
    script = "import steps; print(*next(iter(fl.Dataset.range(9).map(steps.encode)))); sys.stdin.read()"
    (tmp_path / "words").write_text("old")
    warm = daemon.worker_pids()
    with start_trainer(script, cwd=tmp_path) as first:
        words, pid = first.stdout.readline().split()
        assert (words, {int(pid)}) == ("old", warm)
        (tmp_path / "words").write_text("new")
        assert run_trainer(script, cwd=tmp_path).split()[0] == "new"
    spare = wait_until(lambda: (pids := daemon.worker_pids()) and int(pid) not in pids and pids)
    assert {int(run_trainer(script, cwd=tmp_path).split()[1])} == spare


def test_a_working_folder_that_workers_cannot_enter_is_an_error(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getcwd", lambda: str(tmp_path / "only in the trainer's container"))
    with pytest.raises(fl.PipelineError, match=r"cannot enter the trainer's working folder.*container"):
        outputs(str)
    assert list(Dataset.range(3)) == [0, 1, 2]


def run_ranks(script, **options):
    """Return the line that each of two ranks prints, while both are connected."""
    ranks = [
        start_trainer(
            textwrap.dedent(script) + "\nsys.stdin.read()",
            env=os.environ | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"},
            **options,
        )
        for rank in "01"
    ]
    with ranks[0], ranks[1]:
        return [rank.stdout.readline().strip() or rank.stderr.read() for rank in ranks]


def test_ranks_share_workers_and_each_job_sees_its_own_rank(start_daemon):
    start_daemon(workers=1)
    lines = run_ranks("""
        name = "LOCAL_" + "rank".upper()
        print(*set(fl.Dataset.range(500).map(lambda _: f"{os.getenv(name)} {os.getpid()}").prefetch(1)))
    """)
    (first, worker), (second, same_worker) = map(str.split, lines)
    assert (first, second, worker) == ("0", "1", same_worker)


@pytest.mark.parametrize(
    "text",
    [
        "RANK = os.environ['RANK']\ndef rank(_): return RANK",
        "@functools.cache\ndef known(): return os.environ['RANK']\ndef rank(_): return known()",
    ],
)
def test_a_rank_that_a_module_keeps_is_never_another_ranks(start_daemon, tmp_path, text):
    start_daemon(workers=1)
    (tmp_path / "steps.py").write_text("import functools, os\n" + text)
    assert run_ranks("import steps; print(*set(fl.Dataset.range(99).map(steps.rank)))", cwd=tmp_path) == [
        "0",
        "1",
    ]


def test_torch_distributed_answers_in_a_worker_as_in_its_trainer(daemon):
    pytest.importorskip("torch")
    out = run_trainer("""
        import torch.distributed as dist
        from torch.distributed import get_rank
        from torch.testing._internal.distributed.fake_pg import FakeStore
        ask = lambda _: (get_rank(), dist.get_world_size()) if dist.is_initialized() else None
        dataset = fl.Dataset.range(9).map(ask)
        dist.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
        print(*set(dataset))
        dist.destroy_process_group()
        print(*set(dataset))
    """)
    assert out.splitlines() == ["(2, 3)", "None"]


def test_asking_for_the_rank_in_work_that_ranks_share_is_an_error(daemon, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    own = Dataset.from_generator(lambda: range(int(os.environ["RANK"]), 6, 2))
    assert list(own) == [1, 3, 5]
    with pytest.raises(fl.PipelineError, match=r"before cache\(\).*asked for its rank, by RANK"):
        list(own.cache().ignore_errors())
    assert (
        len(
            list(
                Dataset.range(3).map(lambda _: len(os.environ.copy()) + len(dict(os.environ.items()))).cache()
            )
        )
        == 3
    )


def test_worker_env_holds_in_debug_mode_too(mode):
    dataset = Dataset.range(2).map(lambda _: os.environ["COLOUR"])
    for colour in dataset.with_options(fl.Options(worker_env={"COLOUR": "red"})):
        assert (colour, os.environ.get("COLOUR")) == ("red", None)


def test_threads_may_iterate_one_dataset_at_once(daemon):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            dataset = Dataset.range(50).map(lambda x: x + 1).shuffle(seed=0)
            epochs = pool.map(lambda epoch, dataset=dataset: sorted(dataset.iterator(epoch)), range(4))
            assert list(epochs) == [list(range(1, 51))] * 4


STEPS = """
    import random, numpy as np
    from numpy.random import rand
    SCALE, RNG, OUT = 1, np.random.default_rng(), np.zeros(2)
    class Jitter:
        shift, shared = 0, random.Random()
        def __init__(self): self.rng = np.random.RandomState()
        def __call__(self, x): return x + self.shift + self.rng.normal() + self.shared.random()
    def scale(x): return x * SCALE
    def noise(x): return x + RNG.random() + rand()
    def seldom(x): return x + random.random() if int(x) % 13 == 7 else x
    def coin(x): return random.random() < 0.8
    def pair(x):
        OUT[:] = x, SCALE
        return OUT
    def twice(x):
        for _ in range(2): yield x + random.random()
    def wander(total, x): return total + random.random(), x + total
"""
OPERATIONS = [
    lambda ds, steps: ds.map(steps.scale),
    lambda ds, steps: ds.map(steps.noise),
    lambda ds, steps: ds.map(steps.seldom),
    lambda ds, steps: ds.map(steps.seldom, num_parallel_calls=fl.AUTOTUNE),
    lambda ds, steps: ds.map(steps.noise, num_parallel_calls=1),
    lambda ds, steps: ds.map(steps.Jitter()),
    lambda ds, steps: ds.map(lambda xs: list(map(steps.seldom, xs)), batch_size=5),
    lambda ds, steps: ds.random_map(lambda x, rng: steps.seldom(x) + rng.random()),
    lambda ds, steps: ds.filter(steps.coin),
    lambda ds, steps: ds.filter(lambda x: steps.seldom(x) - x < 0.5),
    lambda ds, steps: ds.map(steps.pair).batch(4).map(lambda rows: rows.sum(1)).unbatch(),
    lambda ds, steps: ds.batch(3, collate_fn=lambda xs: steps.seldom(sum(xs))),
    lambda ds, steps: ds.interleave(
        lambda x: Dataset.from_generator(steps.twice, args=(x,)).map(steps.seldom), 3
    ),
    lambda ds, steps: ds.scan(0.0, steps.wander),
    lambda ds, steps: ds.shuffle(7),
    lambda ds, steps: ds.repeat(2),
]


def test_functions_with_module_state_and_generators_agree_between_daemon_and_debug_mode(daemon, module):
    steps = module(STEPS)

    @settings(max_examples=60)
    @given(
        st.lists(st.sampled_from(OPERATIONS), min_size=1, max_size=4), st.integers(0, 5), st.integers(0, 9)
    )
    def check(operations, number, cut):
        steps.SCALE, steps.Jitter.shift = number + 1, number
        dataset = Dataset.range(40)
        for operation in operations:
            dataset = operation(dataset, steps)
        if number % 2:
            dataset = dataset.with_options(fl.Options(seed=number))
        fl.enable_debug_mode()
        try:
            expected = list(dataset.iterator(number))
        finally:
            fl.enable_debug_mode(False)
        with dataset.iterator(number) as iterator:
            head = [element for _, element in zip(range(cut), iterator, strict=False)]
            state = iterator.state_dict()
            assert head + list(iterator) == expected
        assert head + list(dataset.iterator(state=state)) == expected

    check()


def test_a_caches_key_agrees_with_what_ran(daemon, module, tmp_path):
    config = module("import functools\nSIZE = 1\ndef read(): return SIZE")
    steps = [
        module(text.replace("NAME", config.__name__))
        for way, text in WAYS_TO_READ.items()
        if way not in ("memoised function", "property")
    ]
    for config.SIZE in (1, 2, 1):
        for each in steps:
            sizes = Dataset.range(2).map(each.size)
            assert {*sizes.cache(tmp_path / "kept"), *sizes.cache()} == {config.SIZE}
    assert len(list((tmp_path / "kept").iterdir())) == 2 * len(steps)


def test_a_caches_key_has_the_settings(mode, tmp_path):
    thirds = Dataset.range(1).map(lambda _: str(decimal.Decimal(1) / 3)).cache(tmp_path)
    for digits in (2, 3):
        with decimal.localcontext(prec=digits):
            assert list(thirds) == ["0." + "3" * digits]


def test_a_published_pipeline_keeps_its_publishers_variables(start_daemon, module):
    start_daemon(workers=1)
    steps = module("SCALE = 1\ndef scale(x): return x * SCALE")
    steps.SCALE = 10
    fl.connect().publish("scaled", Dataset.range(3).map(steps.scale))
    assert run_trainer("print(*fl.connect().dataset('scaled'))") == "0 10 20\n"
