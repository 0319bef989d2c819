"""The global random generators that a dataset may draw from: Python's, numpy's and torch's."""

import random
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

_PROBE = 0x5EED
_SCALAR = torch.empty((), dtype=torch.int64, device="cpu")


class Generator(NamedTuple):
    seed: Callable[[int], Any]
    state: Callable[[], Any]  # comparable, and made of plain values and bytes
    restore: Callable[[Any], Any]
    draw: Callable[[], Any]

    def arm(self) -> None:
        """Let `has_moved` tell whether it is used from now on. This is much quicker than comparing states."""
        self.seed(_PROBE)

    def has_moved(self) -> bool:
        return bool(self.draw() != _first_draw(self))


@cache
def _first_draw(generator: Generator) -> Any:
    generator.arm()
    return generator.draw()


def _seed_numpy(seed: int) -> None:
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF] if seed >> 32 else seed)


def _numpy_state() -> tuple[Any, ...]:
    name, key, *rest = np.random.get_state()
    return name, np.asarray(key).tobytes(), *rest


def _restore_numpy(state: tuple[Any, ...]) -> None:
    name, key, position, has_gauss, gauss = state
    np.random.set_state((name, np.frombuffer(key, np.uint32), position, has_gauss, gauss))


def of_torch(generator: Any) -> Generator:
    return Generator(
        generator.manual_seed,
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        lambda: _SCALAR.random_(generator=generator).item(),
    )


GLOBALS = (
    Generator(random.seed, random.getstate, random.setstate, random.random),
    Generator(_seed_numpy, _numpy_state, _restore_numpy, np.random.random),
    of_torch(torch.default_generator),
)


class OwnStreams:
    """Inside `with`, the global generators go on from where this last left them, whatever has used them since."""

    def __init__(self) -> None:
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        self._numpy = np.random.MT19937()  # swapped in whole, as copying its state is slow

    def __enter__(self) -> None:
        random.setstate(self._python)
        torch.set_rng_state(self._torch)
        self._others = np.random.get_bit_generator()  # type: ignore[attr-defined]
        np.random.set_bit_generator(self._numpy)  # type: ignore[attr-defined]

    def __exit__(self, *_: object) -> None:
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        np.random.set_bit_generator(self._others)  # type: ignore[attr-defined]
