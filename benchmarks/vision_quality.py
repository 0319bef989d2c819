"""Compare the image operators with Pillow's antialiased resize: in pixels, and by a pretrained classifier's choices.

It needs torch and transformers, and downloads microsoft/resnet-50.
"""

import io
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

import feedline as fl
from sample_photos import photos_in_environment
from workloads import SIDE, photo_paths

MODEL = "microsoft/resnet-50"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHORT_SIDE = 256
MOST_PHOTOS = 1000


def opened(jpeg: bytes) -> Image.Image:
    return Image.open(io.BytesIO(jpeg)).convert("RGB")


def resized(jpeg: bytes, side: int) -> np.ndarray:
    return np.asarray(opened(jpeg).resize((side, side), Image.Resampling.BILINEAR))


def centre(jpeg: bytes) -> np.ndarray:
    image = opened(jpeg)
    width, height = (side * SHORT_SIDE // min(image.size) for side in image.size)
    left, top = round((width - SIDE) / 2), round((height - SIDE) / 2)
    scaled = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(scaled.crop((left, top, left + SIDE, top + SIDE)))


def random_crop(jpeg: bytes) -> np.ndarray:
    return fl.vision.random_resized_crop(SIDE)(jpeg, np.random.default_rng(len(jpeg)))


def random_crop_by_pillow(jpeg: bytes) -> np.ndarray:
    """The same box, with Pillow in place of the resampler."""

    def resample(picture, rows, columns, size, flips, interpolation):
        box = columns.start, rows.start, columns.start + columns.length, rows.start + rows.length
        return lambda: np.asarray(opened(jpeg).resize(size[::-1], Image.Resampling.BILINEAR, box))

    with patch("feedline.vision.frame.plan_resample", resample):
        return random_crop(jpeg)


def classes(model: torch.nn.Module, images: list[np.ndarray]) -> np.ndarray:
    pixels = torch.from_numpy(fl.vision.normalize(MEAN, STD, "CHW")(np.stack(images)))
    with torch.inference_mode():
        return torch.cat([model(pixel_values=batch).logits.argmax(1) for batch in pixels.split(16)]).numpy()


def main() -> None:
    with photos_in_environment():
        jpegs = [Path(path).read_bytes() for path in dict.fromkeys(photo_paths(MOST_PHOTOS))]
    cropping = f"center_crop({SIDE}, resize={SHORT_SIDE})"
    cases = {
        f"random_resized_crop({SIDE})": (random_crop, random_crop_by_pillow),
        cropping: (fl.vision.center_crop(SIDE, resize=SHORT_SIDE), centre),
        f"resize({SIDE})": (fl.vision.resize(SIDE), lambda jpeg: resized(jpeg, SIDE)),
        "resize(64)": (fl.vision.resize(64), lambda jpeg: resized(jpeg, 64)),
    }
    results = {name: [list(map(fn, jpegs)) for fn in pair] for name, pair in cases.items()}
    for name, (ours, pillows) in results.items():
        errors = np.abs(np.stack(ours).astype(np.int16) - np.stack(pillows)).mean((1, 2, 3))
        print(f"{name}: mean absolute difference {errors.mean():.1f}; {errors.max():.1f} on the worst image")
    model = AutoModelForImageClassification.from_pretrained(MODEL).eval()
    for name in list(results)[:2]:
        ours, pillows = (classes(model, images) for images in results[name])
        print(f"{name}: {MODEL} picks the same class for {np.sum(ours == pillows)} of {len(jpegs)}")


if __name__ == "__main__":
    main()
