"""The `feedline` command, run as a person runs it."""

import contextlib
import gc
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline_protocol.sizes import format_size, parse_size
from feedline_server.cli.contact_sheet import save_sheet
from feedline_server.cli.elements import summary, to_json

COMMAND = [sys.executable, "-P", "-m", "feedline_server.cli"]
NUMBERS = """
params: {n: 6}
pipeline:
  - range: ${n}
  - map: transforms:double
  - batch: 2
"""
TRANSFORMS = """
import os
print("imported by", os.getpid(), flush=True)

def double(x):
    return x * 2

def noisy(x):
    print("noise", flush=True)
    return x

def fail(x):
    raise KeyError("no such label")
"""


def feedline(*arguments, code=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=60)
    assert done.returncode == code, done.stderr
    return done


def refused(*arguments, code=1):
    done = feedline(*arguments, code=code)
    assert "Traceback" not in done.stderr
    return done.stderr


@contextlib.contextmanager
def running(*arguments, **streams):
    with subprocess.Popen([*COMMAND, *map(str, arguments)], text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def variant(numbers, old, new, name="other.yaml"):
    path = numbers.with_name(name)
    path.write_text(NUMBERS.replace(old, new))
    return path


@pytest.fixture
def numbers(tmp_path):
    (tmp_path / "transforms.py").write_text(TRANSFORMS)
    (tmp_path / "numbers.yaml").write_text(NUMBERS)
    return tmp_path / "numbers.yaml"


def test_help_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "-h"], capture_output=True, text=True
    )
    assert "publish" in done.stdout
    assert not {"numpy", "zmq", "yaml"} & set(done.stderr.split())


def test_check_needs_no_daemon(numbers, address):
    done = feedline("check", numbers, "--set", "n=10", "--address", address)
    assert "ok (numbers, 5 elements)" in done.stdout
    assert not os.path.exists(address)


def test_check_shows_where_a_function_crashes(tmp_path):
    (tmp_path / "native.py").write_text("import os\ndef crash(_):\n    os.abort()")
    (file := tmp_path / "p.yaml").write_text("pipeline: [range: 5, map: 'native:crash']")
    done = subprocess.run([*COMMAND, "check", file], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode and 'native.py", line 3 in crash' in done.stderr


def test_check_refuses_what_only_the_whole_pipeline_shows(tmp_path, address):
    (file := tmp_path / "unseeded.yaml").write_text("pipeline: [range: 5, shuffle, distribute]")
    assert "seed" in refused("check", file, "--address", address)


def test_mistakes_get_a_message_and_no_traceback(numbers, address):
    wrong = variant(numbers, "batch", "bacth")
    assert f"{wrong}:6: 'bacth' is not an operator. Did you mean 'batch'?" in refused("check", wrong)
    assert "NAME=VALUE" in refused("check", numbers, "--set", "n")
    assert "4GiB" in refused("serve", "--memory", "lots", "--address", address, code=2)
    for command in ["status"], ["stop"], ["publish", numbers], ["run", numbers]:
        assert str(address) in refused(*command, "--address", address)


def test_set_paths_are_relative_to_the_shell(tmp_path, monkeypatch):
    (tmp_path / "a #1/train/cat").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "a #1/train/cat/0.png")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/p.yaml").write_text(
        "params: {root: .}\npipeline:\n- read_image_folder: ${root}/train"
    )
    monkeypatch.chdir(tmp_path)
    assert "1 element)" in feedline("check", "project/p.yaml", "--set", "root=a #1").stdout


def test_names_are_printed_as_text(numbers):
    odd = variant(numbers, "params", 'name: "[bold]x[/]\\e[2J"\nparams')
    assert "[bold]x[/]\\x1b[2J" in feedline("check", odd).stdout


def test_schema_is_json():
    assert json.loads(feedline("schema").stdout)["required"] == ["pipeline"]


