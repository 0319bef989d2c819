"""Finding, seeding, saving and restoring the random generators of Python, numpy and torch."""

import ctypes
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.hashing import mix

#: Generators, each with its state.
Saved: TypeAlias = list[tuple[Any, Any]]
_KINDS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_TYPED_SEED_BITS = 64  # A seed that numpy draws from the system has 128.


def global_generators() -> list[Any]:
    """The generators behind `random`, `np.random` and, once it is imported, `torch`."""
    found = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"]]
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return found if torch is None else [*found, torch]


def global_generator(number: int) -> Any:
    """One of `global_generators`. Pickles name this function, so that a worker uses its own."""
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
    if isinstance(generator, np.random.RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return _without_arrays(_bits(generator).state)
    return generator.get_state().numpy().tobytes()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_with_arrays(state))
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        _bits(generator).state = _with_arrays(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy()))


def mark_of(generator: Any) -> Any:
    """A value that changes with each draw. It takes a twentieth of the time of `state_of`."""
    if isinstance(generator, random.Random):
        return _body(generator, random.Random), vars(generator).get("gauss_next")
    if (
        isinstance(generator, np.random.RandomState)
        and type(bits := generator._bit_generator) is np.random.MT19937
    ):
        return _body(generator, np.random.RandomState), _body(bits, np.random.MT19937)
    return state_of(generator)


def _body(value: Any, kind: type) -> bytes:
    """The fields of an object whose class is written in C."""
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
    """Seed a generator with 64 bits. `by_array` is numpy's own way for so many, which takes far longer."""
    if isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits = _bits(generator)
        bits.state = type(bits)(number).state
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(number)
    elif not isinstance(bits := generator._bit_generator, np.random.MT19937):
        generator.set_state({**type(bits)(number).state, "has_gauss": 0, "gauss": 0.0})
    elif by_array:
        generator.seed([number >> 32, number & 0xFFFFFFFF])
    else:
        generator.seed(number & 0xFFFFFFFF)
        words = _words_of(bits)
        words ^= np.uint32(
            number >> 32
        )  # With 32 bits alone, some elements of a large dataset would draw alike.


@lru_cache(maxsize=64)
def _words_of(bits: Any) -> NDArray[np.uint32]:
    """The 624 words of a Mersenne Twister, in place."""
    return np.ctypeslib.as_array((ctypes.c_uint32 * 624).from_address(bits.ctypes.state_address))


def salted(held: Sequence[Any]) -> list[tuple[Any, int]]:
    """Give each generator that a function holds a number to mix into its seeds.

    Generators in one state get one number, since they are meant to draw alike, as for an image and its mask.
    """
    first_with: dict[str, int] = {}
    salts = []
    for generator in held:
        number = first_with.setdefault(repr(state_of(generator)), len(first_with))
        salts.append((generator, mix(_typed_seed(generator), number)))
    return salts


def _typed_seed(generator: Any) -> int:
    """The seed that the user gave, for the generators that remember it. Otherwise 0."""
    given = getattr(getattr(_bits(generator), "seed_seq", None), "entropy", None)
    return int(given) if isinstance(given, int | np.integer) and not int(given) >> _TYPED_SEED_BITS else 0


def _bits(generator: Any) -> Any:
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
