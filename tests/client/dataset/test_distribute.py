"""distribute, from_streams and merge_states."""

import errno
import io
import json
import os
from contextlib import ExitStack
from itertools import chain, islice

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import Dataset
from support.compare import plain, plain_value
from support.service import Calls, run_trainer, start_trainer

MIB = 1 << 20


@pytest.fixture(autouse=True)
def launcher(monkeypatch):
    """Return a function that sets a launcher's variables, of which there are none at first."""
    for name in list(os.environ):
        if name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK") or name.startswith(
            ("SLURM_", "OMPI_", "PMI")
        ):
            monkeypatch.delenv(name)

    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


def read(dataset, limit=None, state=None):
    with dataset.iterator(state=state) if state else dataset.iterator(0) as iterator:
        return [plain_value(element) for element in islice(iterator, limit)]


def advance(dataset, steps, state=None):
    """Return some elements, and the state after them as a file would give it back."""
    with dataset.iterator(state=state) if state else dataset.iterator(0) as iterator:
        elements = [plain_value(element) for element in islice(iterator, steps)]
        return elements, json.loads(json.dumps(iterator.state_dict()))


def in_turn(ranks):
    """Merge the ranks' elements back into the input's order. This fails unless all have equally many."""
    return list(chain.from_iterable(zip(*ranks, strict=True)))


def numbers(count, filtered):
    return Dataset.range(count + 5).filter(lambda n: n < count) if filtered else Dataset.range(count)


# Finding the rank

OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 3, "PMIX_RANK": 1}
HYDRA = {"PMI_RANK": 2, "PMI_SIZE": 3}
SBATCH = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SRUN = SBATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_NTASKS": 2}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"RANK": 1, "WORLD_SIZE": 3, "LOCAL_RANK": 0}, [1, 4]),
        ({"SLURM_PROCID": 2, "SLURM_NTASKS": 3}, [2, 5]),
        ({"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2, "SLURM_NTASKS": 6}, [1, 3, 5]),
        ({"RANK": 1, "WORLD_SIZE": 3, "SLURM_PROCID": 0, "SLURM_NTASKS": 1}, [1, 4]),
        ({"LOCAL_RANK": -1, "RANK": "", "WORLD_SIZE": ""}, [0, 1, 2, 3, 4, 5]),
        (OPEN_MPI, [1, 4]),
        (HYDRA, [2, 5]),
        (SRUN | {"FLUX_TASK_RANK": 2, "FLUX_JOB_SIZE": 3}, [2, 5]),
        ({"JSM_NAMESPACE_RANK": 1, "JSM_NAMESPACE_SIZE": 3}, [1, 4]),
        ({"HOROVOD_RANK": 1, "HOROVOD_SIZE": 3}, [1, 4]),
        (SBATCH, [0, 1, 2, 3, 4, 5]),
        (SBATCH | {"SLURM_NTASKS": 3}, [0, 1, 2, 3, 4, 5]),
        ({"SLURM_JOB_ID": 7, "SLURM_NTASKS": 3}, [0, 1, 2, 3, 4, 5]),  # salloc's shell
        (SRUN | {"SLURM_STEP_ID": 0xFFFFFFFA}, [0, 1, 2, 3, 4, 5]),  # the same, on an allocated node
        (SRUN, [0, 2, 4]),
        (SRUN | {"WORLD_SIZE": 2, "SLURM_PROCID": 1}, [1, 3, 5]),
        (SRUN | OPEN_MPI, [1, 4]),
        (SRUN | HYDRA, [2, 5]),
        (SRUN | OPEN_MPI | {"RANK": 5, "WORLD_SIZE": 6}, [5]),
        ({"WORLD_SIZE": 3, "LOCAL_RANK": 2, "NODE_RANK": 0}, [2, 5]),
        ({"WORLD_SIZE": 6, "LOCAL_RANK": 2, "NODE_RANK": 1}, [5]),
        (SBATCH | {"SLURM_NTASKS": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "NODE_RANK": 0}, [1, 3, 5]),
    ],
)
def test_the_rank_is_found_at_iteration(mode, launcher, variables, expected):
    dataset = Dataset.range(6).distribute()
    launcher(**variables)
    assert (plain(dataset), len(dataset)) == (expected, len(expected))


