"""split, and the refusal of take and skip that would leak."""

import json
from itertools import combinations, islice

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import plain


def members(dataset):
    return sorted(np.concatenate([np.ravel(element) for element in dataset]).tolist())


def numbers():
    return Dataset.range(60)


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers().shuffle(seed=3),
        lambda: numbers().shuffle().map(abs).prefetch(),
        lambda: numbers().shuffle(8),
        lambda: numbers().shuffle().batch(2),
        lambda: Dataset.range(90).shuffle(seed=1).take(60),
        lambda: numbers().cache().shuffle(),
        lambda: numbers().shuffle(seed=1).map(abs, num_parallel_calls=1),
        lambda: Dataset.range(30).shuffle().concatenate(Dataset.range(30, 60).shuffle()),
    ],
)
def test_parts_are_apart_fixed_and_still_reshuffled(mode, make):
    parts = make().split([0.5, 0.3, 0.2], seed=0)
    first = list(map(members, parts))
    assert list(map(len, first)) == [30, 18, 12]
    assert all(set(one).isdisjoint(other) for one, other in combinations(first, 2))
    assert list(map(members, parts)) == first == list(map(members, make().split([0.5, 0.3, 0.2], seed=0)))
    assert plain(parts[0]) != plain(parts[0])


def test_the_parts_that_a_seed_gives_never_change(debug):
    assert list(map(plain, Dataset.range(10).split([7, 3], seed=1))) == [[7, 2, 4, 9, 1, 6, 8], [0, 5, 3]]
    assert plain(Dataset.range(20).split([0.7, 0.3], seed=1, key=int)[1]) == [0, 1, 5, 6, 7, 8, 10]
    assert plain(Dataset.range(20).split([0.7, 0.3], key=lambda n: (str(n), 0.5))[1]) == [0, 6, 17]


def test_a_part_is_the_same_in_any_pipeline(mode):
    _, val = numbers().split([50, 10])
    noise = numbers().random_map(lambda n, rng: n)
    assert members(numbers().shuffle(seed=5).split([50, 10])[1]) == members(val)
    assert [n for _, n in Dataset.zip(noise, val).with_options(fl.Options(seed=9))] == plain(val)
    assert plain(val.repeat(2)) == 2 * plain(val)
    assert members(numbers().split([50, 10], seed=1)[1]) != members(val)


def test_a_part_is_indexed_and_draws_anew(mode):
    dataset = Dataset.range(10**12).random_map(lambda n, rng: (n, rng.random()))
    dataset.class_names = ["a"]
    train, val = dataset.split([0.9, 0.1])
    assert (len(train), len(val), val.class_names) == (9 * 10**11, 10**11, ["a"])
    last = val.skip(10**11 - 1)
    [(one, draw)], [(same, other_draw)] = plain(last), plain(last)
    assert one == same and draw != other_draw


def test_a_split_passes_no_seed_on(debug):
    assert plain(numbers().split([50, 10])[0].shuffle()) != plain(numbers().split([50, 10])[0].shuffle())


def test_keys_keep_groups_of_a_stream_together(mode):
    rows = Dataset.from_generator(lambda: ((f"patient {n % 100}", n) for n in range(300))).shuffle(16)
    parts = rows.split([0.8, 0.2], key=lambda patient, n: patient)
    train, val = ({patient for patient, _ in part} for part in parts)
    assert train.isdisjoint(val) and len(train | val) == 100 and 10 < len(val) < 30
    assert len(plain(parts[1])) == 3 * len(val)
    inner = parts[0].split([0.8, 0.2], key=lambda patient, n: patient)[1]
    assert 5 < len({patient for patient, _ in inner}) < 30


def test_equal_keys_of_other_types_go_to_one_part(debug):
    def val(key):
        return plain(numbers().split([0.5, 0.5], key=key)[1])

    assert val(int) == val(np.int32) == val(float) == val(np.array)
    assert val(str) == val(np.str_) == val(lambda n: b"%d" % n)
    with pytest.raises(fl.ElementError, match="key must return"):
        val(lambda n: object())


@pytest.mark.parametrize("key", [None, int])
def test_a_part_is_distributed_and_resumed(mode, key):
    def make(rank, size):
        return numbers().shuffle(seed=0).split([0.8, 0.2], key=key)[0].distribute(rank, size)

    whole = plain(make(0, 1).iterator(2))
    with make(1, 2).iterator(2) as iterator:
        assert plain(islice(iterator, 3)) == whole[1:6:2]
        state = json.loads(json.dumps(iterator.state_dict()))
    assert plain(make(0, 1).iterator(state=state)) == whole[6:]


