"""A picture: an image whose size is known, and whose pixels are decoded only as far as they are wanted."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[np.uint8]

#: The largest image that is decoded. A small file can claim any size, so this is checked on its header.
MAX_PIXELS = 150_000_000


class Picture(Protocol):
    @property
    def height(self) -> int: ...

    @property
    def width(self) -> int: ...

    def reduction(self, most: float) -> int:
        """Return the largest factor, up to `most`, by which the picture can shrink as it is decoded."""

    def pixels(self, rows: slice, columns: slice, factor: int = 1) -> Pixels:
        """Shrink by a `factor` from `reduction`, rounding the size up, and return a box of that in RGB."""


@dataclass(frozen=True, slots=True)
class Decoded:
    """A picture that is already in memory."""

    rgb: Pixels

    @property
    def height(self) -> int:
        return int(self.rgb.shape[0])

    @property
    def width(self) -> int:
        return int(self.rgb.shape[1])

    def reduction(self, most: float) -> int:
        return 1

    def pixels(self, rows: slice, columns: slice, factor: int = 1) -> Pixels:
        return self.rgb[rows, columns]


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise too_large(f"{width} x {height} pixels")


def too_large(seen: str) -> ValueError:
    return ValueError(
        f"The image is too large ({seen}): the limit is {MAX_PIXELS:,} pixels. "
        "Shrink the file, or decode it with a function of your own."
    )


def damaged(seen: object) -> ValueError:
    return ValueError(f"The image is cut short or damaged ({seen}). Replace or remove the file.")
