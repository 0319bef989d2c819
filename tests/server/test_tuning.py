"""Statistics, bounds and budgets, on a real daemon."""

import time
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from support.service import Calls, Daemon, wait_until

D = fl.Dataset
COUNT, DELAY = 12, 0.015
WIDE = 4


@pytest.fixture(scope="module")
def wide_daemon():
    with Daemon(workers=WIDE) as daemon:
        yield daemon


@pytest.fixture
def wide(wide_daemon, monkeypatch):
    monkeypatch.setenv("FEEDLINE_ADDRESS", wide_daemon.address)
    return wide_daemon


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")


def planted():
    """Pipelines with a delay in the operator named `culprit`. Workers cannot import this file, so all is local."""

    def slow(x):
        time.sleep(DELAY)
        return x

    class Slow:
        def __len__(self):
            return COUNT

        def __getitem__(self, index):
            return slow(index)

    numbers, named = D.range(COUNT).map(lambda x: x + 1, name="before"), {"name": "culprit"}
    return {
        "source": D.from_sequence(Slow(), **named),
        "generator": D.from_generator(lambda: map(slow, range(COUNT)), **named),
        "map": numbers.map(slow, **named),
        "map before a filter": numbers.map(slow, **named).filter(lambda x: x > 0),
        "map before a cache": numbers.map(slow, **named).cache(),
        "threaded map": numbers.map(lambda x: slow(slow(x)), fl.AUTOTUNE, **named),
        "filter": numbers.filter(lambda x: slow(x) > 0, **named),
        "first of two filters": numbers.filter(lambda x: slow(x) > 0, **named).filter(lambda x: x > 0),
        "flat_map": numbers.flat_map(lambda x: D.from_tensors(slow(x)), **named),
        "inside flat_map": numbers.flat_map(lambda x: D.from_tensors(x).map(slow), **named),
        "interleave": numbers.interleave(lambda x: D.from_tensors(slow(x)), 2, **named),
        "inside interleave": numbers.interleave(lambda x: D.from_tensors(x).map(slow), 2, **named),
        "scan": numbers.scan(0, lambda total, x: (total + x, slow(x)), **named),
        "collate_fn": numbers.batch(1, collate_fn=lambda rows: slow(rows[0]), **named),
        "bucket": numbers.bucket_by_sequence_length(lambda x: int(slow(x)), [5], [1, 1], **named),
        "mixture": D.sample_from_datasets([numbers, numbers.map(slow, **named)], seed=0),
    }


def stats_of(dataset, step=lambda: None):
    with dataset.iterator(0) as iterator:
        for _ in iterator:
            step()
        return iterator.stats()


def wait_for_rest(daemon):
    """The daemon starts all that it may after each event, so a job with no task will stay so."""
    wait_until(
        lambda: not any(stage["running"] for job in daemon.status()["jobs"] for stage in job["stages"])
    )


@pytest.mark.parametrize("place", planted())
def test_a_planted_delay_is_the_bottleneck(mode, place):
    stats = stats_of(planted()[place].map(lambda x: x, name="after").batch(2))
    assert stats["bottleneck"] == "culprit", stats["operators"]
    assert "culprit takes" in stats["verdict"]


def test_a_planted_delay_is_the_bottleneck_without_fusion(daemon):
    unfused = fl.Options(experimental_optimization={"apply_default_optimizations": False})
    assert (
        stats_of(planted()["map"].map(lambda x: x).batch(2).with_options(unfused))["bottleneck"] == "culprit"
    )


def test_a_planted_delay_is_the_bottleneck_in_an_epoch_of_one_batch(mode):
    assert stats_of(planted()["map"].batch(COUNT))["bottleneck"] == "culprit"


