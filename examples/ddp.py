"""Train on two ranks over a filtered stream with corrupt records. Stop it at any time, and run it again to resume.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ddp.py --checkpoint ddp.pt
"""

import argparse
import hashlib
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import feedline as fl

FEATURES = 8
GLOBAL_BATCH = 24
SAVE_EVERY = 10


def fetch(number: int) -> bytes:
    """Make up a record. One in 17 is cut short."""
    record = np.random.default_rng(number).standard_normal(FEATURES, np.float32).tobytes()
    return record if number % 17 else record[:5]


def decode(record: bytes) -> tuple[np.ndarray, int]:
    features = np.frombuffer(record, np.float32).copy()
    return features, int(features.sum() > 0)


def add_noise(features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return features + 0.1 * rng.standard_normal(FEATURES, np.float32)


def make_dataset(group: dist.ProcessGroup) -> fl.Dataset:
    """`group` is the data-parallel group: all ranks, unless tensor or pipeline parallelism divides the model."""
    return (
        fl.Dataset.range(1000)
        .shuffle(seed=0)
        .map(fetch)
        .map(decode)
        .ignore_errors()
        .filter(lambda features, label: abs(features[0]) < 1.5)
        .distribute(group=group)  # after all that drops records, so that the ranks take equal steps
        .random_map(add_noise, component=0)
        .batch(GLOBAL_BATCH // dist.get_world_size(group))
    )


def save(checkpoint: dict, path: Path) -> None:
    """Replace the file in one step, so that a kill never leaves half of one."""
    draft = path.with_name(path.name + ".draft")
    torch.save(checkpoint, draft)
    os.replace(draft, path)


def report(text: str) -> None:
    print(f"rank {dist.get_rank()}: {text}\n", end="", flush=True)  # one write, so that lines do not mix


def train(path: Path, epochs: int) -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    step, state = 0, None
    if path.exists():
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        step, state = checkpoint["step"], checkpoint["data"]
        report(f"resuming after step {step}")

    parallel, dataset = DistributedDataParallel(model), make_dataset(dist.group.WORLD)
    batches = dataset.iterator(state=state) if state else iter(dataset)
    while True:
        for features, labels in batches:
            scores = parallel(torch.from_numpy(features))
            loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(labels))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0 and dist.get_rank() == 0:  # one rank's state restores all ranks
                trained = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save(trained | {"step": step, "data": batches.state_dict()}, path)
                report(f"saved step {step}, with loss {loss.item():.3f}")
        if batches.epoch + 1 >= epochs:
            break
        batches = iter(dataset)  # the next epoch, also after a resume

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    report(f"{step} steps, weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default="ddp.pt")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.checkpoint, arguments.epochs)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
