"""Try four settings in four processes, which share the pipeline in sweep.yaml. Each prints a JSON line.

python examples/sweep.py path/to/images
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from train import COLOURS, colour_histograms, train_step

import feedline as fl

BATCH_SIZES = (8, 16, 32, 64)


def trial(root: Path, epochs: int, batch_size: int) -> dict[str, float]:
    pipeline = Path(__file__).with_name("sweep.yaml")
    photos = fl.from_yaml(pipeline, root=str(root), trainers=len(BATCH_SIZES), batch_size=batch_size)
    weights, seen = np.zeros((COLOURS, len(photos.class_names))), 0
    for _ in range(epochs):
        losses = []
        for images, labels in photos:
            losses.append(train_step(weights, colour_histograms(images), labels))
            seen += len(images)
    return {"batch_size": batch_size, "images": seen, "loss": float(np.mean(losses))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a folder with a sub-folder of images for each class")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(len(BATCH_SIZES), multiprocessing.get_context("spawn")) as pool:
        trials = [pool.submit(trial, arguments.root.resolve(), arguments.epochs, n) for n in BATCH_SIZES]
        for each in trials:
            print(json.dumps(each.result()))


if __name__ == "__main__":
    main()
