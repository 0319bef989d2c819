"""The iterators that a DataLoader gives."""

from __future__ import annotations

from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.torch import loader_states
from feedline.torch.loader_states import Progress
from feedline.torch.pipelines import open_parts
from feedline_protocol.errors import ElementError

if TYPE_CHECKING:
    from feedline.torch.loader import DataLoader


class LoaderIterator:
    """One epoch. After an error, `next` goes on with the following batch, as PyTorch's does."""

    def __init__(self, loader: DataLoader, progress: Progress) -> None:
        self._loader, self._progress = loader, progress
        self._pins = loader.pin_memory and torch.accelerator.is_available()
        self._unread = True
        self._start()

    def _start(self) -> None:
        self._parts = open_parts(self._loader, self._progress)
        self._current = next(self._parts, None)
        self._following = next(self._parts, None)  # prefetching, so that no stretch starts with a wait
        self._sampler_epochs = loader_states.sampler_epochs(self._loader)  # now: some count on by themselves

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._unread:
            self._follow_sampler()
        while self._current is not None:
            try:
                batch = next(self._current)
            except StopIteration:
                if self._following is None:
                    self._progress.finished = True
                    break
                self._current, self._following = self._following, next(self._parts, None)
            except ElementError as error:
                self._progress.batches += 1
                raise _as_its_cause(error) from error.__cause__
            else:
                self._progress.batches += 1
                return pin_memory(batch) if self._pins else batch
        raise StopIteration

    def _follow_sampler(self) -> None:
        """Lightning resumes by calling `set_epoch` between `iter` and the first `next`."""
        self._unread, progress = False, self._progress
        if self._current and loader_states.sampler_epochs(self._loader) != self._sampler_epochs:
            self.close()
            progress.beginning, progress.batches = loader_states.beginning(self._loader), 0
            self._start()

    def stats(self) -> dict[str, Any]:
        return self._current.stats() if self._current else {}

    def close(self) -> None:
        for iterator in filter(None, (self._current, self._following)):
            iterator.close()
        self._current = self._following = None


class DeferredIterator:
    """The epoch after a state at an epoch's end. Lightning sets its number between `iter` and the first `next`."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader

    @cached_property
    def _begun(self) -> LoaderIterator:
        return self._loader._begin()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        return next(self._begun)

    def stats(self) -> dict[str, Any]:
        return self._begun.stats()

    def close(self) -> None:
        self._begun.close()


def _as_its_cause(error: ElementError) -> ElementError:
    """PyTorch raises the dataset's own kind of error, and RuntimeError for a dead or slow worker. So this is both."""
    kind: Any = type(error.__cause__) if isinstance(error.__cause__, Exception) else RuntimeError
    with suppress(TypeError):  # not every class can be joined, or made from a message
        if not issubclass(kind, StopIteration):
            return _joined_class(kind)(str(error))
    return error


@cache
def _joined_class(kind: type) -> type[ElementError]:
    members = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__module__": "feedline"}
    return type(f"ElementError[{kind.__name__}]", (ElementError, kind), members)
