"""One image in a recipe. Crops, flips, a resize and lookup tables are recorded, and later applied in one pass."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from feedline.vision.decoders import Pixels
from feedline.vision.exif import ORIENTATIONS
from feedline.vision.picture import Decoded, Picture
from feedline.vision.resampling import Span, plan_resample

LEVELS = np.arange(256, dtype=np.uint8)


class Frame:
    """A box of a picture, resampled to a size, flipped, perhaps transposed, and then looked up in a table.

    The box, the size and the flips count along the picture's stored axes, so EXIF orientation costs nothing.
    """

    def __init__(self, picture: Picture) -> None:
        self._reset(picture)
        #: The output level for each input level: one row for all channels, or one for each.
        self.table: Pixels | None = None

    def _reset(self, picture: Picture) -> None:
        self._picture, self._size = picture, [picture.height, picture.width]
        self._box = [Span(0, picture.height), Span(0, picture.width)]
        *self._flips, self._transposed = ORIENTATIONS[picture.orientation]
        self._interpolation: str | None = None  # This is None unless a resize is pending.

    @property
    def size(self) -> tuple[int, int]:
        return self._size[self._transposed], self._size[not self._transposed]

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        for axis, (start, count) in enumerate([(top, height), (left, width)]):
            axis ^= self._transposed
            box, size = self._box[axis], self._size[axis]
            if self._flips[axis]:
                start = size - start - count
            step = box.length / size
            self._box[axis] = Span(box.start + start * step, count * step)
            self._size[axis] = count

    def resize(self, size: tuple[int, int], interpolation: str) -> None:
        if size != self.size:
            # A pending resize or table must be applied first, since the order changes the result.
            if self._interpolation or self.table is not None:
                self.pixels()
            self._size, self._interpolation = list(size[::-1] if self._transposed else size), interpolation

    def flip(self, axis: int) -> None:
        self._flips[axis ^ self._transposed] ^= True

    def look_up(self, table: Pixels) -> None:
        """Apply a table of 256 levels, or one for each channel, after any that is pending."""
        table = np.atleast_2d(table)
        if self.table is not None:
            earlier, later = np.broadcast_arrays(self.table, table)
            table = np.take_along_axis(later, earlier, 1)
        self.table = table

    def before_table(self) -> NDArray[Any]:
        """Return the pixels with all but the table applied. They may be a view of the caller's array."""
        image = self.renderer()()
        self.set_rendered(image)
        return image

    def renderer(self) -> Callable[[], NDArray[Any]]:
        """Return a function that decodes the picture and applies the pending geometry."""
        if self._interpolation:
            rows, columns = self._box
            size = self._size[0], self._size[1]
            make = plan_resample(self._picture, rows, columns, size, self._flips, self._interpolation)
        else:
            make = self._cut
        return (lambda: np.ascontiguousarray(make().swapaxes(0, 1))) if self._transposed else make

    def _cut(self) -> NDArray[Any]:
        rows, columns = (slice(round(at), round(at + length)) for at, length in self._box)
        return _flipped(self._picture.pixels(rows, columns), *self._flips)

    def set_rendered(self, image: NDArray[Any]) -> None:
        """Go on from what the `renderer` gave. The table is still pending."""
        self._reset(Decoded(image))

    def pixels(self) -> NDArray[Any]:
        image = self.before_table()
        if self.table is not None:
            table = self.table[0] if len(self.table) == 1 else np.ascontiguousarray(self.table.T)[None]
            image = cv2.LUT(require_colours(image), table)
            self.replace(image)
        return image

    def replace(self, image: NDArray[Any]) -> None:
        self._reset(Decoded(image))
        self.table = None


def _flipped(image: NDArray[Any], rows: bool, columns: bool) -> NDArray[Any]:
    # numpy is slow to reverse groups of three bytes.
    if columns and image.dtype == np.uint8 and image.shape[2:] == (3,):
        return cv2.flip(image, -1 if rows else 1)
    return image[:: -1 if rows else 1, :: -1 if columns else 1]


def require_colours(image: NDArray[Any]) -> Pixels:
    if image.dtype != np.uint8 or image.shape[2:] not in ((), (3,)):
        raise ValueError(
            f"Changing or normalizing colours needs uint8 in RGB or grey, and the image is {image.dtype} of shape "
            f"{image.shape}. Decode it with mode='RGB' or 'L'."
        )
    return image
