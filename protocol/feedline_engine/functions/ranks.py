"""Makes a worker, which belongs to no process group, report its trainer's rank to the functions that ask."""

import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: The environment variables that differ between the ranks of one run.
RANK_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?RANK|(OMPI|MV2)_COMM_WORLD_(LOCAL_|NODE_)?RANK|PMIX?_RANK|MPI_LOCALRANKID"
    r"|SLURM_(PROCID|LOCALID|NODEID)|HOROVOD_(LOCAL_|CROSS_)?RANK|JSM_NAMESPACE_(LOCAL_)?RANK"
    r"|FLUX_TASK_(RANK|LOCAL_ID)|PALS_(LOCAL_)?RANKID"
)
#: The functions that give a rank.
RANK_FUNCTIONS = frozenset({"get_rank", "process_index"})
_PATCHED_FUNCTIONS = {
    "torch": ("is_initialized", "get_rank", "get_world_size"),
    "jax": ("process_index", "process_count"),
}
_TORCH = ("torch.distributed", "torch.distributed.distributed_c10d")
_JAX = ("jax", "jax._src.xla_bridge")


def jax_group() -> tuple[int, int] | None:
    """Return this process's index and the number of processes, if it has called `jax.distributed.initialize`."""
    if not (jax := sys.modules.get("jax")):
        return None
    if hasattr(jax.distributed, "is_initialized"):
        started = jax.distributed.is_initialized()
    else:  # An older JAX has no public way to ask.
        started = sys.modules["jax._src.distributed"].global_state.client is not None
    return (jax.process_index(), jax.process_count()) if started else None


@dataclass
class Ranks:
    """A trainer's rank, as its environment variables and its frameworks give it."""

    variables: dict[str, str] = field(default_factory=dict)
    #: For each framework whose group is initialised: the trainer's rank in it, and the group's size.
    groups: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def of_this_process(cls, hidden: Container[str]) -> "Ranks":
        names = [name for name in filter(RANK_VARIABLE.fullmatch, os.environ) if name not in hidden]
        found = cls({name: os.environ[name] for name in names})
        torch = sys.modules.get("torch.distributed")
        if torch and torch.is_available() and torch.is_initialized():
            found.groups["torch"] = torch.get_rank(), torch.get_world_size()
        if group := jax_group():
            found.groups["jax"] = group
        return found

    def enter(self) -> None:
        """Make this worker report these ranks. Its environment must have the `variables` already."""
        global _current
        _current = self
        os.environ.__class__ = _WatchedEnviron
        if self.groups and not any(isinstance(finder, _PatchAfterImport) for finder in sys.meta_path):
            sys.meta_path.insert(0, _PatchAfterImport())
            for name in sys.modules.keys() & {*_TORCH, *_JAX}:
                _patch(sys.modules[name])


_current = Ranks()
#: The variables and calls by which functions have asked for the rank. The worker reads and empties this set.
asked: set[str] = set()


def _note_asked(how: str) -> None:
    # Libraries read the rank as they are imported, to set up their logging. That does not count.
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    if not any(file.startswith("<frozen importlib") for file in files):
        asked.add(how)


class _WatchedEnviron(os._Environ):  # type: ignore[type-arg]
    """An `os.environ` that notes when a rank's variable is read by name, but not when all variables are listed."""

    _listed = False

    def __getitem__(self, name: str) -> Any:
        if name in _current.variables and not self._listed:
            _note_asked(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[Any]:
        self._listed = True
        try:
            yield from super().__iter__()
        finally:
            self._listed = False

    def copy(self) -> dict[Any, Any]:
        return {name: self[name] for name in self}


def _patched(framework: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def answer(group: Any = None) -> Any:
        name = original.__name__
        if framework not in _current.groups or (framework == "torch" and group is not None):
            return original() if group is None else original(group)
        if name == "is_initialized":
            return True
        rank, size = _current.groups[framework]
        if name not in RANK_FUNCTIONS:
            return size
        _note_asked(f"{name}()")
        return rank

    return answer


def _patch(module: ModuleType) -> None:
    framework = module.__name__.partition(".")[0]
    for name in vars(module).keys() & _PATCHED_FUNCTIONS[framework]:
        setattr(module, name, _patched(framework, getattr(module, name)))


class _PatchAfterImport:
    """An import hook that patches a framework once a function imports it, since importing it takes seconds."""

    _searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in (_TORCH[1], _JAX[1]) or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec:
            run = spec.loader.exec_module

            def run_and_patch(module: ModuleType) -> None:
                run(module)
                _patch(module)

            spec.loader.exec_module = run_and_patch
        return spec  # type: ignore[no-any-return]
