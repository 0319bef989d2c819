"""Ranks that disagree on the epoch get an error, and no others do."""

import os
from contextlib import ExitStack
from itertools import count

import pytest

from feedline_protocol.messages import Progress
from feedline_server.coordinator.rank_progress import RankProgress
from support.service import Daemon, start_trainer

# It runs each line that it is sent, and answers with any error.
OBEY = """
    from itertools import islice

    def read(source, steps=None):
        return len(list(islice(source, steps)))

    for line in sys.stdin:
        try:
            exec(line)
            print("ok")
        except fl.PipelineError as error:
            print(error)
"""
TRAIN = "fl.Dataset.range(400).shuffle(seed=0).distribute(rank, 2).batch(4)"
LENGTHS = count(400)


def send(process, line):
    process.stdin.write(line + "\n")
    process.stdin.flush()


def answer_of(process):
    answer = process.stdout.readline().strip()
    assert answer, process.stderr.read()
    return answer


def tell(process, line):
    send(process, line)
    return answer_of(process)


@pytest.fixture(scope="module")
def processes(shared_daemon):
    environment = os.environ | {"FEEDLINE_ADDRESS": shared_daemon.address}
    with ExitStack() as stack:
        yield [stack.enter_context(start_trainer(OBEY, env=environment)) for _ in range(4)]


@pytest.fixture
def play(processes):
    """Return a function that runs (process, line) steps in turn, and gives the numbers of those that raised."""

    def play(*steps, pipeline=TRAIN, ports=(1, 1, 2, 2)):
        # Another length makes it another pipeline, which no earlier test has read.
        pipeline = pipeline.replace("400", str(next(LENGTHS)))
        for number, process in enumerate(processes):
            settings = f"os.environ['MASTER_PORT'] = '{ports[number]}'; rank = {number % 2}"
            assert tell(process, f"{settings}; make = lambda: {pipeline}; ds = make()") == "ok"
        answers = [tell(processes[number], line) for number, line in steps]
        assert all(answer == "ok" or "disagree on the epoch" in answer for answer in answers), answers
        return [number for number, answer in enumerate(answers) if answer != "ok"]

    return play


PEEK, WHOLE, START = "next(iter(ds))", "read(ds)", "it = iter(ds); read(it, 1)"


@pytest.mark.parametrize(
    ("steps", "raising"),
    [
        ([(0, PEEK), (0, WHOLE), (1, START), (1, "next(it)"), (1, "next(it)")], [3, 4]),
        ([(1, WHOLE), (0, PEEK), (0, "next(iter(ds))")], [2]),
        ([(1, START), (0, PEEK), (0, START), (1, "next(it)"), (0, "next(it)")], [3, 4]),
        ([(1, "read(ds, 3)"), (1, START), (0, WHOLE)], [2]),
        ([(0, "iter(ds)"), (0, START), (1, START)], [2]),
        ([(0, "kept = iter(ds); next(kept)"), (0, WHOLE), (1, WHOLE)], [2]),
        ([(0, "next(iter(ds.prefetch()))"), (0, "read(ds.prefetch())"), (1, "read(ds.prefetch())")], [2]),
        ([(0, "ds.set_epoch(3); " + PEEK), (0, WHOLE), (1, "ds.set_epoch(3); " + WHOLE)], [2]),
        ([(0, "read(ds.iterator(state=ds.iterator(3).state_dict()))"), (1, WHOLE)], [1]),
        ([(0, WHOLE), (1, WHOLE), (0, PEEK), (0, WHOLE), (1, WHOLE)], [4]),
        ([(0, PEEK), (0, WHOLE), (1, WHOLE), *((r, "ds.set_epoch(2); " + WHOLE) for r in (0, 1))], [2]),
    ],
)
def test_ranks_in_different_epochs_get_an_error(play, steps, raising):
    assert play(*steps) == raising