def test_a_new_rank_counts_from_the_next_epoch(daemon, launcher):
    dataset = Dataset.range(6).distribute()
    for rank in (0, 0, 1, 2):
        launcher(RANK=rank, WORLD_SIZE=3)
        assert plain(dataset) == [rank, rank + 3]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": 1}, "RANK=1 but no WORLD_SIZE"),
        ({"WORLD_SIZE": 2}, "WORLD_SIZE=2 but no RANK"),
        ({"LOCAL_RANK": 0}, "LOCAL_RANK but neither"),
        ({"SLURM_PROCID": 1}, "SLURM_PROCID=1 but no SLURM_NTASKS"),
        ({"SLURM_NTASKS": 4}, "SLURM_NTASKS=4 but no SLURM_PROCID"),
        ({"PMIX_RANK": 1}, "PMIX_RANK but neither"),
        (SRUN | {"WORLD_SIZE": 4}, "WORLD_SIZE=4 but no RANK"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK=2 and WORLD_SIZE=2"),
        ({"RANK": "one", "WORLD_SIZE": 2}, "whole number in RANK, not 'one'"),
    ],
)
def test_partial_evidence_is_an_error_unless_there_are_arguments(debug, launcher, variables, message):
    launcher(**variables)
    with pytest.raises(fl.PipelineError, match=message):
        plain(Dataset.range(6).distribute())
    assert plain(Dataset.range(6).distribute(1, 3)) == [1, 4]


def test_lightning_has_a_length_before_its_rank_is_known(debug, launcher):
    launcher(WORLD_SIZE=8, LOCAL_RANK=0, NODE_RANK=1)  # on two nodes, or four, or eight
    dataset = Dataset.range(64).distribute().batch(4)
    assert len(dataset) == 2
    with pytest.raises(fl.PipelineError, match="start the process group before reading"):
        iter(dataset)


def test_a_torch_group_counts_before_variables_and_a_data_parallel_group_before_that(launcher):
    pytest.importorskip("torch")
    launcher(RANK=0, WORLD_SIZE=2)
    script = """
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        fl.enable_debug_mode()
        dataset = fl.Dataset.range(6).distribute()
        dist.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
        print(*dataset)
        dist.destroy_process_group()
        print(*dataset)
        for rank in range(4):  # ranks 0 and 1 are one stage of a model, and 2 and 3 the next
            dist.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
            group = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
            own = fl.Dataset.range(6).shuffle(seed=0).distribute(group=group)
            print(*own.random_map(lambda n, rng: f"{n}:{rng.random()}"))
            dist.destroy_process_group()
    """
    with_group, without, *stages = run_trainer(script).splitlines()
    assert (with_group, without) == ("2 5", "0 2 4")
    assert stages[:2] == stages[2:]
    assert sorted(word[0] for line in stages[:2] for word in line.split()) == list("012345")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 1}, "Give both"),
        ({"world_size": 2}, "Give both"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"rank": 0, "world_size": 0}, "world_size"),
        ({"remainder": "keep"}, "mask"),
        ({"replicas": 0}, "replicas"),
        ({"group": "dp"}, "must be a torch process group"),
        ({"group": "dp", "replicas": 2}, "Drop those"),
        ({"rank": 0, "world_size": 3, "replicas": 2}, "must divide"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fl.PipelineError, match=message):
        Dataset.range(6).distribute(**arguments)


@pytest.mark.parametrize("filtered", [False, True])
def test_replicas_read_alike(mode, launcher, filtered):
    dataset = numbers(6, filtered).random_map(lambda n, rng: (n, rng.random()))
    dataset = dataset.distribute(replicas=2).random_map(lambda n, a, rng: (n, a, rng.random()))
    dataset, ranks = dataset.with_options(fl.Options(seed=1)), []
    for rank in range(4):
        launcher(RANK=rank, WORLD_SIZE=4)
        ranks.append(read(dataset))
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3]
    assert [n for n, *_ in in_turn(ranks[::2])] == list(range(6))
    assert len({draw for *_, draw in in_turn(ranks[::2])}) == 6
    launcher(RANK=0, WORLD_SIZE=3)
    with pytest.raises(fl.PipelineError, match="does not divide the 3 ranks"):
        read(dataset)


