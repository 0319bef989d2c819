"""A tiny trainer: fit a linear classifier to the daemon's "photos" pipeline, printing a JSON line a step."""

import argparse
import json

import numpy as np

import feedline as fl

COLOURS = 4**3


def colour_histograms(images: np.ndarray) -> np.ndarray:
    levels = images[:, ::8, ::8] // 64
    colours = (levels @ np.array([16, 4, 1])).reshape(len(images), -1)
    return np.sqrt([np.bincount(row, minlength=COLOURS) / len(row) for row in colours])


def train_step(weights: np.ndarray, features: np.ndarray, labels: np.ndarray) -> float:
    """Take one step of softmax regression, and return the loss."""
    scores = features @ weights
    chances = np.exp(scores - scores.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    right = np.arange(len(labels)), labels
    loss = -np.log(chances[right]).mean()
    chances[right] -= 1
    weights -= 4 * features.T @ chances / len(labels)
    return float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps

    photos = fl.connect().dataset("photos")
    weights = np.zeros((COLOURS, len(photos.class_names)))
    for images, labels in photos.repeat().take(steps):
        loss = train_step(weights, colour_histograms(images), labels)
        print(json.dumps({"images": len(images), "loss": loss}), flush=True)


if __name__ == "__main__":
    main()