def test_a_state_and_a_fingerprint_know_the_key(debug):
    one, other = (numbers().split([0.5, 0.5], key=key)[0] for key in (lambda n: n // 2, lambda n: n // 3))
    assert one.fingerprint() != other.fingerprint()
    with pytest.raises(fl.PipelineError, match="another pipeline"):
        other.iterator(state=iter(one).state_dict())


def test_files_are_split_until_they_change(mode, tmp_path):
    (path := tmp_path / "lines.txt").write_text("".join(f"{n}\n" for n in range(20)))
    train, val = fl.read_text(path).shuffle(4).map(int).split([15, 5])
    assert sorted(members(train) + members(val)) == list(range(20))
    path.write_text("".join(f"{n}\n" for n in range(25)))
    with pytest.raises(fl.PipelineError, match="divided 20 elements, but its files now have 25"):
        iter(train)


def test_split_in_a_file(mode, tmp_path):
    steps = ["range: 60", "shuffle", 'split: {sizes: [0.9, 0.1], part: "${part}", seed: 2}']
    (tmp_path / "p.yaml").write_text("params: {part: 0}\npipeline:\n" + "".join(f"  - {s}\n" for s in steps))
    found = [members(fl.from_yaml(tmp_path / "p.yaml", part=part)) for part in range(2)]
    assert found == list(map(members, numbers().split([0.9, 0.1], seed=2)))
    with pytest.raises(fl.PipelineError, match="part must be at most 1"):
        fl.from_yaml(tmp_path / "p.yaml", part=2)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (lambda ds: ds.split(0.9), "list of fractions or of counts"),
        (lambda ds: ds.split([1.5, -0.5]), "list of fractions or of counts"),
        (lambda ds: ds.split([0.8, 0.1]), "add up to 1"),
        (lambda ds: ds.split([90, 10]), "dataset's 60 elements"),
        (lambda ds: ds.split([50, 10], key=int), "takes fractions"),
        (lambda ds: ds.filter(bool).split([0.5, 0.5]), "key="),
        (lambda ds: ds.repeat(2).split([0.5, 0.5]), r"after repeat\(2\)"),
        (lambda ds: ds.sample(np.ones(60)).split([0.5, 0.5]), "after sample"),
        (lambda ds: ds.distribute(0, 2).split([0.5, 0.5]), "before distribute"),
    ],
)
def test_what_split_refuses(split, message):
    with pytest.raises(fl.PipelineError, match=message):
        split(numbers())


# take and skip


@pytest.mark.parametrize(
    "divide",
    [
        lambda ds: (ds.skip(20), ds.take(20)),
        lambda ds: (ds.take(40).batch(4), ds.skip(40).cache()),
        lambda ds: (ds.map(abs).skip(20).shuffle(8).take(30), ds.take(20).map(abs)),
        lambda ds: (ds.batch(4).skip(5), ds.take(20)),
        lambda ds: (ds.skip(20), ds.skip(10).take(10), ds.take(10)),
        lambda ds: (ds.filter(bool).skip(20), ds.filter(bool).take(20)),
        lambda ds: (ds.skip(20).shard(2, 0), ds.take(20)),
        lambda ds: (ds.map(abs).shuffle(seed=1).skip(20), ds.shuffle(seed=1).take(20)),
    ],
)
def test_parts_of_a_shuffle_last_for_one_epoch(mode, divide):
    train, *others = divide(numbers().shuffle(seed=0))
    assert all(set(members(train.iterator(0))).isdisjoint(members(other)) for other in others)
    plain(train)
    with pytest.raises(fl.PipelineError, match=r"test_split.py.*divide one shuffle.*split\("):
        iter(train)


@pytest.mark.parametrize(
    "divide",
    [
        lambda ds: (ds.take(20), ds.skip(20).repeat()),
        lambda ds: (ds.skip(20).take(20), ds.take(20).concatenate(ds.skip(40))),
        lambda ds: (ds.shard(3, 0), ds.shard(3, 1).concatenate(ds.shard(3, 2))),
        lambda ds: (ds.shuffle(seed=0).take(20), ds.shuffle(seed=0).skip(20).repeat(2)),
    ],
)
def test_parts_that_would_mix_at_once_are_refused_at_once(debug, divide):
    val, train = divide(numbers().shuffle(seed=0))
    plain(val)
    with pytest.raises(fl.PipelineError, match="divide one shuffle"):
        iter(train)


def test_a_part_that_is_made_after_training_is_refused(debug):
    shuffled = numbers().shuffle()
    for _ in range(2):
        plain(shuffled.skip(20))
    with pytest.raises(fl.PipelineError, match="divide one shuffle"):
        iter(shuffled.take(20))


@pytest.mark.parametrize(
    "derive",
    [
        lambda ds: (ds.take(20), ds.take(5)),
        lambda ds: (ds.skip(20), ds.skip(30)),
        lambda ds: (ds.shard(2, 0), ds.shard(2, 1)),
        lambda ds: (ds.repeat().take(20), ds.repeat().skip(20).take(20)),
        lambda ds: (Dataset.zip(ds.take(10), ds.skip(30)),),
    ],
)
def test_what_divides_nothing_is_drawn_anew(debug, derive):
    for dataset in derive(numbers().shuffle(seed=0)):
        assert members(dataset) != members(dataset)


@pytest.mark.parametrize("fix", [lambda ds: ds.shuffle(None, 0, False), lambda ds: ds.shuffle().cache()])
def test_parts_of_a_fixed_order_last(debug, fix):
    fixed = fix(numbers())
    train, val = fixed.skip(20).shuffle(), fixed.take(20)
    for _ in range(3):
        assert sorted(members(train) + members(val)) == list(range(60))


def test_a_state_of_a_part_resumes_in_its_own_order(mode):
    with numbers().shuffle(seed=0).skip(20).iterator(3) as iterator:
        next(iterator)
        state, rest = iterator.state_dict(), plain(iterator)
    shuffled = numbers().shuffle(seed=0)
    train, _ = shuffled.skip(20), shuffled.take(20)
    assert plain(train.iterator(state=state)) == rest