def test_replicas_draw_alike_without_a_seed(mode):
    first, second, third, fourth = (
        read(Dataset.range(4).distribute(rank, 4, replicas=2).random_map(lambda n, rng: rng.random()))
        for rank in range(4)
    )
    assert first == second != third == fourth


# Remainders


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("remainder", ["drop", "pad", "mask"])
@pytest.mark.parametrize(("count", "size"), [(0, 2), (1, 3), (2, 5), (6, 3), (7, 3)])
def test_remainders(mode, filtered, remainder, count, size):
    steps = count // size if remainder == "drop" else -(-count // size)
    expected = [(n % count, n < count) if remainder == "mask" else n % count for n in range(steps * size)]
    ranks = [numbers(count, filtered).distribute(rank, size, remainder) for rank in range(size)]
    if count and not steps:
        for rank in ranks:
            with pytest.raises(fl.PipelineError, match=f"{count} elements for {size} ranks.*remainder"):
                read(rank)
    else:
        assert in_turn(map(read, ranks)) == expected
    assert {rank.cardinality() for rank in ranks} == {fl.UNKNOWN_CARDINALITY if filtered else steps}


@pytest.mark.parametrize("filtered", [False, True])
def test_an_epoch_with_no_full_batch_is_an_error(mode, filtered):
    dataset = numbers(7, filtered).distribute(0, 2)
    with pytest.raises(fl.PipelineError, match=r"batch\(4.*remainder.*no step"):
        read(dataset.batch(4, drop_remainder=True))
    assert read(dataset.batch(3, drop_remainder=True)) == [[0, 2, 4]]
    assert read(dataset.batch(3, drop_remainder=True).take(0)) == []


def test_an_empty_epoch_has_no_len_for_a_framework_to_skip():
    with pytest.raises(fl.PipelineError, match="remainder"):
        len(Dataset.range(3).distribute(0, 4))


def test_a_mask_is_batched_with_its_elements(mode):
    dataset = Dataset.range(5).map(lambda n: {"n": n}).distribute(1, 2, "mask").batch(2)
    assert plain(dataset) == [({"n": [1, 3]}, [True, True]), ({"n": [0]}, [False])]
    assert len(dataset) == 2 and dataset.element_spec[1].dtype == np.bool_


# Refusals


@pytest.mark.parametrize(
    "follow",
    [
        lambda ds: ds.filter(bool),
        lambda ds: ds.map(abs).batch(2).filter(len),
        lambda ds: ds.shuffle(4, seed=0),
        lambda ds: ds.ignore_errors(),
        lambda ds: ds.flat_map(Dataset.range),
        lambda ds: ds.interleave(Dataset.range, 2),
        lambda ds: ds.take_while(bool),
        lambda ds: ds.unique(),
        lambda ds: ds.skip(1),
        lambda ds: ds.shard(2, 0),
        lambda ds: ds.batch(2).unbatch(),
        lambda ds: ds.pack(4),
        lambda ds: ds.batch_by_tokens(8),
        lambda ds: ds.cache(),
        lambda ds: ds.share("name"),
        lambda ds: ds.concatenate(Dataset.range(2)),
        lambda ds: Dataset.zip(Dataset.range(2), ds),
        lambda ds: Dataset.sample_from_datasets([ds, Dataset.range(2)], seed=0),
        lambda ds: ds.distribute(),
    ],
)
def test_what_may_not_follow(follow):
    with pytest.raises(fl.PipelineError, match=r"cannot come after distribute.*(Move it before|Keep one)"):
        follow(Dataset.range(8).distribute(0, 2))


