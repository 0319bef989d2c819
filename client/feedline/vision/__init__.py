"""Image functions for pipelines. Each takes encoded bytes or an array, and gives H x W x 3 uint8 RGB."""

from feedline.checks import require

require("vision", "cv2", "PIL", "simplejpeg")

from feedline.vision.operators import center_crop, decode, normalize, random_resized_crop, resize
from feedline.vision.pillow import MAX_PIXELS

__all__ = ["MAX_PIXELS", "center_crop", "decode", "normalize", "random_resized_crop", "resize"]
