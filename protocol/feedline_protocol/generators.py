"""Finds, seeds, saves and restores the random generators of Python, numpy and torch."""

import ctypes
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.random import MT19937, BitGenerator, Generator, RandomState
from numpy.typing import NDArray

from feedline_protocol.hashing import mix

#: Generators, each with its state.
Saved: TypeAlias = list[tuple[Any, Any]]
_KINDS = (random.Random, RandomState, Generator, BitGenerator)
_GIVEN_SEED_BITS = 64  # A longer seed is not the user's: numpy draws 128 bits from the system.


def global_generators() -> list[Any]:
    """The generators behind `random`, `np.random` and, once it is imported, `torch`."""
    found = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"]]
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return found if torch is None else [*found, torch]


def global_generator(number: int) -> Any:
    """Return one of `global_generators`. Pickles name this function, so that a worker gets its own."""
    if number >= len(global_generators()):
        import torch  # noqa: F401
    return global_generators()[number]


def is_generator(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, _KINDS):
        return not issubclass(kind, random.SystemRandom)
    return kind is getattr(sys.modules.get("torch"), "Generator", None) and value.device.type == "cpu"


def state_of(generator: Any) -> Any:
    """A generator's state, as a value that `==` can compare."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    if isinstance(generator, Generator | BitGenerator):
        return _without_arrays(_bit_generator(generator).state)
    return generator.get_state().numpy().tobytes()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, RandomState):
        generator.set_state(_with_arrays(state))
    elif isinstance(generator, Generator | BitGenerator):
        _bit_generator(generator).state = _with_arrays(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy()))


def draw_token(generator: Any) -> Any:
    """Return a value that changes with each draw. This takes a twentieth of the time of `state_of`."""
    if isinstance(generator, random.Random):
        return _c_fields(generator, random.Random), vars(generator).get("gauss_next")
    if isinstance(generator, RandomState) and type(bits := generator._bit_generator) is MT19937:
        return _c_fields(generator, RandomState), _c_fields(bits, MT19937)
    return state_of(generator)


def _c_fields(value: Any, kind: type) -> bytes:
    """Return the raw memory of an object whose class is written in C."""
    return ctypes.string_at(id(value) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__)


def save(generators: Sequence[Any]) -> Saved:
    return [(generator, state_of(generator)) for generator in generators]


def restore(saved: Saved) -> None:
    for generator, state in saved:
        set_state(generator, state)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    saved = save(global_generators())
    try:
        yield
    finally:
        restore(saved)


def seed(generator: Any, number: int, by_array: bool = False) -> None:
    """Seed a generator with 64 bits. `by_array` uses numpy's own seeding for RandomState, which is far slower."""
    if isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, Generator | BitGenerator):
        bits = _bit_generator(generator)
        bits.state = type(bits)(number).state
    elif not isinstance(generator, RandomState):
        generator.manual_seed(number)
    elif not isinstance(bits := generator._bit_generator, MT19937):
        generator.set_state({**type(bits)(number).state, "has_gauss": 0, "gauss": 0.0})
    elif by_array:
        generator.seed([number >> 32, number & 0xFFFFFFFF])
    else:
        generator.seed(number & 0xFFFFFFFF)
        # With 32 bits alone, some elements of a large dataset would get the same draws.
        words = _words_of(bits)
        words ^= np.uint32(number >> 32)


@lru_cache(maxsize=64)
def _words_of(bits: Any) -> NDArray[np.uint32]:
    """Return a writable view of the 624 words of a Mersenne Twister's state."""
    return np.ctypeslib.as_array((ctypes.c_uint32 * 624).from_address(bits.ctypes.state_address))


def salted(held: Sequence[Any]) -> list[tuple[Any, int]]:
    """Pair each generator that a function holds with a salt for its seeds.

    Generators in the same state get the same salt, since they are meant to draw alike, as for an image and its mask.
    """
    first_with: dict[str, int] = {}
    salts = []
    for generator in held:
        number = first_with.setdefault(repr(state_of(generator)), len(first_with))
        salts.append((generator, mix(_given_seed(generator), number)))
    return salts


def _given_seed(generator: Any) -> int:
    """Return the seed that the user gave, if the generator remembers it, or else 0."""
    given = getattr(getattr(_bit_generator(generator), "seed_seq", None), "entropy", None)
    return int(given) if isinstance(given, int | np.integer) and not int(given) >> _GIVEN_SEED_BITS else 0


def _bit_generator(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(value) for name, value in state.items()}
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _with_arrays(value) for name, value in state.items()}
    # numpy copies a list several times faster than an array.
    return np.frombuffer(state[1], state[0]).tolist() if isinstance(state, tuple) else state