@pytest.mark.parametrize(
    ("follow", "expected"),
    [
        (lambda ds: ds.map(lambda n: -n), [-1, -3, -5]),
        (lambda ds: ds.map(lambda some: [-n for n in some], batch_size=2), [-1, -3, -5]),
        (lambda ds: ds.map(lambda n: 15 // int(n - 3)).ignore_errors(replace=True), [-8, -8, 7]),
        (lambda ds: ds.batch(2, drop_remainder=True), [[1, 3]]),
        (lambda ds: ds.map(np.arange).padded_batch(2), [[[0, 0, 0], [0, 1, 2]], [[0, 1, 2, 3, 4]]]),
        (lambda ds: ds.repeat().take(4).prefetch(2), [1, 3, 5, 1]),
    ],
)
def test_what_may_follow(mode, follow, expected):
    assert plain(follow(Dataset.range(6).distribute(1, 2))) == expected


@pytest.mark.parametrize(
    "precede",
    [
        lambda ds: ds.shuffle(),
        lambda ds: ds.shuffle(4),
        lambda ds: ds.random_map(lambda n, rng: rng.random()),
        lambda ds: ds.sample(np.ones(8)),
        lambda ds: Dataset.sample_from_datasets([ds, ds]),
        lambda ds: Dataset.random().take(8),
    ],
)
def test_unseeded_randomness_may_not_precede(debug, precede):
    def ranks(options):
        return [precede(Dataset.range(8)).distribute(r, 2).with_options(options) for r in range(2)]

    with pytest.raises(fl.PipelineError, match=r"has no seed.*Options\(seed=\)"):
        read(ranks(fl.Options())[0])
    seeded = fl.Options(seed=3)
    assert in_turn(map(read, ranks(seeded))) == read(precede(Dataset.range(8)).with_options(seeded))


def test_a_seed_on_the_shuffle_serves_what_follows_it(debug):
    def make():
        return Dataset.range(8).shuffle(seed=0).random_map(lambda n, rng: rng.random())

    assert in_turn(read(make().distribute(rank, 2)) for rank in range(2)) == read(make())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda ds: ds.map(abs, 2, deterministic=False).distribute(0, 2), "deterministic=False"),
        (
            lambda ds: ds.map(abs, 2).distribute(0, 2).with_options(fl.Options(deterministic=False)),
            "deterministic=False",
        ),
        (lambda ds: ds.share("name", "split").distribute(0, 2), "splits by timing"),
        (lambda ds: ds.flat_map(lambda n: Dataset.range(2).distribute(0, 2)), "outer pipeline"),
    ],
)
def test_other_disagreements_are_refused(mode, make, message):
    with pytest.raises(fl.FeedlineError, match=message):
        read(make(Dataset.range(8)))


def test_an_unseeded_shuffle_inside_a_function_is_alike_on_all_ranks(mode):
    def make():
        return Dataset.range(2).flat_map(lambda n: Dataset.range(20 * n, 20 * n + 20).shuffle())

    assert sorted(in_turn(read(make().distribute(rank, 2)) for rank in range(2))) == list(range(40))


# Failures


def failing(calls, error, times):
    """Return an identity function that raises `error` the first `times` that it sees 2."""
    note, path, cause = calls.noting(), calls.path, error.__cause__  # pickling drops a cause

    def fetch(n):
        if note(n) == 2 and path.read_text().split().count("2") <= times:
            raise error from cause
        return n

    return fetch


def wrapped(cause):
    error = RuntimeError("the request failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "disk"), TimeoutError("slow"), OSError("no errno"), wrapped(TimeoutError())]
)
def test_an_io_error_is_retried(mode, tmp_path, error):
    calls = Calls(tmp_path / "calls")
    dataset = Dataset.range(6).map(failing(calls, error, 1)).ignore_errors().distribute(0, 2)
    assert read(dataset) == [0, 2, 4]
    assert calls.seen()[2] == 2


def test_a_lasting_io_error_is_raised_in_its_place(mode, tmp_path):
    calls = Calls(tmp_path / "calls")
    dataset = Dataset.range(6).map(failing(calls, OSError(errno.EIO, "disk"), 99))
    with dataset.distribute(0, 2).iterator(0) as iterator:
        assert next(iterator) == 0
        with pytest.raises(fl.ElementError, match="disk"):
            next(iterator)
        assert list(iterator) == [4]
    assert calls.seen()[2] == 4


