"""What the manual promises of `state_dict` and resuming."""

import copy
import json
import os
import pickle
import signal
from collections import deque
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.checkpoint_cases import cases, write_files
from support.compare import debugging, outcomes
from support.pipelines import draw_noise, is_odd, number, tokens
from support.service import Calls, is_gone, run_trainer, wait_until


def through_json(state):
    return json.loads(json.dumps(state, sort_keys=True, allow_nan=False))


def read(dataset, count=None, epoch=None, state=None, strict=True):
    """Return some elements in exact form, and the state after them."""
    with dataset.iterator(epoch, state, strict) as iterator:
        return outcomes(iterator, count), through_json(iterator.state_dict())


def stateful():
    """Unseeded, and with most kinds of operator state."""
    interleaved = Dataset.range(8).shuffle().interleave(lambda n: Dataset.range(9 * n, 10 * n), 3)
    mixed = Dataset.sample_from_datasets([interleaved, Dataset.range(40).filter(is_odd)])
    return mixed.map(tokens).pack(9).shuffle(4).batch(2)


RESUME_ALL = """
    import json, pickle
    from pathlib import Path
    from support.checkpoint_cases import cases
    from support.compare import outcomes

    folder = Path(os.environ["FOLDER"])
    found = {}
    for name, states in json.loads((folder / "states.json").read_text()).items():
        dataset, rests = cases(folder)[name], []
        for state in states:
            with dataset.iterator(state["epoch"], state) as iterator:
                rests.append(outcomes(iterator))
        with iter(dataset) as iterator:
            found[name] = rests, outcomes(iterator)
    (folder / "found.pickle").write_bytes(pickle.dumps(found))
"""


