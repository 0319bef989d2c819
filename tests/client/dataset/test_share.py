"""`share`, read by trainers that are processes of their own."""

import json
import os
import select
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import psutil
import pytest

import feedline as fl
from support.service import Calls, start_trainer, wait_until

OBEY = """
import json, logging, time
from itertools import islice
D, warnings = fl.Dataset, []
handler = logging.Handler()
handler.emit = lambda record: warnings.append(record.getMessage())
logging.getLogger("feedline").addHandler(handler)

def noting(path):
    def note(n):
        with open(path, "a") as log:
            log.write(f"{n}\\n")
        return n
    return note

def wide(n):
    return np.full(8192, n)

def firsts(rows, count=None):
    return [int(row.flat[0]) for row in islice(rows, count)]

for line in sys.stdin:
    *statements, last = line.split("; ")
    try:
        exec("; ".join(statements))
        answer = eval(last)
    except fl.FeedlineError as error:
        answer = f"{type(error).__name__}: {error}"
    print(json.dumps(answer, default=lambda value: value.tolist()))
"""


class Reader:
    """Runs statements, joined by "; ", and answers with the value of the last."""

    def __init__(self, **variables):
        self.process = start_trainer(OBEY, env=os.environ | variables)

    def begin(self, code):
        print(code, file=self.process.stdin, flush=True)

    def has_answered(self, seconds=0):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def answer(self):
        assert self.has_answered(20), "the reader hangs"
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def __call__(self, code):
        self.begin(code)
        return self.answer()

    def kill(self):
        with self.process:
            self.process.kill()


@pytest.fixture
def readers():
    started = []

    def start(count, **variables):
        started.extend(Reader(**variables) for _ in range(count))
        return started[-count:]

    yield start
    for reader in started:
        reader.kill()


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")


@pytest.fixture
def share(tmp_path):
    """The text of a `share` operator, under a name that no other test has."""
    return lambda **arguments: f".share({str(tmp_path)!r}, **{arguments})"


def noted(calls, count):
    return f"D.range({count}).map(noting({str(calls.path)!r}))"


def together(group, code):
    for reader in group:
        reader.begin(code)
    return [reader.answer() for reader in group]


def upto(count):
    return list(range(count))


def assert_idle(daemon):
    """Its CPU time, which a busy machine can only lower, is far below that of a loop."""
    process = psutil.Process(daemon.pid)

    def is_idle():
        before = process.num_ctx_switches().voluntary, sum(process.cpu_times()[:2])
        time.sleep(0.3)
        wakings = process.num_ctx_switches().voluntary - before[0]
        return wakings < 30 and sum(process.cpu_times()[:2]) - before[1] < 0.025

    assert wait_until(is_idle, 5)


def test_readers_share_one_computation_in_each_epoch(daemon, readers, calls, share):
    group = readers(3)
    together(group, f"ds = {noted(calls, 300)}.shuffle(seed=1).batch(10){share()}; 0")
    orders = []
    for epoch in range(3):
        together(group, f"it = ds.iterator({epoch}); 0")
        first, *others = together(group, "np.concatenate(list(it))")
        assert others == [first, first]
        assert calls.seen() == dict.fromkeys(range(300), epoch + 1)
        orders.append(first)
    assert sorted(orders[0]) == upto(300)
    assert orders[0] != orders[1] != orders[2]


def test_plain_loops_share_although_each_prefetches_its_next_epoch(daemon, readers, calls, share):
    group = readers(3)
    together(group, f"ds = {noted(calls, 100)}.shuffle(){share()}; 0")
    for _ in range(4):
        first, *others = together(group, "list(ds)")
        assert others == [first, first]
    assert set(calls.seen().values()) <= {4, 5}


@pytest.mark.parametrize("mode", ["broadcast", "split"])
@pytest.mark.parametrize("source", ["file", "published"])
def test_from_a_file_and_a_published_pipeline(start_daemon, readers, tmp_path, calls, mode, source):
    start_daemon()
    (tmp_path / "steps.py").write_text(
        f"def note(n):\n    with open({str(calls.path)!r}, 'a') as log:\n        log.write(f'{{n}}\\n')\n    return n\n"
    )
    file = tmp_path / "sweep.yaml"
    file.write_text(
        "pipeline:\n  - range: 200\n  - shuffle\n  - map: steps:note\n"
        f"  - share: {{name: sweep, mode: {mode}, consumers: 2}}\n"
    )
    group, load = readers(2), f"fl.from_yaml({str(file)!r})"
    if source == "published":
        group[0](f"fl.connect().publish('sweep', {load})")
        load = "fl.connect().dataset('sweep')"
    one, other = together(group, f"ds = {load}; list(ds)")
    assert sorted(one + other) == upto(200) if mode == "split" else one == other
    assert calls.seen() == Counter(range(200))


