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

    def pixels(self, rows: int, shrink: float = 1.0) -> tuple[Pixels, int]:
        """Return at least the top `rows` rows in RGB, and the factor (up to `shrink`) they shrank by."""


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

    def pixels(self, rows: int, shrink: float = 1.0) -> tuple[Pixels, int]:
        return self.rgb, 1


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
