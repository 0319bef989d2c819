"""Image functions for pipelines. Each takes encoded bytes or an array, and gives H x W x 3 uint8 RGB."""

from feedline.extras import require

require("vision", "cv2", "PIL", "simplejpeg")

from feedline.vision.operators import (  # noqa: E402
    center_crop,
    decode,
    normalize,
    random_resized_crop,
    resize,
)
from feedline.vision.picture import MAX_PIXELS  # noqa: E402

__all__ = ["MAX_PIXELS", "center_crop", "decode", "normalize", "random_resized_crop", "resize"]
