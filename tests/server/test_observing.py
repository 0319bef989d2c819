"""Seeing where the time goes: run's report, traces, top, metrics and notebooks."""

import contextlib
import http.client
import json
import os
import pty
import select
import shutil
import signal
import socket
import subprocess
import termios

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from test_cli import feedline, refused, running

import feedline as fl
from feedline_server.cli.top import View
from support.service import Calls, stop_daemon_at, wait_until

NAME = '[red]<b>"a\\b"\x1b[2J\nc'
SLOW = "pipeline: [range: 24, shuffle: {seed: 0, name: mix}, map: {fn: 'naps:nap', name: nap}, batch: 4]"
NAPS = "import time\ndef nap(x):\n    time.sleep(0.01)\n    return x\n"


def test_run_gives_a_verdict_and_a_trace(daemon, tmp_path):
    (pipeline := tmp_path / "slow.yaml").write_text(SLOW)
    (tmp_path / "naps.py").write_text(NAPS)
    report = feedline("run", pipeline, "--trace", tmp_path / "out.json").stdout
    assert "Bottleneck: nap\nWith no training step to wait for, nap takes" in report
    assert " 24  nap\n" in report
    assert " -  mix\n" in report
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    naps = [event for event in events if event["name"] == "nap"]
    assert sum(event["args"]["elements"] for event in naps) == 24
    tasks = [event for event in events if event["name"].startswith("task")]
    for nap in naps:
        assert any(
            task["tid"] == nap["tid"] and 0 <= nap["ts"] - task["ts"] <= task["dur"] - nap["dur"]
            for task in tasks
        )
    tracks = {event["tid"] for event in events if event["name"] == "thread_name"}
    assert {event["tid"] for event in events if event["ph"] == "X"} == tracks
    assert any(event["name"] == "wait" for event in events)
    assert "cannot write the trace" in refused("run", pipeline, "--trace", tmp_path / "no" / "out.json")


def test_status_and_top_show_verdicts_and_shared_jobs(daemon):
    with (
        fl.Dataset.range(10**9)
        .map(lambda x: x, name=NAME)
        .filter(lambda x: True)
        .share(NAME)
        .iterator(0) as it
    ):
        next(it)
        status = daemon.status()
        for command in "status", "top":
            shown = feedline(command).stdout
            assert "The trainer waits" in shown
            assert 'shared by 1 reader: [red]<b>"a\\b"\\x1b[2J\\nc' in shown
            assert "\x1b" not in shown
    status |= {"workers": status["workers"][:1] * 128, "jobs": status["jobs"][:1] * 64}
    view, console = View(), Console(width=80, color_system=None)
    for key, expected in (b"k", "of 65"), (b"j", "lines 2-"), (b"d", "The trainer waits"):
        view.press(key)
        with console.capture() as screen:
            console.print(view.draw(status, 80, 24))
        assert len(screen.get().splitlines()) == 24
        assert expected in screen.get()


@pytest.mark.parametrize("ending", ["q", "interrupt", "lost daemon"])
def test_top_gives_the_terminal_back(ending, daemon, start_daemon, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    watched = start_daemon(workers=1) if ending == "lost daemon" else daemon
    screen, terminal = pty.openpty()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, screen)
        stack.callback(os.close, terminal)
        before, shown = termios.tcgetattr(terminal), bytearray()
        top = stack.enter_context(running("top", stdin=terminal, stdout=terminal, stderr=subprocess.PIPE))

        def has_shown(text):
            while select.select([screen], [], [], 0)[0]:
                shown.extend(os.read(screen, 1 << 16))
            return text in shown

        wait_until(lambda: has_shown(b"q quit"))
        if ending == "q":
            os.write(screen, b"jq")
        elif ending == "interrupt":
            top.send_signal(signal.SIGINT)
        else:
            stop_daemon_at(watched.address)
        wait_until(lambda: has_shown(b"\x1b[?1049l"))
        errors = top.communicate(timeout=20)[1]
        assert termios.tcgetattr(terminal) == before
    if ending == "lost daemon":
        assert top.returncode == 1
        assert errors.startswith(f"error: lost the daemon at {watched.address}")
    else:
        assert (top.returncode, errors) == (0, "")


def get(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def samples(text):
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(each.name.removeprefix("feedline_"), *each.labels.values()): each.value for each in found}


def test_metrics(address, monkeypatch, tmp_path):
    monkeypatch.setenv("FEEDLINE_ADDRESS", address)
    serve = "serve", "--detach", "--workers", 1, "--memory", "64MiB", "--metrics-port"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in refused(*serve, port)
        assert not os.path.exists(address)
    feedline(*serve, port)
    listening = psutil.Process(fl.connect().status()["pid"]).net_connections("inet")
    assert [each.laddr for each in listening] == [("127.0.0.1", port)]
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 20)) for _ in range(24)]
        assert idle[-1].recv(1) == b""
        assert len(psutil.Process(fl.connect().status()["pid"]).net_connections("inet")) < 20
    wait_until(lambda: len(psutil.Process(fl.connect().status()["pid"]).net_connections("inet")) == 1)
    for nonsense in b"", b"GET", b"x" * 20_000, b"GET /metrics HTTP/1.1\r\n\r\n":
        with socket.create_connection(("127.0.0.1", port)) as leaver:
            leaver.sendall(nonsense)

    def fragile(x):
        if x == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return 1 // int(x)

    with fl.Dataset.range(10).map(fragile, name=NAME).ignore_errors().iterator(0) as elements:
        next(elements)
        text = get(port)
        assert len(list(elements)) == 8
    during = samples(text)
    assert (during["jobs",], during["clients",], during["memory_budget_bytes",]) == (1, 1, 64 << 20)
    assert any(key[0] == "trainer_wait_ratio" and NAME in key[1] for key in during)
    wait_until(lambda: not samples(get(port))["jobs",])
    after = samples(get(port))
    assert all(after[key] >= value for key, value in during.items() if key[0].endswith("_total"))
    totals = [after[f"{name}_total",] for name in ("elements_delivered", "skipped_elements", "worker_deaths")]
    assert totals == [9, 1, 1]
    assert after["tasks_total",] > 0 < after["trainer_wait_seconds_total",]
    if not shutil.which("promtool"):
        pytest.skip("all but the check of the format passed: promtool is not on the PATH")
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_a_notebook_shows_stages_and_spec_without_running_anything(tmp_path):
    plain = fl.Dataset.range(8).batch(2, name=NAME)._repr_html_()
    assert "Stage 1" in plain and "int64" in plain
    assert "&lt;b&gt;" in plain and "<b>" not in plain
    calls = Calls(tmp_path / "calls")
    mapped = fl.Dataset.range(8).map(calls.noting())
    assert "element_spec infers it" in mapped._repr_html_()
    assert not calls.seen()
    assert mapped.element_spec.dtype.name in mapped._repr_html_()
    (lines := tmp_path / "lines.txt").write_text("a\nb\n")
    indexed = fl.read_text(lines).shuffle(seed=0).cache().distribute().batch(2)
    lines.unlink()
    shown = indexed._repr_html_()
    assert "Stage 2" in shown and "not known:" not in shown
