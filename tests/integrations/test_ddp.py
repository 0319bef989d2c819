"""The example of DistributedDataParallel, under torchrun."""

import re
import socket

from support.examples import EXAMPLES, output, python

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


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    where = ("--master-addr", "127.0.0.1", "--master-port", port, "--local-addr", "127.0.0.1")
    return python(
        "-m", "torch.distributed.run", "--nproc-per-node", 2, *where, *arguments, GLOO_SOCKET_IFNAME="lo"
    )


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