@pytest.mark.parametrize(
    "steps",
    [
        [(0, WHOLE)] * 3 + [(1, WHOLE)] * 3,
        [(0, PEEK), (0, WHOLE), (1, PEEK), (1, WHOLE)],
        [(0, "read(ds, 5)")] * 3 + [(1, "read(ds, 5)")] * 3,
        [(0, "read(ds, 45)")] * 2 + [(1, "read(ds, 45)")] * 2,
        [(0, "ds.peek(2); read(ds.iterator(0), 3); read(ds.take(2))"), (0, WHOLE), (1, WHOLE)],
        [(0, PEEK), (0, PEEK), *((r, "ds.set_epoch(0); " + WHOLE) for r in (1, 0))],
        [(0, PEEK), *((r, "ds.set_epoch(5); " + WHOLE) for r in (1, 0))],
        [(0, START), (0, PEEK), (1, WHOLE), (0, "read(it)")],
        [(0, "read(make(), 2)"), (0, WHOLE), (1, WHOLE)],
        [(r, "a, b = iter(ds), iter(ds); read(zip(a, b))") for r in (0, 1)],
        [(0, "read(ds, 2)"), (0, "read(ds, 2)"), (3, WHOLE), (2, WHOLE), (1, "read(ds, 2)")],
    ],
)
def test_ranks_that_agree_get_none(play, steps):
    assert play(*steps) == []


def test_an_order_that_no_epoch_changes_is_not_checked(play):
    evaluation = "fl.Dataset.range(400).random_map(lambda n, rng: n, seed=0).distribute(rank, 2)"
    assert play((0, PEEK), (0, WHOLE), (1, WHOLE), pipeline=evaluation) == []


def test_jobs_with_no_launcher_are_not_taken_for_one(play):
    short = "read(ds, 2); read(ds, 2)"
    assert play((0, short), (1, short), (3, WHOLE), (2, WHOLE), ports=[""] * 4) == []


def test_one_process_may_read_several_ranks(play):
    assert play((0, PEEK), (0, WHOLE), (0, "rank = 1; read(make())")) == []


def test_a_rank_that_has_gone_counts_for_a_while_and_only_in_its_own_run():
    def others(client, rank, now, parent=1):
        return board.post(client, Progress("run", rank, parent, f"of {client}"), now).readings

    board = RankProgress()
    others(10, 0, now=0)
    board.release(10, now=1)
    assert others(11, 1, now=2) == {0: ("of 10",)}
    assert others(11, 1, now=100) == {}
    board.release(11, now=100)
    assert others(12, 0, now=101, parent=2) == {}
    assert others(13, 1, now=101) == {0: ("of 12",)}


def test_ranks_on_two_daemons_compare_through_their_process_group(daemon, tmp_path):
    pytest.importorskip("torch")
    with Daemon(workers=1) as far, ExitStack() as stack:
        ranks = [
            stack.enter_context(start_trainer(OBEY, env=os.environ | {"FEEDLINE_ADDRESS": each.address}))
            for each in (daemon, far)
        ]

        def together(line):
            for rank, process in enumerate(ranks):
                send(process, f"rank = {rank}; {line}")
            return list(map(answer_of, ranks))

        start = f"dist.init_process_group('gloo', 'file://{tmp_path}/store', rank=rank, world_size=2)"
        make = "ds = fl.Dataset.range({}).shuffle(seed=0).distribute()"
        # A rank that has an error must not leave the other waiting, so both stop at the same step.
        train = "it = iter(ds); [(next(it), dist.barrier()) for _ in range(4)]"
        together(f"os.environ['GLOO_SOCKET_IFNAME'] = 'lo'; import torch.distributed as dist; {start}")
        assert together(make.format(40)) == ["ok"] * 2
        for _ in range(3):
            assert together("[dist.barrier() for _ in ds]") == ["ok"] * 2
        assert tell(ranks[0], f"{PEEK}; {WHOLE}") == "ok"
        assert "rank 0 left epoch 3 after 1 of its steps" in tell(ranks[1], WHOLE)

        assert together(f"{make.format(42)}; rank or read(ds); {train}") == ["ok"] * 2
        assert tell(ranks[0], "next(it)") == "ok"
        assert "rank 1 reads epoch 0 in step with epoch 1 of rank 0" in tell(ranks[1], "next(it)")
