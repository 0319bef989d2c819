"""Random pipelines resume with the uninterrupted bytes, in either mode and on any number of ranks."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import feedline as fl
from support.compare import debugging, in_debug_mode, outcomes
from support.pipelines import number, pipelines

LIMIT = 300
SEEDED = fl.Options(seed=5)
cuts = st.lists(st.tuples(st.integers(0, 9) | st.integers(0, 90), st.booleans()), min_size=1, max_size=4)


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def read_in_legs(dataset, epoch, legs):
    """Read each leg's count of elements in its mode, from the state that the last leg left, and then the rest."""
    found, state = [], None
    for count, in_place in [*legs, (LIMIT, False)]:
        with debugging(in_place), dataset.iterator(epoch, state) as iterator:
            found += outcomes(iterator, count // 2)
            iterator.state_dict()  # taking one must not disturb the next
            found += outcomes(iterator, count - count // 2)
            state = through_json(iterator.state_dict())
    return found[:LIMIT]


def test_random_pipelines_resume(daemon):
    @settings(max_examples=50)
    @given(pipelines, st.integers(0, 2), cuts)
    def check(dataset, epoch, legs):
        assert read_in_legs(dataset, epoch, legs) == in_debug_mode(dataset, epoch, LIMIT)

    check()


def test_random_pipelines_resume_through_a_share(daemon):
    @settings(max_examples=20)
    @given(pipelines, st.sampled_from([1, 9]), cuts)
    def check(dataset, buffer, legs):
        dataset = dataset.with_options(SEEDED)
        shared = dataset.share("resumed").shuffle(buffer)
        assert read_in_legs(shared, 0, legs) == in_debug_mode(dataset.shuffle(buffer), 0, LIMIT)

    check()


FOLLOWERS = [
    lambda ds: ds,
    lambda ds: ds.repeat(3).map(number).batch(2),
    lambda ds: ds.take(7).repeat(2),
    lambda ds: ds.map(lambda rows: [number(row) for row in rows], batch_size=3).ignore_errors(replace=True),
]


@pytest.mark.parametrize("remainder", ["drop", "pad", "mask"])
def test_one_ranks_state_restores_another(daemon, remainder):
    @settings(max_examples=8)
    @given(pipelines, st.integers(2, 4), st.sampled_from(FOLLOWERS), st.integers(0, 12), st.booleans())
    def check(dataset, size, follow, cut, in_place):
        count = len(in_debug_mode(dataset.with_options(SEEDED), 1, size))
        assume(remainder != "drop" or count in (0, size))  # an epoch that is all remainder is an error
        first, last = (
            follow(dataset.with_options(SEEDED).distribute(rank, size, remainder)) for rank in (0, size - 1)
        )
        expected = in_debug_mode(last, 1, LIMIT)
        with debugging(in_place), first.iterator(1) as iterator:
            done = len(outcomes(iterator, cut))
            state = through_json(iterator.state_dict())
        with last.iterator(state=state) as iterator:
            assert outcomes(iterator, LIMIT - done) == expected[done:]
        assert len(in_debug_mode(first, 1, LIMIT)) == len(expected)

    check()


def test_random_pipelines_resume_on_other_numbers_of_ranks(daemon):
    @settings(max_examples=12)
    @given(pipelines, st.lists(st.tuples(st.integers(1, 4), st.integers(0, 8), st.booleans()), max_size=3))
    def check(dataset, legs):
        dataset = dataset.with_options(SEEDED)
        expected, state = in_debug_mode(dataset, 0, LIMIT), None
        assume(not expected or all(size <= len(expected) for size, _, _ in legs))
        for size, steps, in_place in [*legs, (1, 40, False)]:
            shares, start = [], state
            for rank in range(size):
                with debugging(in_place), dataset.distribute(rank, size).iterator(0, start) as iterator:
                    shares.append(outcomes(iterator, steps))
                    state = through_json(iterator.state_dict())
            dealt = [element for turn in zip(*shares, strict=True) for element in turn]
            assert dealt == expected[: min(steps, len(expected) // size) * size]
            if state["over"]:
                break
            expected = expected[len(dealt) :]

    check()