def test_a_slow_trainer_is_the_bottleneck(mode, request):
    def step():
        if mode == "daemon":  # slower than the workers, however slow they are
            wait_for_rest(request.getfixturevalue("daemon"))
        time.sleep(0.06)

    stats = stats_of(D.range(8).map(lambda x: x + 1), step)
    assert stats["bottleneck"] == "consumer" and "keeps up" in stats["verdict"]


def test_only_a_function_that_sleeps_is_told_to_use_threads(mode):
    def compute(x):
        until = time.process_time() + 0.001
        while time.process_time() < until:
            pass
        return x

    assert "AUTOTUNE" in stats_of(planted()["map"])["verdict"]
    # A worker sleeps whenever its watchdog takes the interpreter. That must stay rare among the elements.
    assert "AUTOTUNE" not in stats_of(D.range(10 * COUNT).map(compute).filter(lambda x: x > 0))["verdict"]


@pytest.mark.parametrize(
    ("where", "mix"), [("debug", "sample"), ("debug", "choose"), ("daemon", "sample"), ("daemon", "choose")]
)
def test_each_source_of_a_mixture_is_counted(request, where, mix):
    request.getfixturevalue(where)
    sources = [D.from_tensors(name, name=name).repeat() for name in ("web", "books")]
    if mix == "sample":
        mixture = D.sample_from_datasets(sources, [0.8, 0.2], seed=1).take(200)
    else:
        mixture = D.choose_from_datasets(sources, D.range(200).map(lambda n: int(n % 5 == 0)))
    with mixture.iterator(0) as iterator:
        seen = Counter(map(str, iterator))
        assert [entry["sources"] for entry in iterator.stats()["operators"] if "sources" in entry] == [seen]


