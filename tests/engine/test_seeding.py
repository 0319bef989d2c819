"""Randomness never repeats by accident, and a seed repeats it exactly."""

import random
from random import gauss

import numpy as np
import pytest
from numpy.random import randn

import feedline as fl
from feedline import Dataset
from feedline_protocol.generators import draw_token
from support.service import Calls, run_trainer

SEEDED = fl.Options(seed=0)


def holding(make, draw):
    generator = make()
    return lambda _: draw(generator)


def draws():
    """Functions that are new each time, and unseeded."""
    return {
        "random": lambda _: random.random(),
        "a name from random": lambda _: gauss(),
        "np.random": lambda _: np.random.rand(),
        "a name from np.random": lambda _: randn(),
        "Random": holding(random.Random, random.Random.random),
        "RandomState": holding(np.random.RandomState, lambda rng: rng.normal()),
        "Generator": holding(np.random.default_rng, lambda rng: rng.random()),
        "Philox": holding(lambda: np.random.Generator(np.random.Philox()), lambda rng: rng.random()),
    }


@pytest.mark.parametrize("name", draws())
def test_draws_differ_by_element_epoch_and_seed_and_are_the_same_everywhere(daemon, name):
    def read(epoch, seed):
        return list(Dataset.range(100).map(draws()[name]).with_options(fl.Options(seed=seed)).iterator(epoch))

    first = read(0, 0)
    assert len({*first, *read(1, 0), *read(0, 1), *read(0, None), *read(0, None)}) == 500
    fl.enable_debug_mode()
    try:
        assert read(0, 0) == first
    finally:
        fl.enable_debug_mode(False)


def test_torch_is_seeded_even_if_only_the_function_imports_it(daemon):
    pytest.importorskip("torch")
    out = run_trainer("""
        def draw(_):
            import torch
            return torch.rand(1, dtype=torch.float64).item()
        dataset = fl.Dataset.range(20).map(draw)
        print(*dataset.iterator(0))
        fl.enable_debug_mode()
        print(*dataset.iterator(0))
        import torch
        own = torch.Generator()
        print(*fl.Dataset.range(20).map(lambda _: torch.rand(1, generator=own).item()))
    """)
    daemons, debug, held = out.splitlines()
    assert daemons == debug and len({*daemons.split(), *held.split()}) == 40


@pytest.mark.parametrize("name", draws())
def test_a_function_that_seldom_draws_gets_the_draws_of_one_that_always_does(daemon, name):
    always, draw = draws()[name], draws()[name]
    expected = list(Dataset.range(3000).map(always).with_options(SEEDED))[699::700]
    seldom = Dataset.range(3000).map(lambda n: draw(n) if n % 700 == 699 else 0).with_options(SEEDED)
    assert [x for batch in seldom.batch(50) for x in batch if x] == expected


def test_a_draw_of_the_normal_number_that_a_generator_kept_is_noticed():
    for generator, draw in (
        (random.Random(), random.Random.gauss),
        (np.random.RandomState(), np.random.RandomState.randn),
    ):
        draw(generator)
        before = draw_token(generator)
        assert draw_token(generator) == before
        draw(generator)
        assert draw_token(generator) != before


def test_a_function_that_always_or_never_draws_is_called_once_for_each_element(daemon, tmp_path):
    calls = Calls(tmp_path / "calls")
    dataset = Dataset.range(200).map(calls.noting()).map(lambda _: random.random())
    assert len(set(dataset.iterator(0))) == 200 and set(calls.seen().values()) == {1}


def test_generators_that_were_seeded_alike_stay_alike_and_others_differ(mode):
    def read(*seeds):
        own = [np.random.default_rng(seed) for seed in seeds]
        return list(Dataset.range(50).map(lambda _: [rng.random() for rng in own]).with_options(SEEDED))

    rows = read(1, 1, 2)
    assert all(image == mask != other for image, mask, other in rows)
    assert read(1, 1, 2) == rows != read(3, 3, 4)


def test_a_python_generator_that_seeds_itself_draws_as_it_would_alone(mode):
    def numbers():
        random.seed(5)
        return (random.random() for _ in range(300))

    dataset = Dataset.from_generator(numbers).map(lambda x: (x, random.random()))
    assert [x for x, _ in dataset] == list(numbers())


def test_sources_that_draw_are_seeded(mode):
    class Noisy:
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return np.random.rand()

    endless = Dataset.from_generator(lambda: iter(random.random, None)).take(60)
    for dataset in (Dataset.from_sequence(Noisy()), endless):
        first, again, later = (list(dataset.iterator(epoch)) for epoch in (0, 0, 1))
        assert first == again and len({*first, *later}) == 120


def test_ranks_agree_on_a_filter_that_draws_with_no_seed(mode):
    def rank(number):
        return Dataset.range(200).filter(lambda _: random.random() < 0.5).distribute(number, 2)

    whole = [x for pair in zip(rank(0), rank(1), strict=True) for x in pair]
    assert whole == sorted(set(whole)) and 60 < len(whole) < 140


def test_a_state_carries_the_draws_of_an_unseeded_pipeline(mode):
    def pipeline():
        return Dataset.range(30).map(lambda _: random.random())

    first = pipeline()
    iterator = iter(first)
    next(iterator)
    second = pipeline()
    assert list(second.iterator(state=iterator.state_dict())) == list(iterator)
    assert list(second) == list(first)


def test_a_cache_keeps_the_draws_of_epoch_0(mode, tmp_path):
    noise = Dataset.range(30).map(lambda _: random.random()).with_options(SEEDED)
    assert list(noise.cache()) == list(noise.cache(tmp_path)) == list(noise.iterator(0))


def test_debug_mode_leaves_the_trainers_generators_alone(debug):
    own = np.random.default_rng(0)
    before = random.getstate(), own.bit_generator.state
    list(Dataset.range(5).map(lambda _: random.random() + own.random()))
    assert (random.getstate(), own.bit_generator.state) == before


@pytest.mark.parametrize(
    "reorder",
    [
        lambda ds: ds.shuffle(),
        lambda ds: ds.shuffle(9).with_options(SEEDED),
        lambda ds: ds.filter(lambda x: x % 5).shuffle(),
        lambda ds: ds.sample(np.ones(50), seed=1),
        lambda ds: Dataset.sample_from_datasets([ds, ds.map(lambda x: -x)]),
    ],
)
def test_two_branches_of_one_shuffle_see_one_order(mode, reorder):
    mixed = reorder(Dataset.range(50))
    pairs = list(Dataset.zip(mixed.map(lambda x: x), mixed.map(lambda x: 2 * x)))
    assert all(2 * x == y for x, y in pairs) and pairs != sorted(pairs)


def test_two_shuffles_and_two_passes_of_one_still_differ(mode):
    numbers = Dataset.range(50)
    assert any(x != y for x, y in Dataset.zip(numbers.shuffle(), numbers.shuffle()))
    shuffled = numbers.shuffle()
    both = list(shuffled.concatenate(shuffled))
    assert both[:50] != both[50:]
