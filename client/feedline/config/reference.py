"""A function from a pipeline file's folder, in a form that any process can unpickle and call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from feedline.config import folders


@dataclass(eq=False, repr=False)
class FolderFunction:
    """Travels by name. Each process imports the function, and calls its factory, on first use."""

    folder: str
    module: str
    name: str
    load_id: str  # new each time a file is loaded, which tells warm workers to look for edits
    factory_arguments: dict[str, object] | None  # `with:`
    keywords: dict[str, object]  # `kwargs:`

    def __post_init__(self) -> None:
        self.__name__ = self.__qualname__ = self.name

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        module = folders.load(self.folder, self.module, self.load_id)
        found: Any = functools.reduce(getattr, self.name.split("."), module)
        return bind(found, self.factory_arguments, self.keywords)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[type[FolderFunction], tuple[object, ...]]:
        return FolderFunction, tuple(getattr(self, each.name) for each in fields(self))

    def __fingerprint__(self) -> Any:
        module = folders.load(self.folder, self.module, self.load_id)
        found = functools.reduce(getattr, self.name.split("."), module)
        # The module counts by its text on disk, which may be newer than the code that this load runs.
        running = found if inspect.isfunction(found) or inspect.isclass(found) else None
        return module, self.name, running, self.factory_arguments, self.keywords

    def __repr__(self) -> str:
        return f"{self.module}:{self.name}"


def bind(
    function: Callable[..., Any], factory_arguments: dict[str, object] | None, keywords: dict[str, object]
) -> Callable[..., Any]:
    if factory_arguments is not None:
        function = function(**factory_arguments)
        if not callable(function):
            raise TypeError(
                f"`with:` calls it to make a function, but it returned {type(function).__name__}. "
                "To pass keywords along with each element, use `kwargs:`"
            )
    if not keywords:
        return function
    bound = functools.partial(function, **keywords)
    vars(bound)["__name__"] = getattr(function, "__name__", type(function).__name__)
    return bound
