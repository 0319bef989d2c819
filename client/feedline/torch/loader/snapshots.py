"""Snapshots of what a dataset or sampler changes as it is read: its random generators and its own `state_dict`.

Each generator is named by its path from the dataset or sampler, so that a new process can find it again.
The search visits only a few objects, since a dataset may hold millions and a forked worker must not touch them.
"""

import marshal
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any, TypeAlias

import numpy as np
import torch

from feedline_engine.functions.bytecode import cell_content
from feedline_engine.functions.reach import is_users_module
from feedline_protocol import generators
from feedline_protocol.pickling import SCRIPTS

#: Each generator's state by its name, and the three entries below. The names are stored in users' checkpoints.
Snapshot: TypeAlias = dict[str, bytes]
#: The pickled results of the objects' own `state_dict` methods.
OWN_STATE = "state_dict"
#: Present once those results have changed within a pass, which shows that loading them restores the position.
TRACKS_POSITION = "tracks position"
#: Present once a short batch has used the dataset up. The dataset's own state may then be that of the next pass.
EXHAUSTED = "exhausted"

PASS_FLAGS = (TRACKS_POSITION, EXHAUSTED)
GLOBALS = ("random", "np.random", "torch")

_MOST_OBJECTS = 2000
_LONGEST_CONTAINER = 100
_MARSHAL_VERSION = 2  # Later versions write bytes that depend on reference counts.
_LEAVES = (NoneType, int, float, str, bytes, range, np.ndarray, np.generic, torch.Tensor, ModuleType)


class Generators:
    """The global generators, and those that can be reached from `roots` without passing `excluded`."""

    def __init__(self, roots: dict[str, Any], excluded: Any = None) -> None:
        self._roots, self._excluded = roots, excluded
        self.search()

    def search(self) -> None:
        """Find the generators. Callers repeat this, since an object may make its generator on first use."""
        self._found = dict(zip(GLOBALS, generators.global_generators(), strict=True))
        self._holders: dict[str, Any] = {}
        seen = {id(self._excluded), *map(id, self._found.values())}
        pending = deque(self._roots.items())
        while pending and len(self._holders) < _MOST_OBJECTS:
            name, value = pending.popleft()
            if isinstance(value, _LEAVES) or id(value) in seen:
                continue
            seen.add(id(value))
            if generators.is_generator(value):
                self._found[name] = value
            else:
                self._holders[name] = value
                pending += ((f"{name}/{step}", part) for step, part in _parts(value))
                pending += self._in_module_of(value)

    def names_of(self, generator: Any) -> list[str]:
        return [name for name, each in self._found.items() if each is generator]

    def snapshot(self) -> Snapshot:
        return {name: encode_state(generators.state_of(each)) for name, each in self._found.items()}

    def restore(self, snapshot: Snapshot) -> None:
        for name, data in snapshot.items():
            holder, _, attribute = name.rpartition("/")
            if name not in self._found and holder in self._holders:  # The holder has not made it yet.
                self._found[name] = _generator_for(marshal.loads(data))
                _assign(self._holders[holder], attribute, self._found[name])
            if name in self._found:
                generators.set_state(self._found[name], marshal.loads(data))

    def _in_module_of(self, value: Any) -> list[tuple[str, Any]]:
        """Return the generators among the variables of the user's module that defines `value`."""
        module = getattr(value if isinstance(value, FunctionType) else type(value), "__module__", None)
        name = SCRIPTS[0] if module in SCRIPTS else module
        if name in self._holders or not (module in SCRIPTS or is_users_module(module)):
            return []
        variables = self._holders[str(name)] = getattr(sys.modules.get(str(module)), "__dict__", {})
        return [
            (f"{name}/{key}", each) for key, each in variables.copy().items() if generators.is_generator(each)
        ]


def encode_state(state: Any) -> bytes:
    return marshal.dumps(state, _MARSHAL_VERSION)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list | tuple):
        if len(value) <= _LONGEST_CONTAINER:
            yield from dict.items(value) if isinstance(value, dict) else enumerate(value)
    elif isinstance(value, FunctionType):
        yield from zip(value.__code__.co_freevars, map(cell_content, value.__closure__ or ()), strict=True)
    elif isinstance(value, MethodType):
        yield "self", value.__self__
    elif isinstance(value, partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif not isinstance(value, type):
        yield from getattr(value, "__dict__", {}).copy().items()
        for base in type(value).__mro__[:-1]:
            yield from (item for item in vars(base).items() if generators.is_generator(item[1]))


def _generator_for(state: Any) -> Any:
    if isinstance(state, bytes):
        return torch.Generator()
    if not isinstance(state, Mapping):
        return random.Random()
    bits = getattr(np.random, state["bit_generator"])()
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)


def _assign(holder: Any, name: str, generator: Any) -> None:
    if isinstance(holder, dict):
        holder[int(name) if name.isdigit() else name] = generator
    elif hasattr(holder, "__dict__") and not isinstance(holder, FunctionType | MethodType):
        vars(holder)[name] = generator


def own_state(objects: dict[int, Any]) -> bytes:
    """Pickle the state of each object that can save and load one, by its number. Return b"" if none can."""
    states = {}
    for number, each in objects.items():
        if is_stateful(each):
            with suppress(TypeError, NotImplementedError):  # Not every `state_dict` is torchdata's kind.
                states[number] = each.state_dict()
    return pickle.dumps(states) if states else b""


def load_own_state(snapshot: Snapshot, objects: dict[int, Any]) -> None:
    """Give the objects, by their number in `own_state`, the states that the snapshot has for them."""
    states = pickle.loads(snapshot[OWN_STATE]) if snapshot.get(OWN_STATE) else {}
    for number in sorted(states.keys() & objects.keys()):
        if is_stateful(objects[number]):
            objects[number].load_state_dict(states[number])


def is_stateful(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
