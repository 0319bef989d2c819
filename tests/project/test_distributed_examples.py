"""The examples that feed several trainers, run as their docstrings say."""

import json
import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"
# Runs a script, in which rank 1 is killed in the second epoch, between two checkpoints.
KILLER = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)

def die(*_):
    if next(steps) == 47 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)

register_optimizer_step_post_hook(die)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def python(*arguments, **variables):
    """At a time-out this ends the process gently, so that torchrun ends its ranks."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | variables, text=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=90)
        finally:
            process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def output(finished):
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    where = ("--master-addr", "127.0.0.1", "--master-port", port, "--local-addr", "127.0.0.1")
    return python(
        "-m", "torch.distributed.run", "--nproc-per-node", 2, *where, *arguments, GLOO_SOCKET_IFNAME="lo"
    )


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
@pytest.mark.timeout(240)
def test_ddp_ends_and_reaches_the_same_weights_after_a_kill(daemon, tmp_path):
    def results(text):
        return re.findall(r"(\d+) steps, weights (\w+)", text)

    example, killer = EXAMPLES / "ddp.py", tmp_path / "killer.py"
    first, second = results(output(torchrun(example, "--checkpoint", tmp_path / "whole.pt")))
    assert first == second

    killer.write_text(KILLER)
    killed = torchrun(killer, example, "--checkpoint", tmp_path / "cut.pt")
    assert killed.returncode and not results(killed.stdout)
    resumed = output(torchrun(example, "--checkpoint", tmp_path / "cut.pt"))
    assert resumed.count("resuming after step 40") == 2
    assert results(resumed) == [first, first]


def test_sweep(daemon, tmp_path):
    for colour in ("red", "blue"):
        (tmp_path / colour).mkdir()
        for n in range(40):
            Image.new("RGB", (80 + n, 80), colour).save(tmp_path / colour / f"{n}.jpg")
    trials = list(map(json.loads, output(python(EXAMPLES / "sweep.py", tmp_path)).splitlines()))
    assert [(trial["batch_size"], trial["images"]) for trial in trials] == [(n, 240) for n in (8, 16, 32, 64)]
    assert all(trial["loss"] < np.log(2) / 2 for trial in trials)


def test_language_model(daemon):
    pytest.importorskip("tokenizers")
    fetched = python(
        "-c", "from tokenizers import Tokenizer; Tokenizer.from_pretrained('distilbert/distilgpt2')"
    )
    if fetched.returncode:
        pytest.skip(f"cannot fetch distilbert/distilgpt2: {fetched.stderr[-300:]}")
    steps = list(map(json.loads, output(python(EXAMPLES / "language_model.py")).splitlines()))
    assert [step["shape"] for step in steps] == [[4, 128]] * 20

    before, after = ("".join(step["text"] for step in half) for half in (steps[:10], steps[10:]))
    assert before.count("Story") > 4 * before.count("def") and after.count("def") > 2 * after.count("Story")
    *documents, _ = (before + after).split("<|endoftext|>")
    assert len(set(documents)) == len(documents)
    whole = (
        r"Story (\d+): the ferry left at dawn with \1 crates of pears\.|def add_(\d+)\(x\): return x \+ \2"
    )
    assert all(re.fullmatch(whole, document) for document in documents)