@pytest.mark.parametrize(
    "follow",
    [
        lambda ds: ds.ignore_errors(),
        lambda ds: ds.filter(lambda n: n != 2),
        lambda ds: ds.flat_map(lambda n: Dataset.range(3)),
        lambda ds: ds.map(np.arange).pack(2),
    ],
)
def test_an_io_error_that_moves_later_elements_is_raised_on_every_rank(mode, tmp_path, follow):
    """A rank that went on would read other elements than the ranks on a machine that had no fault."""
    dataset = Dataset.range(8).map(failing(Calls(tmp_path / "calls"), OSError(errno.EIO, "disk"), 99))
    for rank in range(2):
        with pytest.raises(fl.ElementError, match=r"disk.*ranks would otherwise disagree") as caught:
            read(follow(dataset).distribute(rank, 2))
        assert caught.value.__cause__.errno == errno.EIO


def test_an_element_that_kills_its_workers_is_skipped_on_every_rank(start_daemon):
    start_daemon()
    dataset = Dataset.range(5).map(lambda n: os._exit(1) if n == 2 else n).ignore_errors()
    assert [read(dataset.distribute(rank, 2)) for rank in range(2)] == [[0, 3], [1, 4]]


def test_corrupt_images_are_skipped(mode):
    def encoded(kind):
        pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
        return buffer.getvalue()

    def decode(n, data):
        Image.open(io.BytesIO(data)).load()
        return n

    jpeg, png = encoded("JPEG"), encoded("PNG")
    files = [jpeg, b"", jpeg[:-200], png, png[:200], b"not an image", jpeg[:30], jpeg, png]
    dataset = Dataset.from_sequence(list(enumerate(files))).map(decode).ignore_errors()
    assert [read(dataset.distribute(rank, 2)) for rank in range(2)] == [[0, 7], [3, 8]]


# Who computes what


def test_a_rank_computes_only_its_own_elements(mode, tmp_path):
    calls = Calls(tmp_path / "calls")
    dataset = Dataset.range(40).map(calls.noting()).shuffle(seed=0).distribute(1, 4)
    assert "part 1 of 4: this rank computes only its own elements" in dataset.explain()
    own = read(dataset)
    assert sorted(calls.seen().elements()) == sorted(own) and len(own) == 10


def test_work_after_the_last_filter_is_divided(daemon, tmp_path):
    calls = Calls(tmp_path / "calls")
    dataset = Dataset.range(40).filter(lambda n: n % 2).map(calls.noting()).distribute(1, 4)
    assert "done once on each machine" in dataset.explain()
    assert read(dataset) == sorted(calls.seen().elements()) == [3, 11, 19, 27, 35]


RANK_SCRIPT = """
    def load(n):
        with open({path!r}, "a") as log:
            log.write(f"{{n}}\\n")
        return np.full({width}, n)

    dataset = fl.Dataset.range({count}).map(load).{operator}.distribute({rank}, 3)
    with dataset.iterator(0) as iterator:
        firsts = (int((e["tokens"] if isinstance(e, dict) else e)[0]) for e in iterator)
        print(next(firsts))
        input()
        print(*firsts)
"""


@pytest.mark.parametrize(
    ("operator", "memory", "width"),
    [
        ("filter(lambda row: row[0] % 2 == 0)", None, 4),
        ("pack(8)", None, 4),
        ("filter(lambda row: row[0] % 2 == 0)", 32 * MIB, 16384),
    ],
)
def test_ranks_share_work_and_none_waits_for_a_stalled_or_absent_one(
    request, start_daemon, tmp_path, operator, memory, width
):
    if memory:
        start_daemon(memory=memory)
    else:
        request.getfixturevalue("daemon")
    calls, count = Calls(tmp_path / "calls"), 3000
    settings = {"path": str(calls.path), "width": width, "count": count, "operator": operator}
    with ExitStack() as stack:
        ranks = [stack.enter_context(start_trainer(RANK_SCRIPT.format(rank=r, **settings))) for r in (0, 1)]
        assert [trainer.stdout.readline() for trainer in ranks] == ["0\n", "2\n"]
        for rank, trainer in enumerate(ranks):  # the second stands still until the first has ended
            out, err = trainer.communicate("\n", timeout=60)
            assert list(map(int, out.split())) == list(range(2 * rank + 6, count, 6)), err
    # With little memory, the second rank is left behind and computes the rest again.
    assert max(calls.seen().values()) == (2 if memory else 1)


