"""The names of labels, where datasets are joined."""

from collections.abc import Iterable
from typing import Any

from feedline_protocol.errors import PipelineError


def common_class_names(datasets: Iterable[Any]) -> list[Any] | None:
    """Return the list that names the labels of all the datasets, if there is one."""
    named = _named(datasets)
    return max(named, key=len) if named and not _clash(named) else None


def check_class_names(datasets: Iterable[Any], where: str) -> None:
    """Refuse to put datasets in one stream if a label would stand for two classes."""
    if clash := _clash(_named(datasets)):
        raise PipelineError(
            f"{where} cannot join datasets whose class_names differ: {clash}. Read the folders in one call, "
            "read_image_folder([a, b]), or give each the same class_names=. If you have mapped or dropped the "
            "labels yourself, set each dataset's class_names to the new list, or to None."
        )


def _named(datasets: Iterable[Any]) -> list[list[Any]]:
    return [dataset.class_names for dataset in datasets if dataset.class_names is not None]


def _clash(named: list[list[Any]]) -> str | None:
    """A list that is the start of another agrees with it."""
    longest = max(named, key=len, default=None)
    for names in named:
        if longest is not None and names is not longest:
            for label, (one, other) in enumerate(zip(names, longest, strict=False)):
                if one != other:
                    return f"label {label} is {one!r:.80} in one and {other!r:.80} in another"
    return None