def test_every_operator_resumes_at_every_step_in_a_new_process(daemon, tmp_path):
    write_files(tmp_path)
    states, expected = {}, {}
    for name, dataset in cases(tmp_path).items():
        states[name], rests = [], []
        for epoch in (0, 2):
            with dataset.iterator(epoch) as iterator:
                whole, taken = [], [iterator.state_dict()]
                while step := outcomes(iterator, 1):
                    whole += step
                    taken.append(iterator.state_dict())
                taken.append(iterator.state_dict())  # it has now seen the end
            cuts = range(len(taken)) if epoch == 0 else [len(whole) // 2]
            states[name] += [taken[cut] for cut in cuts]
            rests += [whole[cut:] for cut in cuts]
        expected[name] = rests, read(dataset, epoch=3)[0]
    (tmp_path / "states.json").write_text(json.dumps(states, sort_keys=True, allow_nan=False))
    run_trainer(RESUME_ALL, env=os.environ | {"FOLDER": str(tmp_path)}, cwd=Path(__file__).parents[2])
    found = pickle.loads((tmp_path / "found.pickle").read_bytes())
    assert [name for name in expected if found[name] != expected[name]] == []


# How to go on from 1000 noted numbers, and how many of them may be held at a time.
HOLDERS = {
    "indexed": (lambda ds: ds.shuffle(seed=0).batch(10), 0),
    "filter": (lambda ds: ds.filter(lambda n: n % 3), 0),
    "shuffle buffer": (lambda ds: ds.filter(lambda n: n % 3).shuffle(20, seed=0), 20),
    "interleave": (lambda ds: ds.interleave(lambda n: Dataset.from_tensors(n).repeat(n % 4), 5), 5),
    "flat_map": (lambda ds: ds.flat_map(lambda n: Dataset.from_tensors(n).repeat(n % 4)), 1),
    "mixture": (lambda ds: Dataset.sample_from_datasets([ds.take(500), ds.skip(500).filter(is_odd)]), 0),
    "buckets": (
        lambda ds: ds.map(lambda n: np.full(n % 9 + 1, n)).bucket_by_sequence_length(len, [3, 6], [8, 4, 2]),
        14,
    ),
    "pack": (lambda ds: ds.map(lambda n: np.full(n % 9 + 1, n)).pack(16).map(lambda row: row["tokens"]), 1),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_resuming_late_redoes_only_what_buffers_held(mode, tmp_path, name):
    follow, held = HOLDERS[name]
    calls = Calls(tmp_path / "calls")
    dataset = follow(Dataset.range(1, 1001).map(calls.noting()))
    # A generator turns off next-epoch prefetch, whose calls would be counted.
    dataset = dataset.concatenate(Dataset.from_generator(lambda: ()))
    whole = [np.ravel(element).tolist() for element in dataset.iterator(0)]
    cut = len(whole) * 9 // 10
    with dataset.iterator(0) as iterator:
        deque(islice(iterator, cut), 0)
        state = through_json(iterator.state_dict())
        deque(iterator, 0)  # so that no call of this run comes later
    calls.path.write_text("")
    assert [np.ravel(element).tolist() for element in dataset.iterator(0, state)] == whole[cut:]
    called = calls.seen()
    before, after = ({n for element in part for n in element} for part in (whole[:cut], whole[cut:]))
    assert len(set(called) & before - after) <= held
    assert len(called) <= 200 + held


def test_restoring_sets_the_epoch_count_and_an_ended_epoch_yields_nothing(mode):
    dataset = stateful()
    _, state = read(dataset, epoch=4)
    again = stateful()
    with again.iterator(state=state) as iterator:
        assert (iterator.epoch, list(iterator)) == (4, [])
        assert through_json(iterator.state_dict()) == state
    with iter(again.take(99)) as iterator:
        assert (iterator.epoch, outcomes(iterator)) == (5, read(dataset, epoch=5)[0])
    with pytest.raises(fl.PipelineError, match="epoch 4, not 3"):
        again.iterator(3, state)


def test_load_state_dict_moves_an_iterator_either_way(mode):
    dataset = stateful()
    whole, _ = read(dataset, epoch=1)
    with iter(stateful()) as iterator:
        for cut in (5, 2, len(whole), 0):
            state = read(dataset, cut, 1)[1]
            given = copy.deepcopy(state)
            iterator.load_state_dict(given)
            assert (iterator.epoch, outcomes(iterator), given) == (1, whole[cut:], state)


def test_an_iterator_that_has_not_started_has_no_state():
    with pytest.raises(fl.PipelineError, match="has not started"):
        Dataset.range(3).make_initializable_iterator().state_dict()


def test_a_state_is_not_changed_by_reading_on_nor_the_iterator_by_editing_one(mode):
    with stateful().iterator(0) as iterator:
        outcomes(iterator, 3)
        state = iterator.state_dict()
        kept = copy.deepcopy(state)
        for holder, key in reversed(list(places_in(iterator.state_dict()))):
            holder[key] = None
        assert iterator.state_dict() == kept
        outcomes(iterator)
        iterator.state_dict()
    assert state == kept


@pytest.mark.parametrize("value", [3, np.float32(0.5), (1, "a"), {2: np.arange(3)}, float("inf")], ids=repr)
def test_a_state_records_variables(mode, value):
    setting = fl.Variable("recorded", value)
    dataset = Dataset.range(6).map(lambda n: repr((int(n), setting.read())))
    with dataset.iterator(0) as iterator:
        outcomes(iterator, 2)
        setting.assign(-1)
        state, rest = through_json(iterator.state_dict()), outcomes(iterator)
    middle, state = read(dataset, 2, state=state)
    assert middle + read(dataset, state=state)[0] == rest
    assert dataset.peek() == ["(0, -1)"]


def varied(count=50, fn=number, seed=1, size=4, extra=lambda ds: ds, parallel=None):
    mapped = Dataset.range(count).shuffle(seed=seed).map(fn, num_parallel_calls=parallel)
    return extra(mapped.filter(is_odd)).batch(size)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 51}, "length=51"),
        ({"fn": lambda n: n}, "function"),
        ({"seed": 2}, "seed=2"),
        ({"seed": None}, "seed=None"),
        ({"size": 5}, "size=5"),
        ({"extra": lambda ds: ds.skip(1)}, "skip"),
        ({"extra": lambda ds: ds.distribute(0, 1)}, "distribute"),
        ({"extra": lambda ds: ds.with_options(fl.Options(seed=0))}, "seed"),
    ],
)
def test_a_changed_pipeline_is_refused(debug, change, message, strict):
    _, state = read(varied(), 2)
    with pytest.raises(fl.PipelineError, match=f"another pipeline.*{message}"):
        varied(**change).iterator(state=state, strict=strict)