@pytest.mark.parametrize(
    "pipeline",
    [
        "D.range(50).shuffle().random_map(lambda n, rng: n + rng.random()){share}",
        "D.range(50).shuffle(seed={seed}).random_map(lambda n, rng: n + rng.random()){share}",
        "D.range(50).filter(lambda n: n % 3).shuffle(9, seed={seed} or None){share}",
        "D.range(50).shuffle().with_options(fl.Options(seed={seed})){share}",
        "D.range(50).shuffle(){share}.with_options(fl.Options(seed={seed}))",
        "D.range(50).shuffle(){share}.with_options(fl.Options(seed={seed} or None))",
        "D.sample_from_datasets([D.range(25), D.range(25, 50).shuffle()], seed={seed}){share}",
    ],
)
def test_the_first_readers_seeds_count(daemon, readers, share, pipeline):
    (other,) = readers(1)
    text = pipeline.format(seed=1, share=share())
    ours = eval(text, {"D": fl.Dataset, "fl": fl})
    first = [list(ours.iterator(epoch)) for epoch in range(2)]
    other(f"ds = {pipeline.format(seed=0, share=share())}; 0")
    assert other("[list(ds.iterator(epoch)) for epoch in range(2)]") == first
    assert first[0] != first[1]


def test_the_first_readers_environment_counts_only_before_share(start_daemon, readers, share):
    start_daemon(workers=1)
    (first,), (second,) = readers(1, FLAVOUR="1"), readers(1, FLAVOUR="2")
    before = "D.range(3).map(lambda n: os.environ['FLAVOUR'])"
    code = f"ds = {before}{share()}.map(lambda s: s + os.environ['FLAVOUR']); list(ds)"
    assert first(code) == ["11"] * 3
    assert second(code) == ["12"] * 3
    first.kill()
    assert second("list(ds.iterator(7))") == ["12"] * 3


def test_the_first_readers_variables_count_only_before_share(daemon, readers, share):
    first, second = readers(2)
    read = "map(lambda n: 10 * n + v.read())"
    code = f"ds = D.range(1).{read}{share()}.{read}; list(ds.iterator(0))"
    assert first(f"v = fl.Variable('v', 0); v.assign(1); {code}") == [11]
    assert second(f"v = fl.Variable('v', 0); v.assign(2); {code}") == [12]


def test_a_different_pipeline_is_an_error_until_the_name_is_free(daemon, readers, share):
    first, second = readers(2)
    assert first(f"ds = D.range(5).map(lambda n: n + 1){share()}; list(ds)") == [1, 2, 3, 4, 5]
    for different in (
        f"D.range(6).map(lambda n: n + 1){share()}",
        f"D.range(5).map(lambda n: n + 2){share()}",
        f"D.range(5).map(lambda n: n + 1){share(mode='split')}",
    ):
        assert second(f"list({different})").startswith("PipelineError: share(")
    assert first("list(ds)") == [1, 2, 3, 4, 5]
    first.kill()
    wait_until(lambda: second(f"list(D.range(2){share()})") == [0, 1])


def test_operators_after_share_are_each_readers_own(daemon, readers, calls, share):
    tails = {
        ".map(lambda n: -n)": [-n for n in range(40)],
        ".take(3)": upto(3),
        ".skip(35).batch(3)": [[35, 36, 37], [38, 39]],
        ".filter(lambda n: n % 10 == 0)": [0, 10, 20, 30],
        ".with_options(fl.Options(seed=3)).prefetch(2)": upto(40),
    }
    group = readers(2)
    for number, tail in enumerate(tails):
        group[number % 2](f"it{number} = {noted(calls, 40)}{share()}{tail}.iterator(0); 0")
    for number, expected in enumerate(tails.values()):
        assert group[number % 2](f"list(it{number})") == expected
    assert calls.seen() == Counter(range(40))


