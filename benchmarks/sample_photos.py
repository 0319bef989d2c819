"""Write a small image folder from the photographs inside scikit-image: sample_photos.py FOLDER."""

import os
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from PIL import Image

# Only files that are in the wheel: skimage.data's functions download some of the others.
CLASSES = {
    "astronaut": "astronaut.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "galaxies": "hubble_deep_field.jpg",
    "motorcycle": "motorcycle_left.png",
    "retina": "retina.jpg",
    "rocket": "rocket.jpg",
    "tissue": "ihc.png",
}
VIEWS = 32


def write_photos(folder: Path) -> None:
    """Save several views of each photograph, as JPEGs about the size of ImageNet's."""
    rng = random.Random(0)
    for name, file in CLASSES.items():
        with files("skimage").joinpath("data", file).open("rb") as stream:
            photo = Image.open(stream).convert("RGB")
        photo.thumbnail((640, 640))
        (folder / name).mkdir(parents=True, exist_ok=True)
        for view in range(VIEWS):
            width, height = (round(side * rng.uniform(0.75, 1)) for side in photo.size)
            left, top = rng.randint(0, photo.width - width), rng.randint(0, photo.height - height)
            crop = photo.crop((left, top, left + width, top + height))
            crop.save(folder / name / f"{view:02}.jpg", quality=95)


@contextmanager
def photos_in_environment() -> Iterator[None]:
    """Point PHOTOS at a temporary folder of the samples, unless it is set."""
    if os.environ.get("PHOTOS"):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="feedline-photos-") as folder:
        write_photos(Path(folder))
        os.environ["PHOTOS"] = folder
        try:
            yield
        finally:
            del os.environ["PHOTOS"]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_photos(Path(sys.argv[1]))
