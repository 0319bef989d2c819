"""Pipeline files with `--set` applied. This runs users' code, so the daemon's process never calls it."""

import feedline as fl
from feedline.config import PipelineFile
from feedline.config.params import from_shell
from feedline.config.tree import Node, suggest


def load(path: str, sets: list[str]) -> tuple[str, fl.Dataset]:
    return PipelineFile(path).build(_overrides(sets))


def load_all(paths: list[str], sets: list[str]) -> dict[str, fl.Dataset]:
    """The pipelines by name. Each `--set` goes to the files that have its parameter."""
    files, overrides = [PipelineFile(path) for path in paths], _overrides(sets)
    known = {name for file in files for name in file.params}
    for name, value in overrides.items():
        if name not in known:
            raise value.place.error(f"no file lists {name!r} under `params:`. {suggest(name, known)}")
    datasets: dict[str, fl.Dataset] = {}
    origins: dict[str, str] = {}
    for file in files:
        name, dataset = file.build({key: value for key, value in overrides.items() if key in file.params})
        if name in datasets:
            raise fl.PipelineError(
                f"{origins[name]} and {file.path} are both named {name!r}. Give one of them another `name:`."
            )
        datasets[name], origins[name] = dataset, file.path
    return datasets


def _overrides(sets: list[str]) -> dict[str, Node]:
    overrides = {}
    for setting in sets:
        name, equals, text = setting.partition("=")
        if not (name and equals):
            raise fl.PipelineError(f"--set takes NAME=VALUE, such as size=224, not {setting!r}.")
        overrides[name] = from_shell(name, text)
    return overrides
