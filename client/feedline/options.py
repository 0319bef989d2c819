"""Settings that apply to a whole pipeline."""

import difflib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from feedline import checks
from feedline.compile.rewrites import IGNORED_REWRITES, PREFIX, REWRITES
from feedline_engine.operators.tuning import AutotuneAlgorithm
from feedline_protocol.errors import PipelineError


def _variables(value: Any, what: str) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) and name for name in value):
        raise PipelineError(f"{what} must be a dict of variables' names and values, not {value!r:.80}.")
    return {name: str(text) for name, text in value.items()}


def _positive_seconds(value: Any, what: str) -> float:
    if not (seconds := checks.seconds(value, what)):
        raise PipelineError(f"{what} must be more than 0 seconds. None turns it off.")
    return seconds


def _algorithm(value: Any, what: str) -> AutotuneAlgorithm:
    if isinstance(value, int) and not isinstance(value, bool) and value in list(AutotuneAlgorithm):
        return AutotuneAlgorithm(value)
    name = value.upper() if isinstance(value, str) else value
    return AutotuneAlgorithm[checks.choice(name, what, tuple(AutotuneAlgorithm.__members__))]


#: Each option's default, and the check that returns the value to store.
_OPTIONS: dict[str, tuple[Any, Callable[[Any, str], Any]]] = {
    "deterministic": (True, checks.flag),
    "seed": (None, checks.seed),
    "seed_globals": (False, checks.flag),
    "element_timeout": (None, _positive_seconds),
    "hang_warning": (60.0, _positive_seconds),
    "reconnect": (None, checks.seconds),
    "worker_env": (None, _variables),
    "executor": (None, partial(checks.choice, choices=("local", "ray"))),
    "autotune.enabled": (True, checks.flag),
    "autotune.cpu_budget": (None, partial(checks.integer, least=1)),
    "autotune.ram_budget": (None, partial(checks.integer, least=1)),
    "autotune.autotune_algorithm": (AutotuneAlgorithm.DEFAULT, _algorithm),
    PREFIX + "apply_default_optimizations": (True, checks.flag),
    **{PREFIX + name: (None, checks.flag) for name in (*REWRITES, *IGNORED_REWRITES)},
}


class _Group:
    """The options under one prefix, as attributes. Only those that were set are stored, and override others."""

    FIELDS: ClassVar[dict[str, Any]]  # the defaults, by name
    _PREFIX: ClassVar[str] = ""
    _values: dict[str, Any]

    def __init_subclass__(cls) -> None:
        names = (key.removeprefix(cls._PREFIX) for key in _OPTIONS if key.startswith(cls._PREFIX))
        cls.FIELDS = {name: _OPTIONS[cls._PREFIX + name][0] for name in names if "." not in name}

    def __init__(self, values: dict[str, Any]) -> None:
        self.__dict__["_values"] = values

    def __getattr__(self, name: str) -> Any:
        if name not in self.FIELDS:
            raise AttributeError(f"there is no option {self._PREFIX + name!r}")
        return self._values.get(self._PREFIX + name, self.FIELDS[name])

    def __setattr__(self, name: str, value: Any) -> None:
        key = self._PREFIX + name
        if name not in self.FIELDS:
            near = difflib.get_close_matches(name, self.FIELDS, 1)
            advice = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(self.FIELDS)}."
            raise PipelineError(f"there is no option {key!r}. {advice}")
        if value is None:
            self._values.pop(key, None)
        else:
            _, check = _OPTIONS[key]
            self._values[key] = check(value, f"the option {key}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.FIELDS]

    def _update(self, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            setattr(self, name, value)


class _Autotune(_Group):
    _PREFIX = "autotune."


class _Optimization(_Group):
    _PREFIX = PREFIX


class Options(_Group):
    """Settings for a whole pipeline. Set them as keywords or attributes, and pass them to `Dataset.with_options`.

    Args:
        **settings: Any of the attributes below. A group's settings are given as a dict. None unsets an option.

    Attributes:
        deterministic (bool): False lets elements arrive in the order in which they finish. The default is True.
        seed (int): The seed of every random operator that has none.
        seed_globals (bool): True seeds the global random generators before every call, also for each step of a
            generator or a function that keeps state. No function then runs in threads. The default is False.
        element_timeout (float): Seconds after which a call is ended, and tried once more before its element
            fails. By default there is no limit.
        hang_warning (float): Seconds after which a running call is logged, with its stack. The default is 60.
        reconnect (float): Seconds to wait for a lost daemon to come back, and then resume. The default is
            30, and 0 fails at once. A daemon that started by itself is started again with no wait.
        worker_env (dict): Environment variables for the workers, which see no GPU unless this sets
            `CUDA_VISIBLE_DEVICES`. Debug mode sets them while it runs a function.
        executor (str): "ray" runs the functions in a Ray cluster that you have started, and "local" on this
            machine. The default is the daemon's.
        autotune: A group. `enabled=False` fixes the prefetch depth at one task for each worker. `cpu_budget` is
            the most workers to keep busy, and `ram_budget` the most bytes to read ahead; by default neither has
            a limit. `autotune_algorithm` is an `fl.AutotuneAlgorithm` or its name.
        experimental_optimization: A group with a switch for each rewrite, such as `map_fusion`.
            `apply_default_optimizations`, which is True by default, decides for those that are not set.

    Examples:
        >>> options = fl.Options(seed=0, autotune={"cpu_budget": 4})
        >>> options.autotune.enabled = False
        >>> Dataset.range(9).with_options(options).options()
        Options(seed=0, autotune.cpu_budget=4, autotune.enabled=False)
    """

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
            setattr(getattr(self, group), setting, value)
        elif name in self.GROUPS:
            self._set_group(name, value)
        else:
            super().__setattr__(name, value)

    def _set_group(self, name: str, settings: Any) -> None:
        if isinstance(settings, _Group):
            settings = {field: getattr(settings, field) for field in settings.FIELDS}
        if not isinstance(settings, Mapping):
            raise PipelineError(f"the option {name} must be a dict of its settings, not {settings!r:.80}.")
        self.GROUPS[name](self._values)._update(settings)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.GROUPS]

    def __copy__(self) -> "Options":
        return Options(**self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and self._values == other._values

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{name}={value!r}' for name, value in self._values.items())})"