def test_repeat_and_shuffle_after_share(daemon, readers, calls, share):
    one, other = group = readers(2)
    together(group, f"ds = {noted(calls, 30)}.shuffle(seed=0){share()}; 0")
    one("it = ds.repeat(2).iterator(0); 0")
    other("it = ds.repeat(3).iterator(0); 0")
    twice, thrice = together(group, "list(it)")
    assert twice == thrice[:60]
    assert sorted(thrice) == sorted(upto(30) * 3)
    assert calls.seen() == dict.fromkeys(range(30), 3)
    orders = [reader(f"list(ds.shuffle(30, seed={n}))") for n, reader in enumerate(group)]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == upto(30)


def test_a_late_reader_gets_every_element(daemon, readers, share):
    early, middle, late = readers(3)
    code = f"ds = D.range(5000).shuffle().filter(lambda n: n % 7){share()}; it = iter(ds)"
    start = early(f"{code}; firsts(it, 3000)")
    assert middle(f"{code}; firsts(it)") == (whole := start + early("firsts(it)"))
    assert late(f"{code}; firsts(it)") == whole
    assert sorted(whole) == [n for n in range(5000) if n % 7]


@pytest.mark.parametrize("order", ["", ".filter(lambda row: row[0] % 5).shuffle(20, seed=0)"])
def test_a_stopped_reader_holds_nobody_up_and_misses_nothing(start_daemon, readers, calls, share, order):
    daemon = start_daemon(memory=32 << 20)
    quick, stopped = group = readers(2)
    together(group, f"ds = {noted(calls, 2500)}.map(wide){order}{share()}; it = ds.iterator(0); 0")
    start = stopped("firsts(it, 5)")
    stopped.process.send_signal(signal.SIGSTOP)
    whole = quick("firsts(it)")
    assert sorted(whole) == [n for n in range(2500) if n % 5 or not order]
    assert daemon.rows_kept() < 32 << 20
    stopped.process.send_signal(signal.SIGCONT)
    assert start + stopped("firsts(it)") == whole
    assert calls.seen()[2499] == 2  # it had been evicted
    assert stopped("warnings") == []


def test_a_reader_resumes_from_a_state_beside_another(daemon, readers, share):
    steady, crashing, resumed = readers(3)
    code = f"ds = D.range(400).filter(lambda n: n % 3).shuffle(30).batch(4){share()}"
    start = steady(f"{code}; it = iter(ds); list(islice(it, 2))")
    seen, state = crashing(f"{code}; it = iter(ds); list(islice(it, 20)), it.state_dict()")
    crashing.kill()
    rest = resumed(f"{code}; list(ds.iterator(state={state}))")
    assert seen + rest == start + steady("list(it)")
    assert resumed("list(ds)") == steady("list(ds)")
    steady.kill()
    resumed.kill()
    assert readers(1)[0](f"{code}; list(ds.iterator(state={state}))") == rest


@pytest.mark.parametrize("tail", ["", ".map(lambda row: np.negative(row, out=row))"])
def test_a_readers_writes_reach_no_other(daemon, readers, share, tail):
    writer, other = readers(2)
    code = f"D.range(60).map(wide){share()}"
    other(f"it = {code}.iterator(0); 0")
    assert writer(f"len([row.fill(-1) for row in {code}{tail}.iterator(0)])") == 60
    assert other("[int(row.mean()) for row in it]") == upto(60)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_readers_death_harms_no_other(daemon, readers, share, victim):
    group = readers(2)
    code = f"ds = D.range(3000).shuffle().map(wide){share()}; it = iter(ds); firsts(it, 3)"
    start, _ = [reader(code) for reader in group]
    group.pop(victim).kill()
    assert sorted(start + group[0]("firsts(it)")) == upto(3000)
    assert sorted(group[0]("firsts(ds)")) == upto(3000)


