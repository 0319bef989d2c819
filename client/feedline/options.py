"""Settings that apply to a whole pipeline."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from feedline import checks
from feedline.compile.rewrites import NEEDLESS, PREFIX, REWRITES
from feedline_engine.operators.tuning import AutotuneAlgorithm
from feedline_protocol.errors import PipelineError


def _variables(value: Any, what: str) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) and name for name in value):
        raise PipelineError(f"{what} must be a dict of variables' names and values, not {value!r:.80}.")
    return {name: str(text) for name, text in value.items()}


def _positive(value: Any, what: str) -> int:
    return checks.integer(value, what, 1)


def _some_seconds(value: Any, what: str) -> float:
    if not (seconds := checks.seconds(value, what)):
        raise PipelineError(f"{what} must be more than 0 seconds. None turns it off.")
    return seconds


def _executor(value: Any, what: str) -> str:
    return checks.choice(value, what, ("local", "ray"))


def _algorithm(value: Any, what: str) -> AutotuneAlgorithm:
    if isinstance(value, int) and not isinstance(value, bool) and value in list(AutotuneAlgorithm):
        return AutotuneAlgorithm(value)
    name = value.upper() if isinstance(value, str) else value
    return AutotuneAlgorithm[checks.choice(name, what, tuple(AutotuneAlgorithm.__members__))]


class _Group:
    """Named settings that remember which of them were set, so that later Options override only those."""

    FIELDS: ClassVar[dict[str, Any]]
    _CHECKS: ClassVar[dict[str, Callable[[Any, str], Any]]]
    _PREFIX = ""
    _values: dict[str, Any]

    def __init__(self, values: dict[str, Any]) -> None:
        self.__dict__["_values"] = values

    def __getattr__(self, name: str) -> Any:
        if name not in self.FIELDS:
            raise AttributeError(f"there is no option {self._PREFIX + name!r}")
        return self._values.get(self._PREFIX + name, self.FIELDS[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.FIELDS:
            near = difflib.get_close_matches(name, self.FIELDS, 1)
            advice = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(self.FIELDS)}."
            raise PipelineError(f"there is no option {self._PREFIX + name!r}. {advice}")
        key = self._PREFIX + name
        if value is None:
            self._values.pop(key, None)
        else:
            self._values[key] = self._CHECKS[name](value, f"the option {key}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.FIELDS]

    def _update(self, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            setattr(self, name, value)


class _Autotune(_Group):
    FIELDS: ClassVar = {
        "enabled": True,
        "cpu_budget": None,
        "ram_budget": None,
        "autotune_algorithm": AutotuneAlgorithm.DEFAULT,
    }
    _CHECKS: ClassVar = {
        "enabled": checks.flag,
        "cpu_budget": _positive,
        "ram_budget": _positive,
        "autotune_algorithm": _algorithm,
    }
    _PREFIX = "autotune."


class _Optimization(_Group):
    FIELDS: ClassVar = {"apply_default_optimizations": True, **dict.fromkeys((*REWRITES, *NEEDLESS))}
    _CHECKS: ClassVar = dict.fromkeys(FIELDS, checks.flag)
    _PREFIX = PREFIX


class Options(_Group):
    """Set these as keywords or attributes, then pass them to `Dataset.with_options`.

    deterministic: False lets finished work overtake slow work.
    seed: the seed of every random operator that has none.
    seed_globals: seed the random generators before every call, also for each step of a generator or a
        function that keeps state. By default those draw on from one seed.
    element_timeout: seconds after which a call is ended, and tried once more before its element fails.
    hang_warning: seconds after which a call that is still running is logged, with its stack.
    reconnect: seconds to wait for a lost daemon to come back, and then go on unseen.
    worker_env: environment variables for the workers.
    executor: "ray" runs the functions in a Ray that you have started; "local" on this machine.
    autotune.enabled: False fixes prefetch depth at one task for each worker.
    autotune.cpu_budget: the most workers that the pipeline keeps busy.
    autotune.ram_budget: the most bytes that it reads ahead.
    autotune.autotune_algorithm: an fl.AutotuneAlgorithm.
    experimental_optimization.NAME: turn a rewrite on or off; `apply_default_optimizations` is for all.
    """

    FIELDS: ClassVar = {
        "deterministic": True,
        "seed": None,
        "seed_globals": False,
        "element_timeout": None,
        "hang_warning": 60.0,
        "reconnect": None,
        "worker_env": None,
        "executor": None,
    }
    _CHECKS: ClassVar = {
        "deterministic": checks.flag,
        "seed": checks.seed,
        "seed_globals": checks.flag,
        "element_timeout": _some_seconds,
        "hang_warning": _some_seconds,
        "reconnect": checks.seconds,
        "worker_env": _variables,
        "executor": _executor,
    }
    GROUPS: ClassVar[dict[str, type[_Group]]] = {
        "autotune": _Autotune,
        "experimental_optimization": _Optimization,
    }

    def __init__(self, **settings: Any) -> None:
        super().__init__({})
        self._update(settings)

    def __getattr__(self, name: str) -> Any:
        return self.GROUPS[name](self._values) if name in self.GROUPS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        group, _, setting = name.partition(".")
        if setting and group in self.GROUPS:
            return setattr(getattr(self, group), setting, value)
        if name not in self.GROUPS:
            return super().__setattr__(name, value)
        if isinstance(value, _Group):
            value = {field: getattr(value, field) for field in value.FIELDS}
        if not isinstance(value, Mapping):
            raise PipelineError(f"the option {name} must be a dict of its settings, not {value!r:.80}.")
        return self.GROUPS[name](self._values)._update(value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.GROUPS]

    def __copy__(self) -> "Options":
        return Options(**self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and self._values == other._values

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{name}={value!r}' for name, value in self._values.items())})"
