"""The work that every loader does in a speed comparison. README.md describes each workload."""

import io
import os
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

CORES = len(os.sched_getaffinity(0))
SIDE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SAMPLE_RATE = 16_000
_IMAGE, _MASK = np.ones((3, SIDE, SIDE), np.uint8), np.ones((SIDE, SIDE), np.bool_)
_SOUND = np.ones(10 * SAMPLE_RATE, np.float32)
_FRAME = np.ones((3, SIDE, SIDE), np.float32)


def crop_box(width: int, height: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom): 8-100% of the area, aspect 3/4 to 4/3."""
    for _ in range(10):
        area = width * height * rng.uniform(0.08, 1.0)
        aspect = np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3)))
        w, h = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
        if 0 < w <= width and 0 < h <= height:
            left, top = int(rng.integers(width - w + 1)), int(rng.integers(height - h + 1))
            return left, top, left + w, top + h
    return 0, 0, width, height


def augment(jpeg: bytes, rng: np.random.Generator) -> np.ndarray:
    """Decode, crop at random, resize and flip, as an ImageNet training script does with Pillow."""
    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    image = image.crop(crop_box(*image.size, rng)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    if rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(image)


def photo(path: str) -> np.ndarray:
    return augment(Path(path).read_bytes(), np.random.default_rng())


def frame(index: int) -> np.ndarray:
    """Return 602 kB at no cost, so that only moving it is measured."""
    return _FRAME


def labelled(index: int) -> dict[str, object]:
    """Return about 200 kB in arrays of several kinds, at almost no cost."""
    boxes = np.full((8, 4), index, np.float32)
    return {"image": _IMAGE, "mask": _MASK, "boxes": boxes, "id": index, "name": f"sample {index}"}


def caption(index: int) -> str:
    return f"A photograph of number {index}, " + "seen from a little further away, " * (index % 7)


def clip(index: int) -> np.ndarray:
    """Return one to ten seconds of sound at no cost."""
    return _SOUND[: SAMPLE_RATE + index * 7919 % (9 * SAMPLE_RATE)]


def table(rows: int = 1_000_000) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).random((rows, 32), np.float32), np.arange(rows)


def tiny(index: int) -> int:
    return index * 2 + 1


def fetch(index: int) -> int:
    """Wait 20 ms, as a read from an object store does."""
    time.sleep(0.02)
    return index


def write_corpus(path: Path, lines: int = 200_000) -> None:
    rng = np.random.default_rng(0)
    words = np.array([f"w{n}" for n in range(20_000)])
    with path.open("w") as out:
        for length in rng.integers(1, 120, lines):
            print(*words[rng.integers(len(words), size=length)], file=out)


def long_enough(line: str) -> bool:
    return len(line) > 100


def tokenize(line: str) -> np.ndarray:
    return np.array([zlib.crc32(word) % 50_000 for word in line.encode().split()], np.int32)


def photo_paths(count: int = 20_000) -> list[str]:
    folder = Path(os.environ["PHOTOS"]).expanduser().absolute()
    paths = sorted(str(path) for path in folder.rglob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"There are no JPEG files under {folder}. Set PHOTOS to a folder that has some.")
    return [paths[n % len(paths)] for n in range(count)]


def corpus() -> str:
    path = Path(tempfile.gettempdir(), f"feedline-corpus-{os.getuid()}.txt")
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        write_corpus(partial)
        partial.rename(path)
    return str(path)


def pad(rows: list[np.ndarray]) -> np.ndarray:
    batch = np.zeros((len(rows), max(map(len, rows))), rows[0].dtype)
    for out, row in zip(batch, rows, strict=True):
        out[: len(row)] = row
    return batch


def torchvision_recipe():
    """Return the training recipe of torchvision's ImageNet reference."""
    from torchvision.transforms import v2

    return _to_floats(
        [
            v2.RandomResizedCrop(SIDE),
            v2.RandomHorizontalFlip(),
            v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR),
        ],
        [v2.RandomErasing(0.1)],
    )


def torchvision_validation():
    from torchvision.transforms import v2

    return _to_floats([v2.Resize(256), v2.CenterCrop(SIDE)], [])


def _to_floats(before, after):
    import torch
    from torchvision.transforms import v2

    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return v2.Compose([*before, *floats, *after])
