"""The orders and draws that seeds give. Users rely on these to repeat a run, so they must never change."""

import pytest

from feedline import Dataset
from support.compare import plain

numbers = Dataset.range

# A dataset, its epoch 0 and its epoch 1.
GOLDEN = {
    "small shuffle": (
        numbers(10).shuffle(seed=7),
        [0, 7, 2, 6, 4, 5, 1, 3, 8, 9],
        [9, 2, 3, 1, 6, 0, 4, 7, 5, 8],
    ),
    "large shuffle": (
        numbers(10**9).shuffle(seed=7).take(4),
        [728917583, 305942380, 271698499, 150746873],
        [144129341, 95527850, 80345599, 8409022],
    ),
    "buffer shuffle": (
        numbers(10).shuffle(3, seed=7),
        [2, 1, 3, 0, 4, 6, 7, 8, 5, 9],
        [2, 1, 0, 3, 4, 6, 5, 8, 7, 9],
    ),
    "shuffle after a filter": (
        numbers(20).filter(lambda x: x % 2).shuffle(seed=7),
        [1, 15, 5, 13, 9, 11, 3, 7, 17, 19],
        [19, 5, 7, 3, 13, 1, 9, 15, 11, 17],
    ),
    "repeated shuffle": (
        numbers(5).shuffle(seed=7).repeat(2),
        [3, 4, 0, 2, 1, 2, 3, 4, 1, 0],
        [3, 1, 2, 4, 0, 3, 4, 0, 2, 1],
    ),
    "random_map": (
        numbers(5).random_map(lambda _, rng: rng.bit_generator.random_raw() % 1000, seed=7),
        [127, 343, 175, 764, 960],
        [697, 329, 669, 692, 174],
    ),
    "random": (
        Dataset.random(7).take(3),
        [3995175288, 1245112165, 1527290997],
        [3995175288, 1245112165, 1527290997],
    ),
    "sample": (
        numbers(4).sample([1, 2, 3, 4], 10, seed=7),
        [2, 2, 3, 2, 3, 1, 1, 2, 3, 1],
        [2, 2, 3, 0, 1, 2, 3, 3, 3, 3],
    ),
    "sample without replacement": (
        numbers(6).sample([1, 2, 3, 4, 5, 6], replacement=False, seed=7),
        [5, 3, 1, 2, 4, 0],
        [3, 4, 5, 1, 2, 0],
    ),
    "sample_from_datasets": (
        Dataset.sample_from_datasets(
            [numbers(4), numbers(10, 16)], [1, 2], 7, rerandomize_each_iteration=True
        ),
        [10, 0, 11, 12, 13, 1, 2, 14, 15, 3],
        [10, 11, 12, 0, 1, 13, 14, 15, 2, 3],
    ),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_order(mode, name):
    dataset, *epochs = GOLDEN[name]
    assert [plain(dataset.iterator(epoch)) for epoch in (0, 1)] == epochs


def test_a_fingerprint_holds_across_releases_so_that_caches_do():
    dataset = Dataset.from_tensor_slices(([1, 2], ["a", "b"])).shuffle(seed=1).repeat(2).batch(2)
    assert dataset.fingerprint() == "3984f04e8558d903038055211e6d6e46"
