"""Train one small network on Fashion-MNIST with torchvision's recipe and with Feedline's, and compare accuracies.

It needs torchvision, and the data set's four files (Zalando Research, MIT licence). Debian's dataset-fashion-mnist
package has them.
"""

import argparse
import gzip
import io
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

import feedline as fl

SIDE, STORED_SIDE, BATCH = 24, 56, 64
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.3] * 3, [0.35] * 3)]
CROPS = [v2.RandomResizedCrop(SIDE, scale=(0.6, 1.0)), v2.RandomHorizontalFlip()]
TRAINING = v2.Compose([*CROPS, v2.TrivialAugmentWide(), *FLOATS, v2.RandomErasing(0.1)])
VALIDATION = v2.Compose([v2.Resize(SIDE + 2), v2.CenterCrop(SIDE), *FLOATS])


def jpegs(folder: Path, part: str, count: int) -> list[tuple[bytes, int]]:
    """Store the images enlarged, so that the recipes decode and shrink them as they would photographs."""
    images, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    samples = []
    for pixels, label in zip(images.reshape(-1, 28, 28)[:count], labels.tolist(), strict=False):
        Image.fromarray(pixels).convert("RGB").resize((STORED_SIDE,) * 2).save(file := io.BytesIO(), "JPEG")
        samples.append((file.getvalue(), label))
    return samples


def batches(samples: list[tuple[bytes, int]], transform: v2.Compose, native: bool, seed: int) -> fl.Dataset:
    dataset = fl.Dataset.from_sequence(samples).shuffle(seed=seed)
    if native:
        return dataset.random_map(fl.vision.from_torchvision(transform), component=0).batch(BATCH)
    return dataset.map(lambda jpeg: transform(Image.open(io.BytesIO(jpeg))).numpy(), component=0).batch(BATCH)


def accuracy(training: fl.Dataset, validation: fl.Dataset, epochs: int, seed: int) -> float:
    torch.manual_seed(seed)
    layers = [
        layer
        for inputs, outputs in ((3, 16), (16, 32), (32, 64))
        for layer in (nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * (SIDE // 8) ** 2, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * len(training))
    for _ in range(epochs):
        for images, labels in training.to_torch():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.inference_mode():
        return float(torch.cat([model(x).argmax(1) == y for x, y in validation.to_torch()]).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    training, validation = jpegs(args.folder, "train", args.images), jpegs(args.folder, "t10k", 10_000)
    for name, native in (("torchvision", False), ("Feedline", True)):
        results = [
            accuracy(
                batches(training, TRAINING, native, seed),
                batches(validation, VALIDATION, native, 0),
                args.epochs,
                seed,
            )
            for seed in range(args.seeds)
        ]
        print(f"{name}: {mean(results):.2%} right, with a deviation of {stdev(results):.2%} between seeds")


if __name__ == "__main__":
    main()
