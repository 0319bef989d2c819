"""Two CPU ranks over loopback: how a test starts them, what they train on, and what they must have seen."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch

import feedline as fl
import feedline_server

SAMPLES, BATCH, EPOCHS, RANKS = 16, 2, 3, 2
STEPS = SAMPLES // BATCH // RANKS  # in an epoch
FEEDLINE = tuple(os.path.dirname(package.__file__) for package in (fl, feedline_server))


def launch(script, folder, daemon):
    """Run a script as each rank, and return what each reported."""
    settings = {
        "FEEDLINE_ADDRESS": daemon.address,
        "WORLD_SIZE": str(RANKS),
        "LOCAL_WORLD_SIZE": str(RANKS),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",  # frameworks want one, but the ranks meet through a file
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder),
    }
    ranks = []
    try:
        for rank in map(str, range(RANKS)):
            with open(folder / f"{rank}.log", "w") as log:
                environment = os.environ | settings | {"RANK": rank, "LOCAL_RANK": rank}
                command = [sys.executable, Path(__file__).with_name(script)]
                ranks.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
        codes = [process.wait(110) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    assert codes == [0] * RANKS, "\n".join(path.read_text()[-4000:] for path in folder.glob("*.log"))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


def as_rank(train):
    rank, meeting = int(os.environ["RANK"]), Path("meeting").absolute().as_uri()
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=RANKS)
    Path(f"{rank}.json").write_text(json.dumps(train()))
    torch.distributed.barrier()


def samples():
    class Samples:
        def __len__(self):
            return SAMPLES

        def __getitem__(self, index):
            by_feedline = any(frame.filename.startswith(FEEDLINE) for frame in traceback.extract_stack())
            return {"x": torch.tensor([index / SAMPLES]), "index": index, "by_feedline": by_feedline}

    return Samples()


def make_loader(kind):
    if kind == "loader":
        return fl.torch.DataLoader(samples(), BATCH, shuffle=True)
    return fl.Dataset.from_sequence(samples()).shuffle(seed=0).distribute().batch(BATCH).to_torch()


def step_record(epoch, index, by_feedline):
    return {"epoch": epoch, "samples": index.tolist(), "by_feedline": bool(by_feedline.all())}


def check_whole(runs):
    """`runs` has each rank's steps."""
    orders = set()
    for epoch in range(EPOCHS):
        seen = [n for steps in runs for step in steps if step["epoch"] == epoch for n in step["samples"]]
        assert sorted(seen) == list(range(SAMPLES))
        orders.add(tuple(seen))
    assert len(orders) == EPOCHS
    assert all(step["by_feedline"] for steps in runs for step in steps)
