"""The global random generators that a dataset may draw from: Python's, numpy's and torch's."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class Generator(NamedTuple):
    seed: Callable[[int], Any]
    state: Callable[[], Any]  # comparable, and made of plain values and bytes
    restore: Callable[[Any], Any]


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
    )


GLOBALS = (
    Generator(random.seed, random.getstate, random.setstate),
    Generator(lambda seed: np.random.seed([seed >> 32, seed & 0xFFFFFFFF]), _numpy_state, _restore_numpy),
    of_torch(torch.default_generator),
)
