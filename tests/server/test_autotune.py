"""The tuner's logic, fed with measurements."""

from math import ceil

import pytest

from feedline import Dataset
from feedline_engine.meter import Meter
from feedline_engine.operators.tuning import AutotuneAlgorithm
from feedline_engine.reporting.statistics import judge, operator_stats
from feedline_server.autotune.estimates import TASK_SECONDS, Load, TaskSizer
from feedline_server.autotune.tuner import MOST_DEPTH, Climber, Pacer, Taken, tuner_for
from feedline_server.worker.threads import MOST_THREADS, Usage, calls_in_a_row, next_threads

WORKERS = 8


class Trainer:
    """Takes deliveries of one element, on a clock of its own."""

    def __init__(self, tuner):
        self.tuner, self.now = tuner, 0.0
        self.stage = tuner.stage(0, "map")

    def take(self, worked, waited=0.0, ready=0, cost=0.0, rested=False):
        if rested:
            self.tuner.record_full(self.now)
        self.now += worked + waited
        self.stage.busy_seconds += cost
        self.tuner.record_taken(self.now, Taken(1, worked, waited, ready))

    def take_slowly(self, steps, cost=0.01):
        for _ in range(steps):
            self.take(0.1, ready=self.tuner.depth - 1, cost=cost, rested=True)


def test_tasks_are_longer_only_while_the_trainer_does_little_but_wait():
    trainer = Trainer(Pacer(WORKERS))
    trainer.take(0.001, waited=0.1)
    assert trainer.tuner.task_seconds == TASK_SECONDS
    for _ in range(20):
        trainer.take(0.001, waited=0.1)
    assert trainer.tuner.task_seconds > TASK_SECONDS
    trainer.take_slowly(20)
    assert trainer.tuner.task_seconds == TASK_SECONDS


def test_depth_grows_while_the_trainer_waits_and_workers_rest_but_not_for_ever():
    trainer, depths = Trainer(Pacer(WORKERS)), []
    for _ in range(400):
        trainer.take(0.05, waited=0.05, rested=True)
        depths.append(trainer.tuner.depth)
    assert depths == sorted(depths) and depths[0] < depths[5] and depths[-1] == MOST_DEPTH


def test_depth_stays_when_workers_never_rest():
    trainer = Trainer(Pacer(WORKERS))
    for _ in range(100):
        trainer.take(0.001, waited=0.05)
    assert trainer.tuner.depth == WORKERS + 2


@pytest.mark.parametrize("burst", [20, 60])
def test_depth_comes_to_cover_a_burst_and_stays(burst):
    trainer, waits = Trainer(Pacer(WORKERS)), []
    for _ in range(40):
        ready = trainer.tuner.depth
        trainer.take(1.0, ready=ready - 1, cost=8.0, rested=True)
        for number in range(2, burst + 1):
            trainer.take(0.0001, waited=0.005 * (number > ready), ready=max(0, ready - number))
        waits.append(burst > ready)
    assert waits[0] and not any(waits[2:])
    assert trainer.tuner.depth < 3 * burst


def test_one_slow_element_deepens_the_window_enough_to_hide_the_next():
    trainer = Trainer(Pacer(WORKERS))
    trainer.take_slowly(5)
    before = trainer.tuner.depth
    trainer.take(0.1, waited=1.0)
    assert trainer.tuner.depth >= before + 10
    assert "slow element" in trainer.tuner.choices[-1]["reason"]


@pytest.mark.parametrize(("cost", "workers"), [(0.01, 1), (0.14, 3), (0.7, WORKERS)])
def test_a_slow_trainer_keeps_twice_the_workers_that_it_needs(cost, workers):
    trainer = Trainer(Pacer(WORKERS))
    trainer.take_slowly(200, cost)
    assert trainer.stage.workers == workers and workers < trainer.tuner.depth <= max(3, workers + 1)
    assert trainer.tuner.choices[-1]["reason"] == "the trainer is the slow one"


def test_one_wait_takes_everything_back_and_giving_back_then_takes_longer():
    trainer = Trainer(Pacer(WORKERS))
    trainer.take_slowly(25)
    assert trainer.stage.workers == 1
    trainer.take(0.001, waited=0.001)
    assert trainer.stage.workers == WORKERS and trainer.tuner.depth >= WORKERS + 2
    trainer.take_slowly(25)
    assert trainer.stage.workers == WORKERS
    trainer.take_slowly(25)
    assert trainer.stage.workers == 1


def test_deliveries_are_small_only_for_a_slow_trainer():
    slow, fast = Pacer(WORKERS), Pacer(WORKERS)
    slow.record_taken(1.0, Taken(4, 1.0, 0.0, 3))
    fast.record_taken(1.0, Taken(1000, 0.001, 0.04, 0))
    assert slow.most_in_a_delivery() == 1 and fast.most_in_a_delivery() > 50_000