def test_from_yaml(mode, launcher, tmp_path):
    steps = ["range: 5", "distribute: {remainder: pad}", "batch: 2"]
    (tmp_path / "ranks.yaml").write_text("pipeline:\n" + "".join(f"  - {step}\n" for step in steps))
    dataset = fl.from_yaml(tmp_path / "ranks.yaml")
    launcher(RANK=1, WORLD_SIZE=2)
    assert plain(dataset) == [[1, 3], [0]]
    (tmp_path / "bad.yaml").write_text("pipeline:\n  - range: 5\n  - distribute\n  - unique\n")
    with pytest.raises(fl.PipelineError, match=r"(?s)bad.yaml.*cannot come after distribute"):
        fl.from_yaml(tmp_path / "bad.yaml")


def test_a_published_pipeline_takes_its_reader_s_rank(start_daemon, launcher):
    start_daemon()
    fl.connect().publish("ranks", Dataset.range(6).distribute())
    launcher(RANK=1, WORLD_SIZE=2)
    assert plain(fl.connect().dataset("ranks")) == [1, 3, 5]
    fl.connect().publish("unseeded", Dataset.range(6).shuffle().distribute())
    with pytest.raises(fl.PipelineError, match="has no seed"):
        iter(fl.connect().dataset("unseeded"))


# Resuming on other ranks


def packed():
    documents = Dataset.range(300).shuffle(seed=0).filter(lambda n: n % 5)
    return documents.map(lambda n: np.arange(1 + n % 7) + 10 * n).pack(6).map(lambda row: row["tokens"])


def global_batches(ranks):
    return [in_turn(step) for step in zip(*ranks, strict=True)]


@pytest.mark.parametrize("size", [1, 3, 8])
@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_a_filtered_packed_epoch_resumes_on_any_number_of_ranks(mode, size, remainder):
    whole = read(packed())
    before, states = zip(*(advance(packed().distribute(r, 2).batch(5), 3) for r in range(2)), strict=True)
    after = [
        read(packed().distribute(rank, size, remainder).batch(4), state=states[rank % 2])
        for rank in range(size)
    ]
    left = (len(whole) - 30) % size
    expected = whole[: len(whole) - left] if remainder == "drop" else whole + whole[: -left % size]
    assert list(chain(*global_batches(before), *global_batches(after))) == expected


