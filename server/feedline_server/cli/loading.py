"""Loading and publishing pipeline files. This runs users' code, so the daemon's own process never imports it."""

import os
from dataclasses import asdict

import feedline as fl
from feedline.config.building import PipelineFile
from feedline.config.params import from_shell
from feedline.config.tree import Node, suggest
from feedline.session.addresses import ADDRESS_VARIABLE, serving_address, start_daemon
from feedline_server.cli.terminal import say
from feedline_server.settings import Settings


def load(path: str, sets: list[str] | None, address: str | None) -> tuple[str, fl.Dataset]:
    """Return a file's name and pipeline, and make this process use the daemon at `address`."""
    if address is not None:
        os.environ[ADDRESS_VARIABLE] = os.path.abspath(address)
    return PipelineFile(path).build(_overrides(sets or []))


def load_all(paths: list[str], sets: list[str]) -> dict[str, fl.Dataset]:
    """Return the pipelines by name. Each `--set` goes to the files that have its parameter."""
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


def publish(datasets: dict[str, fl.Dataset], address: str | None) -> None:
    # A daemon that started by itself will not do, since it ends seconds after its last client.
    client = fl.connect(serving_address(address), start=False)
    for name, dataset in datasets.items():
        client.publish(name, dataset)
        say(f"Published {name}")


def serve_detached(settings: Settings, files: list[str], sets: list[str]) -> None:
    datasets = load_all(files, sets)  # This comes first, so that a wrong file starts no daemon.
    start_daemon(**asdict(settings))
    try:
        publish(datasets, settings.address)
    except BaseException:
        fl.connect(settings.address, start=False).stop()
        raise
    say(f"Serving at {settings.address} (`feedline stop` stops it)")
