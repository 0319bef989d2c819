"""Starting a daemon and publishing to it."""

from __future__ import annotations

import sys
from dataclasses import asdict

import feedline as fl
from feedline.session.addresses import serving_address
from feedline_server.cli.terminal import say
from feedline_server.settings import Settings


def serve_here(settings: Settings, files: list[str], sets: list[str]) -> int:
    from feedline_server.daemon.serving import serve

    path = settings.address
    startup = None
    if files:
        # Another process loads the files: the daemon runs no user code. -P keeps the current folder off
        # its import path, as it is for the `feedline` command.
        command = [sys.executable, "-P", "-m", "feedline_server.cli", "publish", "--address", path]
        startup = [*command, *(f"--set={setting}" for setting in sets), "--", *files]
    return serve(settings, startup=startup, on_ready=lambda: say(f"Serving at {path} (Ctrl-C stops it)"))


def serve_detached(settings: Settings, files: list[str], sets: list[str]) -> int:
    from feedline.session.addresses import start_daemon
    from feedline_server.cli.loading import load_all

    path = settings.address
    datasets = load_all(files, sets)  # first, so that a wrong file starts nothing
    start_daemon(**asdict(settings))
    try:
        publish(datasets, path)
    except BaseException:
        fl.connect(path, start=False).stop()
        raise
    say(f"Serving at {path} (`feedline stop` stops it)")
    return 0


def publish(datasets: dict[str, fl.Dataset], address: str | None) -> None:
    # Not a daemon that started by itself: that would end, and forget them, seconds after its last client.
    client = fl.connect(serving_address(address), start=False)
    for name, dataset in datasets.items():
        client.publish(name, dataset)
        say(f"Published {name}")