@pytest.mark.parametrize("source", [packed, lambda: Dataset.range(120).shuffle(seed=0)])
@pytest.mark.parametrize(
    "follow",
    [
        lambda ds, batch: ds.batch(batch, drop_remainder=True),
        lambda ds, batch: ds.batch(batch, drop_remainder=True).repeat(3),
        lambda ds, batch: ds.batch(batch, drop_remainder=True).repeat().take(16),
        lambda ds, batch: ds.batch(batch).take(4).repeat(4),
        lambda ds, batch: ds.take(4 * batch).repeat(4).batch(batch),
    ],
)
def test_global_batches_stay_the_same_through_changes_of_size(mode, source, follow):
    def ranks(size):
        return [follow(source().distribute(rank, size), 24 // size) for rank in range(size)]

    batches, state = [], None
    for size, steps in [(2, 2), (1, 1), (8, 1), (3, 3), (3, 1), (2, None)]:
        parts, states = zip(*(advance(rank, steps, state) for rank in ranks(size)), strict=True)
        batches, state = batches + global_batches(parts), states[-1]
    assert batches == global_batches(map(read, ranks(2)))


@pytest.mark.parametrize("filtered", [False, True])
def test_the_epoch_after_a_change_of_size_is_whole(mode, filtered):
    source = numbers(12, filtered).shuffle(12, seed=0)
    _, state = advance(source.distribute(0, 2), 3)
    dataset = source.distribute(1, 3)
    assert read(dataset, state=state) == read(source)[7::3]
    assert plain(dataset) == plain(source.iterator(1))[1::3]


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("remainder", ["drop", "pad", "mask"])
def test_a_state_after_the_last_step_yields_nothing_on_other_ranks(mode, filtered, remainder):
    steps = 2 if remainder == "drop" else 3
    _, state = advance(numbers(7, filtered).distribute(0, 3, remainder), steps)
    rest = [read(numbers(7, filtered).distribute(rank, 2, remainder), state=state) for rank in range(2)]
    assert rest == [[], []]


ENDINGS = {  # what follows distribute, and the steps that three ranks take over 23 elements
    "rounds": (lambda dataset: dataset, 7),
    "full batches": (lambda dataset: dataset.batch(3, drop_remainder=True), 2),
    "take": (lambda dataset: dataset.take(2), 2),
    "take and batch": (lambda dataset: dataset.take(5).batch(2, drop_remainder=True), 2),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_an_end_that_was_not_yet_seen_leaves_no_remainder_for_other_ranks(mode, ending, size):
    after, steps = ENDINGS[ending]
    _, state = advance(after(numbers(23, True).distribute(0, 3)), steps)
    other = after(numbers(23, True).distribute(0, size))
    assert read(other, state=state) == []
    _, again = advance(other, 0, state)
    assert read(after(numbers(23, True).distribute(0, 5)), state=again) == []


def test_a_pass_that_had_no_whole_step_left_is_over_for_other_ranks(mode):
    _, state = advance(numbers(23, True).distribute(0, 3).repeat(2), 7)
    assert read(numbers(23, True).distribute(0, 1).repeat(2), state=state) == read(numbers(23, True))
    _, state = advance(numbers(23, True).distribute(0, 3).repeat(2), 6)
    whole = read(numbers(23, True))
    assert read(numbers(23, True).distribute(0, 1).repeat(2), state=state) == whole[18:] + whole


# Streams


def streams(note=int):
    def make(number):
        own = Dataset.range(1000 * number, 1000 * number + 30).shuffle(seed=number).repeat()
        return own.map(note).filter(lambda n: n % 3)

    return Dataset.from_streams(make, 4)


def test_a_rank_computes_only_its_own_streams(mode, tmp_path):
    calls = Calls(tmp_path / "calls")
    dataset = streams(calls.noting()).distribute(1, 2)
    assert "only its own streams" in dataset.explain()
    assert read(dataset, 50) == read(streams(), 100)[1::2]
    assert {n // 1000 for n in calls.seen()} == {1, 3}
    assert "once on each machine" in streams().distribute(1, 3).explain()


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_merged_states_resume_on_any_number_of_ranks(mode, size):
    states = [advance(streams().distribute(rank, 2).batch(3), 15)[1] for rank in range(2)]
    merged = json.loads(json.dumps(fl.merge_states(states)))
    parts = [advance(streams().distribute(rank, size), 24 // size, merged) for rank in range(size)]
    again = fl.merge_states([state for _, state in parts])
    rest = [read(streams().distribute(rank, 4), 10, again) for rank in range(4)]
    assert in_turn(part for part, _ in parts) + in_turn(rest) == read(streams(), 154)[90:]


def test_an_unmerged_state_gives_the_right_elements_on_every_rank(mode):
    _, state = advance(streams().distribute(0, 2), 25)
    assert in_turn(read(streams().distribute(r, 2), 10, state) for r in range(2)) == read(streams(), 70)[50:]


def test_merge_states_refuses_what_is_not_one_step_of_one_run(debug):
    _, state = advance(streams().distribute(0, 2), 4)
    for given, message in [
        (state, "a list with each rank's state"),
        ([], "a list with each rank's state"),
        ([state, {}], "state"),
        ([state, advance(streams().distribute(1, 2), 5)[1]], "at step 4 .* at step 5"),
        ([state, advance(streams().distribute(1, 4), 4)[1]], "different numbers of ranks"),
        ([state, advance(Dataset.range(20).distribute(1, 2), 4)[1]], "different pipelines"),
    ]:
        with pytest.raises(fl.PipelineError, match=message):
            fl.merge_states(given)


def test_streams_must_be_endless_datasets(mode):
    with pytest.raises(fl.PipelineError, match="End each with repeat"):
        Dataset.from_streams(Dataset.range, 2)
    with pytest.raises(fl.PipelineError, match="must return a Dataset"):
        Dataset.from_streams(str, 2)
    with pytest.raises(fl.FeedlineError, match="endless"):
        read(Dataset.from_streams(lambda n: numbers(2 + n, filtered=True), 2).distribute(0, 2))
