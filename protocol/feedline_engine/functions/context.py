"""Carries the trainer's rank, process-wide settings and module variables to the workers."""

import importlib
import sys
from collections.abc import Callable, Container, Iterable
from copy import copy
from dataclasses import dataclass
from functools import cache
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

from feedline_engine.functions.ranks import RANK_FUNCTIONS, RANK_VARIABLE, Ranks
from feedline_engine.functions.reach import Place, Reach
from feedline_engine.functions.variables import Value, install
from feedline_protocol import pickling

FSSPEC_SETTINGS = "fsspec's configuration"


class _Setting(NamedTuple):
    module: str
    default: Any
    read: Callable[[Any], Any]  # `read` and `write` take the module as their first argument.
    write: Callable[[Any, Any], Any]


def _attribute(module: str, name: str, default: Any) -> _Setting:
    return _Setting(module, default, attrgetter(name), lambda m, value: setattr(m, name, value))


def _accessors(module: str, getter: str, setter: str, default: Any) -> _Setting:
    return _Setting(module, default, methodcaller(getter), lambda m, value: getattr(m, setter)(value))


def _set_decimal(decimal: Any, value: tuple[int, str]) -> None:
    decimal.getcontext().prec, decimal.getcontext().rounding = value


def _fsspec_settings(config: Any) -> dict[str, Any]:
    return {name: copy(options) for name, options in config.conf.items() if pickling.can_pickle(options)}


@cache
def _own_fsspec_settings(config: Any) -> dict[str, Any]:
    """Return what this process had from its own machine, before any trainer's settings were added."""
    return dict(config.conf)


def _set_fsspec(config: Any, value: dict[str, Any]) -> None:
    own = _own_fsspec_settings(config)
    config.conf.clear()
    config.conf.update(own | value)


# These names are part of cache keys, so they must not change.
_SETTINGS = {
    "torch's default dtype": _Setting(
        "torch",
        "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "JAX's 64-bit mode": _Setting(
        "jax",
        False,
        lambda jax: jax.config.jax_enable_x64,
        lambda jax, on: jax.config.update("jax_enable_x64", on),
    ),
    "numpy's floating-point errors": _Setting(
        "numpy",
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
        lambda numpy: numpy.geterr(),
        lambda numpy, modes: numpy.seterr(**modes),
    ),
    "Pillow's truncated images": _attribute("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", False),
    "Pillow's pixel limit": _attribute("PIL.Image", "MAX_IMAGE_PIXELS", 1024**3 // 4 // 3),
    "Pillow's text chunk limit": _attribute("PIL.PngImagePlugin", "MAX_TEXT_CHUNK", 1024**2),
    "torchvision's image backend": _accessors("torchvision", "get_image_backend", "set_image_backend", "PIL"),
    FSSPEC_SETTINGS: _Setting("fsspec.config", {}, _fsspec_settings, _set_fsspec),
    "csv's field size limit": _accessors("csv", "field_size_limit", "field_size_limit", 128 * 1024),
    "decimal's precision": _Setting(
        "decimal",
        (28, "ROUND_HALF_EVEN"),
        lambda decimal: (decimal.getcontext().prec, decimal.getcontext().rounding),
        _set_decimal,
    ),
    "the locale of numbers": _Setting(
        "locale", "C", lambda m: m.setlocale(m.LC_NUMERIC), lambda m, name: m.setlocale(m.LC_NUMERIC, name)
    ),
    "the locale of dates": _Setting(
        "locale", "C", lambda m: m.setlocale(m.LC_TIME), lambda m, name: m.setlocale(m.LC_TIME, name)
    ),
}

#: These settings decide only whether a call fails, and never what it returns.
_LIMITS = (
    "numpy's floating-point errors",
    "csv's field size limit",
    FSSPEC_SETTINGS,
    "Pillow's pixel limit",
    "Pillow's text chunk limit",
)


def changed_settings(of_values: bool = False) -> dict[str, Any]:
    """Return the settings that differ from their defaults in this process. `of_values` leaves out the limits."""
    names = [name for name in _SETTINGS if not (of_values and name in _LIMITS)]
    loaded = {name: _SETTINGS[name] for name in names if _SETTINGS[name].module in sys.modules}
    values = {name: each.read(sys.modules[each.module]) for name, each in loaded.items()}
    return {name: value for name, value in values.items() if value != _SETTINGS[name].default}


def apply_settings(changed: dict[str, Any]) -> None:
    """Give the `changed` settings those values, and all others their defaults."""
    now = changed_settings()
    if now == changed:
        return
    for name in now | changed:
        setting = _SETTINGS[name]
        setting.write(importlib.import_module(setting.module), changed.get(name, setting.default))


@dataclass
class Context:
    """A snapshot of the trainer's process as an iteration starts. A worker enters it before that job's tasks."""

    ranks: Ranks
    settings: dict[str, Any]
    variables: dict[Place, Value]
    #: Whether the functions hold random generators, so that a worker must look for its copies of them.
    holds_generators: bool
    imports_torch: bool
    mentions_rank: bool

    @classmethod
    def take(cls, functions: Iterable[Reach], hidden: Container[str] = ()) -> "Context":
        """Take a snapshot of this process.

        Args:
            functions: A walk of each function and source of the pipeline.
            hidden: The environment variables that are overridden in workers.
        """
        reach = Reach.through_modules(functions)
        mentions_rank = bool(
            RANK_FUNCTIONS & {*reach.attributes, *(place.name for place in reach.variables)}
            or any(map(RANK_VARIABLE.fullmatch, reach.strings))
        )
        return cls(
            Ranks.of_this_process(hidden),
            changed_settings(),
            {place: Value.of(each, place.name in reach.assigned) for place, each in reach.variables.items()},
            holds_generators=bool(reach.generators),
            imports_torch="torch" in reach.imported,
            mentions_rank=mentions_rank,
        )

    def enter(self) -> None:
        self.ranks.enter()
        install(self.variables)
        apply_settings(self.settings)

    def install_unless_in(self, modules: Container[str]) -> None:
        """Give a publisher's variables to the modules that this process imports only for its pipeline."""
        # A pipeline file's modules are read again when they are edited, and nothing sets their variables.
        places = [place for place in self.variables if not place.module.startswith("feedline.")]
        install({place: self.variables[place] for place in places if place.module not in modules})

    def checksums(self) -> dict[str, int]:
        """Return checksums that must agree for ranks to share workers, since a function may memoise these values."""
        found = {str(place): value.checksum() for place, value in self.variables.items()}
        if self.mentions_rank:
            found["rank"] = Value.of(self.ranks).checksum()
        return found