def test_run_peek_and_explain(numbers, daemon):
    report = feedline("run", numbers, "--set", "n=[0, 1000]", "--take", 40).stdout
    assert "numbers: 40 elements in" in report
    assert "elements/s" in report
    assert "Bottleneck: " in report
    assert feedline("peek", numbers, "-n", 2).stdout == "0: int64[2] [0, 2]\n1: int64[2] [4, 6]\n"
    assert "double" in feedline("explain", numbers).stdout


def test_json_stays_pure_when_functions_print(numbers, daemon):
    done = feedline("peek", variant(numbers, "double", "noisy"), "--json")
    assert json.loads(done.stdout) == [[0, 1], [2, 3], [4, 5]]


def test_a_failed_element_shows_the_users_line(numbers, daemon):
    message = feedline("run", variant(numbers, "double", "fail"), code=1).stderr
    assert "no such label" in message
    assert "transforms.py" in message
    assert "cli/" not in message


def test_ctrl_c_ends_a_run_with_its_report_and_restores_the_cursor(numbers, daemon, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, writer = pty.openpty()
    endless = variant(numbers, "batch: 2", "repeat")
    with (
        open(reader, "rb", 0) as screen,
        running("run", endless, stdout=subprocess.PIPE, stderr=writer) as process,
    ):
        os.close(writer)
        shown = b""
        while b"is endless" not in shown or not re.search(rb"[1-9]\d*/\?", shown):
            shown += screen.read(4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(5) == 130
        assert re.search(r"other: [1-9].* in ", process.stdout.read())
        with contextlib.suppress(OSError):  # a terminal ends with an error, not an end of file
            while chunk := screen.read(4096):
                shown += chunk
    assert b"\x1b[?25h" in shown
    assert b"Traceback" not in shown


def test_a_detached_daemon_from_start_to_stop(numbers, address, monkeypatch):
    monkeypatch.setenv("FEEDLINE_ADDRESS", str(address))
    feedline("serve", numbers, "--detach", "--workers", 1, "--memory", "64MiB", "--set", "n=2")
    status = json.loads(feedline("status", "--json").stdout)
    assert (status["pipelines"], status["memory"]["budget"]) == (["numbers"], 64 << 20)
    assert np.array_equal(list(fl.connect(address).dataset("numbers")), [[0, 2]])
    assert str(address) in refused("serve")

    numbers.with_name("transforms.py").write_text(TRANSFORMS.replace("x * 2", "x * 3"))
    feedline("publish", numbers, variant(numbers, "params: {n: 6}", "params: {n: 1}"), "--set", "n=2")
    assert np.array_equal(list(fl.connect(address).dataset("numbers")), [[0, 3]])
    assert "Pipelines: numbers, other" in feedline("status").stdout
    assert "both named 'numbers'" in refused("publish", numbers, numbers)
    feedline("stop")
    refused("status")


def test_serve_in_the_foreground_runs_no_user_code(numbers, address):
    with running("serve", numbers, "--workers", 1, "--address", address, stdout=subprocess.PIPE) as process:
        imported, published, serving = (process.stdout.readline() for _ in range(3))
        assert int(imported.split()[-1]) != process.pid
        assert published == "Published numbers\n"
        assert serving.startswith(f"Serving at {address}")
        assert len(list(fl.connect(address).dataset("numbers"))) == 3
        process.send_signal(signal.SIGINT)
        assert process.wait(10) in (0, 130)


@pytest.mark.parametrize("mode", [[], ["--detach"]], ids=["foreground", "detached"])
def test_serving_a_wrong_file_leaves_no_daemon(numbers, address, mode):
    wrong = variant(numbers, "double", "duble")
    assert "Did you mean 'double'?" in refused("serve", wrong, "--workers", 1, "--address", address, *mode)
    with pytest.raises(fl.DaemonError):
        fl.connect(address, start=False).status()


def test_peek_draws_a_contact_sheet(tmp_path, daemon):
    for colour in "red", "blue":
        (tmp_path / "train" / colour).mkdir(parents=True)
        Image.new("RGB", (20, 20), colour).save(tmp_path / "train" / colour / "0.png")
    (tmp_path / "p.yaml").write_text("pipeline:\n- read_image_folder: train\n- batch: 2")
    assert "Saved 2 images" in feedline("peek", tmp_path / "p.yaml", "--save", tmp_path / "out.png").stdout
    with Image.open(tmp_path / "out.png") as sheet:
        assert (sheet.getpixel((100, 100)), sheet.getpixel((300, 100))) == ((0, 0, 255), (255, 0, 0))


@pytest.mark.parametrize(
    ("element", "images"),
    [
        (np.zeros((9, 9, 3), np.uint8), 1),
        (np.full((5, 3, 9, 9), np.nan, np.float32), 5),
        ((np.ones((3, 9, 9), np.uint8), np.arange(3)), 3),
        ({"image": np.ones((9, 9, 1)), "label": 7, "note": b"text"}, 1),
    ],
)
def test_a_sheet_takes_any_layout(tmp_path, element, images):
    assert save_sheet([element], ["猫"], str(tmp_path / "out.png")) == images


def test_a_sheet_that_cannot_be_made_says_why(tmp_path):
    with pytest.raises(fl.FeedlineError, match="found no images: the first element is 3"):
        save_sheet([np.int64(3)], None, str(tmp_path / "out.png"))
    with pytest.raises(fl.FeedlineError, match="cannot save"):
        save_sheet([np.ones((4, 4))], None, str(tmp_path / "absent/out.png"))


def test_any_element_can_be_shown():
    element = {"x": np.array([np.nan, 1.5]), "y": (b"\xff", np.str_("é"), None), 3: Path("a")}
    assert to_json(element) == {
        "x": ["nan", 1.5],
        "y": [{"base64": "/w=="}, "é", None],
        "3": "PosixPath('a')",
    }
    assert summary(element) == "{'x': float64[2] [nan, 1.5], 'y': (b'\\xff', 'é', None), 3: PosixPath('a')}"


def test_sizes():
    assert [parse_size(text) for text in ("4GiB", "4g", "4 Gi")] == [4 << 30] * 3
    assert [parse_size(text) for text in ("1.5MB", "512", "-1", "4 lots")] == [1_500_000, 512, None, None]
    assert format_size(3 << 19) == "1.5 MiB"


def test_cache_lists_caches_and_prunes_those_that_no_job_reads(debug, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    (tmp_path / "lines.txt").write_text("a\nb\n")
    assert len(fl.read_text(tmp_path / "lines.txt")) == 2
    read, left = (fl.Dataset.range(n).cache(tmp_path / "caches") for n in (5, 6))
    assert [len(list(read)), len(list(left))] == [5, 6]
    del left
    gc.collect()

    def listed():
        entries = json.loads(feedline("cache", "--json").stdout)
        assert all(entry["bytes"] and entry["last_use"] for entry in entries)
        return sorted((entry["kind"], entry["in_use"]) for entry in entries)

    assert "Freed 0 B" in feedline("cache", "--prune", "--older-than", "1").stdout
    assert listed() == [("cache", False), ("cache", True), ("indexes", False)]
    assert "which is in use" in feedline("cache", "--prune").stdout
    assert listed() == [("cache", True)]
    assert "in use" in feedline("cache", tmp_path / "caches").stdout
    assert "no caches there" in feedline("cache", tmp_path).stdout
    assert "cahces is not a folder" in refused("cache", tmp_path / "cahces", "--prune")
    assert list(read) == list(range(5))


def test_peek_lists_the_origins_of_a_step(daemon, tmp_path):
    (tmp_path / "lines.txt").write_text("a\nb\nc\nd\n")
    (file := tmp_path / "lines.yaml").write_text("pipeline: [read_text: lines.txt, batch: 2]")
    printed = feedline("peek", file, "--step", "1", "--origins").stdout.splitlines()
    assert len(printed) == 2 and "lines.txt" in printed[0] and "line 3" in printed[0]