@pytest.mark.parametrize("bound", [0, 1, 2, 50])
@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize("start", [0, 5])
def test_prefetch_bounds_the_calls_ahead(wide, calls, bound, size, start):
    dataset = D.range(10_000).map(calls.noting())
    dataset, each = (dataset.batch(size) if size else dataset).prefetch(bound), size or 1
    state = None
    if start:
        with dataset.iterator(0) as iterator:
            list(islice(iterator, start))
            state = iterator.state_dict()
            wait_until(lambda: len(calls.seen()) >= (start + bound // 2) * each)
            wait_for_rest(wide)
        calls.path.write_text("")
    with dataset.iterator(0, state) as iterator:
        for taken in range(1, 31):
            assert np.ravel(next(iterator))[0] == (start + taken - 1) * each
            if taken in (1, 2, 3, 30):
                wait_until(lambda taken=taken: len(calls.seen()) >= (taken + bound // 2) * each)
                wait_for_rest(wide)
                assert max(calls.seen()) < (start + taken + bound) * each
        assert iterator.stats()["prefetch"] == bound


def test_a_batch_is_spread_over_all_workers_under_a_small_prefetch(wide, gate):
    dataset = D.range(64).map(gate.pause_at(*range(64))).batch(16).prefetch(1)
    with dataset.iterator(0) as iterator:
        wait_until(lambda: len(gate.holders()) == WIDE)
        gate.open()
        assert np.concatenate(list(iterator)).tolist() == list(range(64))


@pytest.mark.parametrize(("bound", "size"), [(0, 1), (1, 4), (2, 4), (5, 1)])
def test_prefetch_is_a_bound_across_epochs(wide, calls, bound, size):
    dataset, taken = D.range(6 * size).map(calls.noting()).batch(size).prefetch(bound), 0
    for _ in range(3):
        for _ in dataset:
            taken += 1
            wait_for_rest(wide)
            assert calls.seen().total() <= (taken + bound) * size
    assert taken == 18


def test_slack_period_keeps_refills_off_the_start_of_a_step(daemon):
    step = 0.1
    with D.range(100).map(lambda _: time.monotonic()).prefetch(2, slack_period=1).iterator(0) as iterator:
        asked, made = [], []
        for n in range(7):
            asked.append(time.monotonic())
            made.append(next(iterator))
            time.sleep(step)
            # Not for rest: a refill that is still held back runs no task.
            wait_until(lambda n=n: daemon.newest_job()["delivered"] >= n + 3)
    # Only a least delay is checked, which no load on the machine can shorten.
    assert all(made[n + 2] - asked[n] >= step / 5 for n in range(2, 5))


def busy_pipeline():
    noisy = D.range(300).shuffle(seed=1).random_map(lambda x, rng: x + rng.integers(1000), seed=2)
    return noisy.filter(lambda x: x % 3).shuffle(20, seed=3).map(lambda x: x * 2, fl.AUTOTUNE).batch(7)


def test_no_setting_changes_the_output(wide):
    dataset = busy_pipeline()
    variants = [dataset.model(algorithm) for algorithm in fl.AutotuneAlgorithm]
    variants += [dataset.model(cpu_budget=1, ram_budget=1), dataset.model(None, 0, 0)]
    variants += [dataset.prefetch(0), dataset.prefetch(1), dataset.prefetch(3, slack_period=2)]
    variants.append(dataset.with_options(fl.Options(autotune={"enabled": False})))
    expected = [batch.tolist() for batch in dataset.iterator(0)]
    for variant in variants:
        assert [batch.tolist() for batch in variant.iterator(0)] == expected, variant


def test_model_from_a_file(wide, tmp_path):
    path = tmp_path / "tuned.yaml"
    path.write_text(
        "pipeline:\n- range: 9\n- model: {algorithm: GRADIENT_DESCENT, cpu_budget: 2, ram_budget: 4096}\n"
    )
    dataset = fl.from_yaml(path)
    assert dataset.options() == D.range(9).model(fl.AutotuneAlgorithm.GRADIENT_DESCENT, 2, 4096).options()
    stats = stats_of(dataset)
    assert stats["elements"] == 9 and stats["stages"][-1]["workers"] == 2
    assert ("algorithm", "HILL_CLIMB") in [
        (choice["setting"], choice["value"]) for choice in stats["choices"]
    ]


@pytest.mark.parametrize("settings", [{"algorithm": "fastest"}, {"cpu_budget": -1}, {"ram_budget": 1.5}])
def test_model_refuses_bad_settings(settings):
    with pytest.raises(fl.PipelineError, match=next(iter(settings))):
        D.range(3).model(**settings)


def test_cpu_budget_is_obeyed(wide, gate):
    dataset = D.range(40).map(gate.pause_at(*range(40))).filter(lambda x: x >= 0).model(cpu_budget=2)
    with dataset.iterator(0) as iterator:
        wait_until(lambda: len(gate.holders()) == 2)
        assert sum(stage["running"] for stage in iterator.stats()["stages"]) == 2
        gate.open()
        assert list(iterator) == list(range(40))


@pytest.mark.parametrize("stages", [1, 2])
def test_ram_budget_is_obeyed(wide, calls, stages):
    row, fits = 1 << 18, 12
    dataset = D.range(200).map(calls.noting()).map(lambda n: np.full(row, n, np.uint8))
    dataset = dataset.filter(lambda _: True) if stages == 2 else dataset
    with dataset.model(ram_budget=fits * row).iterator(0) as iterator:
        for taken in range(1, 41):
            next(iterator)
            wait_for_rest(wide)
            assert len(calls.seen()) - taken <= fits + 1


def test_two_jobs_share_the_workers_whatever_their_elements_cost(daemon):
    def endless(seconds):
        return D.range(1 << 30).map(lambda x: time.sleep(seconds) or x, name="work").prefetch(1 << 20)

    def used():
        return np.array([job.stats()["operators"][1]["seconds"] for job in (first, second)])

    with endless(0.001).iterator(0) as first, endless(0.02).iterator(0) as second:
        next(first), next(second)
        before = used()
        wait_until(lambda: (used() - before).sum() > 2)
        shares = used() - before
    assert shares.min() > shares.sum() / 3