@pytest.mark.parametrize("mode", ["broadcast", "split"])
def test_a_worker_killed_in_a_shared_stage(start_daemon, gate, mode):
    start_daemon()
    pause = gate.pause_at(17)
    iterators = [iter(fl.Dataset.range(60).map(pause).share("killed", mode)) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        readings = threads.map(list, iterators)  # read-ahead alone may stop short of the gate
        try:
            os.kill(gate.wait_for_holder(), signal.SIGKILL)
        finally:
            gate.open()
        one, other = readings
    assert sorted(one + other) == upto(60) if mode == "split" else one == other == upto(60)


def test_every_reader_gets_an_elements_error_in_its_place(daemon, readers, share):
    group = readers(2)
    together(group, f"ds = D.range(4).map(lambda n: 6 // (2 - int(n))){share()}; it = iter(ds); 0")
    assert together(group, "next(it), next(it)") == [[3, 6]] * 2
    assert all("ZeroDivisionError" in error for error in together(group, "next(it)"))
    assert together(group, "list(it)") == [[-6]] * 2


@pytest.mark.parametrize("consumers", [None, 3])
def test_split_gives_each_element_once_in_each_epoch(daemon, readers, calls, share, consumers):
    group = readers(3)
    together(group, f"ds = {noted(calls, 500)}.shuffle(){share(mode='split', consumers=consumers)}; 0")
    by_reader = together(group, "[list(ds) for _ in range(4)]")
    for epoch in zip(*by_reader, strict=True):
        assert sorted(n for part in epoch for n in part) == upto(500)
    assert calls.seen() == dict.fromkeys(range(500), 4)


def test_split_gives_a_slow_reader_little_and_has_no_state(daemon, readers, share):
    slow, fast = readers(2)
    code = f"ds = D.range(1000){share(mode='split')}; it = iter(ds)"
    start = slow(f"{code}; firsts(it, 1)")
    most = fast(f"{code}; firsts(it)")
    assert "has no state" in slow("it.state_dict()")
    assert sorted(start + slow("firsts(it)") + most) == upto(1000)
    assert len(most) > 980


@pytest.mark.parametrize(
    ("later", "dies"),
    [
        ("", True),
        (".batch(7)", False),
        (".filter(np.isfinite).shuffle(20).batch(3)", True),
        (".repeat(1)", False),
    ],
)
def test_what_a_reader_of_a_split_did_not_receive_goes_to_the_others(daemon, readers, share, later, dies):
    leaving, staying = readers(2)
    shared = f"ds = D.range(1000){share(mode='split')}"
    got = staying(f"{shared}{'.repeat(1)' * ('repeat' in later)}; it = iter(ds); firsts(it, 1)")
    # One element at a time is delivered, so the reader holds none that it has not returned.
    got += leaving(f"{shared}{later}.prefetch(2); it = iter(ds); np.hstack(list(islice(it, 40)))")
    jobs = len(daemon.status()["jobs"])
    leaving.kill() if dies else leaving("it.close()")
    wait_until(lambda: len(daemon.status()["jobs"]) < jobs)
    assert sorted(got + staying("firsts(it)")) == upto(1000)
    assert staying("firsts(ds)") == upto(1000)


def test_an_element_of_a_split_that_was_received_in_part_goes_to_another_reader_whole(daemon):
    staying = iter(fl.Dataset.range(200).share("parts", "split"))
    got = [next(staying)]
    leaving = iter(fl.Dataset.range(200).share("parts", "split").map(lambda n: [n, n]).unbatch().prefetch(2))
    got += list(islice(leaving, 5))[:4:2]
    leaving.close()
    assert sorted([*got, *staying]) == upto(200)


def test_a_lone_reader_of_a_split_can_peek_and_repeat(daemon):
    dataset = fl.Dataset.range(20).share("lone", "split")
    assert dataset.peek(2) == [0, 1]
    assert list(dataset) == upto(20)
    assert list(dataset.repeat(2)) == upto(20) * 2


def test_peeking_at_a_split_takes_nothing_from_other_readers(daemon, readers, share):
    reader, peeker = group = readers(2)
    together(group, f"ds = D.range(500){share(mode='split')}; 0")
    start = reader("it = iter(ds); firsts(it, 1)")
    assert len(peeker("ds.peek(2)")) == 2
    assert start + reader("firsts(it)") == upto(500)


def test_consumers_waits_for_them_all_without_spinning(start_daemon, readers, calls, share):
    daemon = start_daemon()
    first, second = readers(2)
    code = f"ds = {noted(calls, 50)}{share(consumers=2)}; list(ds), warnings"
    first.begin(code)
    wait_until(lambda: daemon.status()["jobs"])
    assert_idle(daemon)
    assert not first.has_answered()
    assert second(code) == first.answer() == [upto(50), []]
    assert calls.seen() == Counter(range(50))


def test_consumers_times_out_with_one_warning(daemon, readers, share):
    (reader,) = readers(1)
    code = f"ds = D.range(5){share(consumers=2, timeout=0.1)}; list(ds), list(ds), warnings"
    first, second, (warning,) = reader(code)
    assert first == second == upto(5)
    assert "Only 1 of 2 readers" in warning


def test_peek_does_not_wait_for_consumers(daemon, readers, share):
    assert readers(1)[0](f"D.range(5){share(consumers=2)}.peek(2)") == [0, 1]


@pytest.mark.parametrize("leaving", ["closes", "dies"])
def test_consumers_keeps_readers_in_step_until_one_leaves(start_daemon, readers, calls, share, leaving):
    daemon = start_daemon(memory=32 << 20)
    fast, slow = group = readers(2)
    together(group, f"ds = {noted(calls, 2500)}.map(wide){share(consumers=2)}; it = iter(ds); 0")
    assert slow("firsts(it, 2)") == [0, 1]
    fast.begin("firsts(it)")
    assert_idle(daemon)
    assert not fast.has_answered()
    assert daemon.rows_kept() < 32 << 20
    slow("it.close()") if leaving == "closes" else slow.kill()
    assert fast.answer() == upto(2500)
    assert calls.seen() == Counter(range(2500))


@pytest.mark.parametrize(("count", "width"), [(1500, 8192), (30, 400_000)], ids=["small", "past the window"])
def test_consumers_stay_in_step_from_one_epoch_to_the_next(start_daemon, readers, calls, share, count, width):
    daemon = start_daemon(memory=32 << 20)
    fast, slow = group = readers(2)
    together(group, f"ds = {noted(calls, count)}.map(lambda n: np.full({width}, n)){share(consumers=2)}; 0")
    assert together(group, "firsts(ds)") == [upto(count)] * 2
    fast.begin("firsts(ds)")
    assert_idle(daemon)
    assert slow("firsts(ds)") == fast.answer() == upto(count)
    assert calls.seen() == dict.fromkeys(range(count), 2)
    fast.begin("firsts(ds)")
    slow.kill()
    assert fast.answer() == upto(count)


@pytest.mark.parametrize("closes", [False, True])
def test_consumers_goes_on_without_a_reader_that_stays_away(daemon, readers, share, closes):
    going, staying = group = readers(2)
    timeout = 300 if closes else 0.2
    together(group, f"ds = D.range(10_000){share(consumers=2, timeout=timeout)}; it = iter(ds); 0")
    staying.begin("next(it), it.close()" if closes else "len(list(it))")
    assert going("len(list(it))") == 10_000
    staying.answer()
    counts, warnings = going("warnings.clear(); [len(list(ds)) for _ in range(2)], warnings")
    assert counts == [10_000] * 2
    assert len(warnings) <= (not closes)


def test_nothing_is_left_when_the_readers_have_gone(start_daemon, readers):
    daemon = start_daemon()
    group = readers(2)
    for mode in ("broadcast", "split"):
        code = f"D.range(300).map(wide).share('{mode}', '{mode}')"
        together(group, f"ds = {code}; whole = firsts(ds); {mode} = ds, iter(ds); firsts({mode}[1], 1)")
    assert daemon.rows_kept() > 0
    for reader in group:
        reader.kill()

    def is_empty():
        status = daemon.status()
        return not (status["jobs"] or status["memory"]["inputs"] or status["memory"]["used"])

    wait_until(lambda: is_empty() and not daemon.rows_kept())


def test_equal_large_inputs_are_one_copy(start_daemon, readers):
    daemon = start_daemon()
    first, *others = readers(3)
    paths = "D.from_sequence([f'{n:020}' for n in range(50_000)])"
    code = f"ds = D.zip((D.from_tensor_slices(np.arange(200_000)), {paths})); next(ds.skip(7).iterator(0))"
    assert first(code) == [7, f"{7:020}"]
    one = daemon.status()["memory"]["inputs"]
    assert together(others, code) == [[7, f"{7:020}"]] * 2
    first.kill()
    assert together(others, "next(ds.iterator(1))") == [[0, "0" * 20]] * 2
    assert 2_600_000 < daemon.status()["memory"]["inputs"] < 1.01 * one


def test_large_inputs_that_differ_in_one_byte_are_kept_apart(daemon):
    arrays = [np.zeros(1 << 21, np.uint8) for _ in range(2)]
    arrays[1][1] = 1
    datasets = [fl.Dataset.from_tensor_slices(array).take(3) for array in arrays]
    assert [list(dataset) for dataset in datasets] == [[0, 0, 0], [0, 1, 0]]