@pytest.mark.parametrize(
    "change",
    [
        {"parallel": 2},
        {"parallel": fl.AUTOTUNE},
        {"extra": lambda ds: ds.prefetch(3)},
        {"extra": lambda ds: ds.optimize([])},
        {"extra": lambda ds: ds.with_options(fl.Options(worker_env={"TUNED": "1"}))},
    ],
)
def test_tuning_is_no_change(mode, change):
    for old, new in [({}, change), (change, {})]:
        first, state = read(varied(**old), 2)
        assert first + read(varied(**new), state=state)[0] == read(varied())[0]


@pytest.mark.parametrize("suffix", ["txt", "txt.gz", "tfrecord", "parquet", "tar", "npy"])
def test_files_may_be_moved_and_touched_but_not_changed(debug, tmp_path, suffix):
    (old := tmp_path / "old").mkdir()
    write_files(old)
    name = f"shuffled {suffix}"
    with cases(old)[name].iterator(0) as iterator:
        outcomes(iterator, 3)
        state, rest = iterator.state_dict(), outcomes(iterator)
    new = old.rename(tmp_path / "new")
    os.utime(new / f"0.{suffix}", (1, 1))
    assert read(cases(new)[name], state=state)[0] == rest
    (new / f"1.{suffix}").write_bytes((new / f"0.{suffix}").read_bytes())
    with pytest.raises(fl.PipelineError, match=r"files or data .* have changed"):
        cases(new)[name].iterator(state=state)


STARTS = {"web": 1000, "code": 2000, "books": 3000}
MIXTURE_FOLLOWERS = {
    "bare": lambda ds: ds.batch(1),
    "packed": lambda ds: (
        ds.map(lambda some: [np.full(n % 5 + 1, n) for n in some], batch_size=4)
        .pack(8)
        .shuffle(5)
        .map(lambda row: row["tokens"][row["segment_ids"] > 0])
    ),
}


def mixture(follow, **weights):
    sources = [
        Dataset.range(STARTS[name], STARTS[name] + 150, name=name)
        .shuffle()
        .filter(lambda n: n % 4)
        .shuffle(3)
        for name in weights
    ]
    return MIXTURE_FOLLOWERS[follow](Dataset.sample_from_datasets(sources, list(weights.values())))


@pytest.mark.parametrize("follow", MIXTURE_FOLLOWERS)
@pytest.mark.parametrize(
    "changed",
    [
        {"web": 1, "code": 9},
        {"code": 1, "web": 3},
        {"web": 0, "code": 1},
        {"web": 1, "code": 1, "books": 2},
        {"books": 2, "web": 1, "code": 1},
    ],
    ids=str,
)
def test_a_mixture_may_change_twice_with_no_repeat_or_loss(mode, follow, changed):
    last, seen, state = dict.fromkeys(changed, 1), [], None
    legs = [({"web": 1, "code": 1}, 20, True), (changed, 3, False), (changed, 15, True), (last, None, False)]
    for weights, count, strict in legs:
        if weights is changed and not strict:
            with pytest.raises(fl.PipelineError, match="strict=False"):
                mixture(follow, **weights).iterator(state=state)
        with mixture(follow, **weights).iterator(0, state, strict) as iterator:
            seen.append(np.concatenate(list(islice(iterator, count))))
            state = through_json(iterator.state_dict())
    documents = [n for name in last for n in range(STARTS[name], STARTS[name] + 150) if n % 4]
    expected = [n for n in documents for _ in range(n % 5 + 1 if follow == "packed" else 1)]
    assert sorted(np.concatenate(seen).tolist()) == sorted(expected)
    if follow == "bare" and not changed["web"]:
        assert min(np.concatenate(seen[1:3])) >= STARTS["code"]


def test_a_mixture_may_not_lose_a_source(debug):
    _, state = read(mixture("bare", web=1, code=1), 5)
    with pytest.raises(fl.PipelineError, match=r"no dataset named 'code'.*weight of 0"):
        mixture("bare", web=1, books=1).iterator(state=state, strict=False)