@pytest.mark.parametrize(("seconds", "nbytes", "length"), [(1e-4, 8, 400), (1.0, 8, 1), (1e-6, 1 << 20, 16)])
def test_tasks_are_sized_by_time_and_bytes_and_follow_a_change(seconds, nbytes, length):
    sizer = TaskSizer()
    for each in [(0.002, 100)] * 20 + [(seconds, nbytes)] * 40:
        sizer.record(sizer.length, sizer.length * each[0], sizer.length * each[1], TASK_SECONDS, 16 << 20)
    assert sizer.length == pytest.approx(length, abs=1)


@pytest.mark.parametrize(("wait", "waves"), [(0.05, 1), (0.03, 3), (0.5, 1)])
def test_a_task_of_waits_fills_its_threads_a_whole_number_of_times(wait, waves):
    sizer, threads = TaskSizer(), 256
    for _ in range(30):
        seconds = ceil(sizer.length / threads) * wait * 1.05
        sizer.record(sizer.length, seconds, 8 * sizer.length, 0.1, 16 << 20, threads)
    assert sizer.length == waves * threads


def test_threads_grow_for_waiting_and_shrink_for_computing():
    threads = 1
    for _ in range(6):
        threads = next_threads(threads, threads, Usage(0.02, 1e-5 * threads, threads), 0.02)
    assert threads == MOST_THREADS
    for _ in range(6):
        threads = next_threads(threads, threads, Usage(0.001 * threads, 0.001 * threads, threads), 0.001)
    assert threads == 1


def test_threads_make_several_calls_in_a_row_only_when_they_can_grow_no_more_and_calls_are_short():
    assert calls_in_a_row(MOST_THREADS, 0.02) > 1
    assert calls_in_a_row(MOST_THREADS, 5.0) == calls_in_a_row(MOST_THREADS // 4, 0.02) == 1


def test_a_busy_machine_brings_no_threads():
    assert next_threads(1, 10, Usage(0.1, 0.01, 0), 0.001) == 1


@pytest.mark.parametrize("best", [0.01, 0.16])
def test_the_hill_climb_finds_the_best_task_length_and_gives_nothing_back(best):
    trainer = Trainer(Climber(WORKERS))
    for _ in range(2000):
        now = trainer.tuner.task_seconds
        trainer.take(0.01 * max(now / best, best / now), ready=5)
    kept = [choice["value"] for choice in trainer.tuner.choices if choice["setting"] == "task_seconds"]
    assert kept[-1] == best
    assert trainer.stage.workers == WORKERS and trainer.tuner.depth <= 2 * (WORKERS + 2)


@pytest.mark.parametrize("algorithm", AutotuneAlgorithm)
def test_other_algorithms_run_as_the_nearer_one_and_say_so(algorithm):
    tuner = tuner_for({"autotune.autotune_algorithm": algorithm}, WORKERS)
    assert type(tuner) is (Pacer if algorithm.name in ("DEFAULT", "STAGE_BASED") else Climber)
    said = any(algorithm.name in choice["reason"] for choice in tuner.choices)
    assert said == (algorithm.name not in ("DEFAULT", "HILL_CLIMB"))


def test_nothing_moves_when_disabled():
    trainer = Trainer(tuner_for({"autotune.enabled": False}, WORKERS))
    trainer.take(0.1, waited=1.0, rested=True)
    trainer.take_slowly(100)
    assert (trainer.tuner.depth, trainer.stage.workers, len(trainer.tuner.choices)) == (WORKERS, WORKERS, 1)


def test_load_leaves_out_start_up_and_fades():
    load = Load()
    assert load.workers(10.0) == 0
    for now in (10.1, 10.2):
        for _ in range(3):
            load.record(now, 0.1)
    assert load.workers(10.2) == pytest.approx(3) and load.workers(30.0) < 0.01


@pytest.mark.parametrize(
    ("sleeps", "advice"), [(100, "num_parallel_calls=AUTOTUNE"), (3, "cache() after map")]
)
def test_the_verdict_tells_waiting_from_a_busy_machine(sleeps, advice):
    entry = {"name": "map", "seconds": 1.0, "cpu_seconds": 0.3, "elements": 100, "sleeps": sleeps}
    entry |= {"workers": 2, "could_use_threads": True, "cacheable": True, "bytes": 800, "length": 100}
    assert advice in judge({"operators": [entry]}, 0.5)["verdict"]


@pytest.mark.parametrize(
    ("dataset", "moved"),
    [
        (Dataset.range(9).shuffle(seed=0), "the shuffle"),
        (Dataset.range(9).distribute(0, 2), "distribute"),
        (Dataset.range(9).shuffle(seed=0).distribute(0, 2), "the shuffle and distribute"),
    ],
)
def test_the_verdict_says_what_must_move_after_a_cache(dataset, moved):
    plan = dataset.map(abs)._prepared_plan()
    meter = Meter()
    meter.of(plan.id).seconds = meter.of(plan.id).cpu_seconds = 1.0
    verdict = judge({"operators": operator_stats(plan, meter, 2, {})}, 0.5)["verdict"]
    assert "cache() after map(abs)" in verdict and f"with {moved} moved after it" in verdict


def test_tasks_are_longer_on_a_machine_whose_workers_would_flood_the_coordinator():
    small, large = (tuner_for({}, workers).task_seconds for workers in (128, 1024))
    assert small == TASK_SECONDS
    assert 1024 / large == 128 / small
