"""Image functions for pipelines. Each takes encoded bytes, an array, a clip, or a dict of an image and its targets."""

from feedline.checks import require

require("vision", "cv2", "PIL", "simplejpeg", "tifffile")

from feedline.vision.colour import color_jitter, gaussian_blur, grayscale, solarize
from feedline.vision.decoders import MAX_PIXELS
from feedline.vision.finishing import normalize, random_erasing
from feedline.vision.geometry import (
    center_crop,
    decode,
    horizontal_flip,
    random_crop,
    random_resized_crop,
    resize,
    vertical_flip,
)
from feedline.vision.mixing import cutmix, mixup, mixup_or_cutmix
from feedline.vision.policies import rand_augment, trivial_augment
from feedline.vision.recipes import compose, views
from feedline.vision.torchvision_recipes import from_torchvision

__all__ = [
    "MAX_PIXELS",
    "center_crop",
    "color_jitter",
    "compose",
    "cutmix",
    "decode",
    "from_torchvision",
    "gaussian_blur",
    "grayscale",
    "horizontal_flip",
    "mixup",
    "mixup_or_cutmix",
    "normalize",
    "rand_augment",
    "random_crop",
    "random_erasing",
    "random_resized_crop",
    "resize",
    "solarize",
    "trivial_augment",
    "vertical_flip",
    "views",
]