@pytest.mark.parametrize(
    "unordered",
    [
        lambda ds: ds.map(number, fl.AUTOTUNE, deterministic=False),
        lambda ds: ds.map(number).with_options(fl.Options(deterministic=False)),
        lambda ds: ds.map(number).share("no state", mode="split"),
    ],
)
def test_unordered_pipelines_have_no_state(mode, unordered):
    dataset = unordered(Dataset.range(9))
    with dataset.iterator(0) as iterator, pytest.raises(fl.PipelineError, match="no state"):
        iterator.state_dict()
    with pytest.raises(fl.PipelineError, match="no state"):
        dataset.iterator(state=read(Dataset.range(9).map(number), 2)[1])


def test_a_state_outlives_the_daemon_the_iterator_and_torch_save(start_daemon, tmp_path):
    torch = pytest.importorskip("torch")
    daemon, dataset = start_daemon(workers=1), stateful()
    whole, _ = read(dataset, epoch=0)
    with dataset.iterator(0) as iterator:
        outcomes(iterator, 3)
        workers = daemon.worker_pids()
        os.kill(daemon.pid, signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, [daemon.pid, *workers])))
        state = iterator.state_dict()
    assert iterator.state_dict() == state
    torch.save({"data": state}, tmp_path / "checkpoint.pt")
    loaded = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["data"]
    assert loaded == state == through_json(state)
    with debugging():
        assert read(stateful(), state=loaded)[0] == whole[3:]


DAMAGES = {
    "text": json.dumps,
    "empty": lambda state: {},
    "a list": lambda state: [state],
    "another loader's": lambda state: {"_num_yielded": 3},
    "future": lambda state: state | {"feedline_state": 99},
    "another pipeline's": lambda state: read(varied(), 1)[1],
    "negative": lambda state: state | {"position": -1},
    "no marks": lambda state: state | {"marks": {}},
    "bad marks": lambda state: state | {"marks": {"0": 5}},
    "bad salts": lambda state: state | {"salts": dict.fromkeys(state["salts"], "f" * 40)},
    "bad variables": lambda state: state | {"variables": {"size": {"what": 1}}},
    "no options": lambda state: {name: state[name] for name in state if name != "options"},
    "no JSON": lambda state: state | {"marks": {"0": object()}},
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_refused_state_leaves_the_dataset_and_the_iterator_as_they_were(mode, damage):
    bad, dataset = DAMAGES[damage](read(stateful(), 3, 7)[1]), stateful()
    expected = [read(dataset, epoch=epoch)[0] for epoch in (0, 1)]
    with iter(dataset) as iterator:
        first = outcomes(iterator, 2)
        with pytest.raises(fl.PipelineError, match="state"):
            iterator.load_state_dict(bad)
        with pytest.raises(fl.PipelineError, match="state"):
            dataset.iterator(state=bad)
        assert first + outcomes(iterator) == expected[0]
    assert read(dataset)[0] == expected[1]


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def test_a_value_of_the_wrong_kind_anywhere_is_refused_or_harmless(debug):
    dataset = stateful().random_map(draw_noise)
    _, state = read(dataset, 3)
    rest, _ = read(dataset, state=state)
    wrong = []
    for holder, key in list(places_in(state)):
        kept = holder[key]
        holder[key] = "damaged"
        try:
            if read(dataset, 99, state=state)[0] != rest:
                wrong.append((key, kept))
        except fl.PipelineError:
            pass
        except Exception as error:
            wrong.append((key, kept, error))
        holder[key] = kept
    assert wrong == []


def test_neither_the_state_nor_the_journal_grows_with_the_position(debug, monkeypatch):
    # What a daemon reads ahead, and what the journal collects between its walks, would hide a slow growth.
    monkeypatch.setattr("feedline_engine.resume.journal._MOST_UNREAD", 1 << 12)
    documents = Dataset.counter().filter(lambda n: n % 3).map(lambda n: np.arange(n % 7 + 1))
    memory = []
    with documents.pack(64).shuffle(10, seed=0).batch(8).prefetch(4).iterator(0) as iterator:
        next(iterator)
        early = len(json.dumps(iterator.state_dict()))
        for _ in range(5):  # of about 2,500 documents each, with no state taken
            deque(islice(iterator, 20), 0)
            memory.append(len(pickle.dumps(iterator._epoch._journal._root)))
        assert len(json.dumps(iterator.state_dict())) < 2 * early
    # To keep one number for each document would take 60 kB.
    assert min(memory[-2:]) - max(memory[:2]) < 20_000, memory
