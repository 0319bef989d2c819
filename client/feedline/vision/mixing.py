"""MixUp and CutMix. Each pairs every image of a batch with the one before it, as torchvision does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from feedline.vision.arguments import Arguments
from feedline.vision.base import Generator, happens
from feedline.vision.finishing import channels_last

_MOST_CLASSES = 1 << 24
_MOST_ALPHA = 1000


@dataclass(frozen=True)
class Mix:
    classes: int
    mixup_alpha: float
    cutmix_alpha: float
    cutmix_share: float  # The chance that a batch gets CutMix in place of MixUp.

    def __call__(self, *arguments: Any) -> Any:
        *parts, rng = arguments
        is_dict = len(parts) == 1 and isinstance(parts[0], Mapping) and {"image", "label"} <= parts[0].keys()
        if not hasattr(rng, "beta") or not (is_dict or len(parts) == 2):
            raise TypeError(
                "mixup and cutmix take a batch of (images, labels), or a dict with 'image' and 'label'. "
                "Use them with random_map after batch, with no component=."
            )
        images, labels = map(np.asarray, (parts[0]["image"], parts[0]["label"]) if is_dict else parts)
        if images.ndim not in (4, 5) or images.dtype.kind not in "fu" or len(labels) != len(images):
            raise ValueError(
                f"A batch must have images of one size and a label for each, but its shapes are {images.shape} and "
                f"{labels.shape}. Put mixup and cutmix after batch."
            )
        images, kept = self._cut(images, rng) if happens(self.cutmix_share, rng) else self._blend(images, rng)
        labels = self._one_hot(labels)
        labels = np.float32(kept) * labels + np.float32(1 - kept) * np.roll(labels, 1, axis=0)
        return {**parts[0], "image": images, "label": labels} if is_dict else (images, labels)

    def _blend(self, images: NDArray[Any], rng: Generator) -> tuple[NDArray[Any], float]:
        kept = float(rng.beta(self.mixup_alpha, self.mixup_alpha))
        rows = images.reshape(len(images), 1, -1)
        mixed = np.empty(rows.shape, rows.dtype)
        for row, out in enumerate(mixed):
            if images.dtype in (np.uint8, np.float32):
                cv2.addWeighted(rows[row], kept, rows[row - 1], 1 - kept, 0, out)
            else:
                out[...] = rows[row] * kept + rows[row - 1] * (1 - kept)
        return mixed.reshape(images.shape), kept

    def _cut(self, images: NDArray[Any], rng: Generator) -> tuple[NDArray[Any], float]:
        reach = math.sqrt(1 - rng.beta(self.cutmix_alpha, self.cutmix_alpha)) / 2
        mixed = images.copy()
        view = channels_last(mixed)
        sides = view.shape[-3:-1]
        middles = [(int(rng.integers(side)), int(reach * side)) for side in sides]
        rows, columns = (slice(max(0, middle - half), middle + half) for middle, half in middles)
        box = view[..., rows, columns, :]
        box[...] = np.roll(box, 1, axis=0)
        return mixed, 1 - math.prod(box.shape[-3:-1]) / math.prod(sides)

    def _one_hot(self, labels: NDArray[Any]) -> NDArray[np.float32]:
        if labels.shape[1:] == (self.classes,):
            return labels.astype(np.float32)
        if (
            labels.ndim != 1
            or labels.dtype.kind not in "iu"
            or labels.min() < 0
            or labels.max() >= self.classes
        ):
            raise ValueError(
                f"Labels must be whole numbers below num_classes={self.classes}, or a row of that many shares each. "
                f"They are {labels!r:.120}."
            )
        hot = np.zeros((len(labels), self.classes), np.float32)
        hot[np.arange(len(labels)), labels] = 1
        return hot


def _mix(function: str, num_classes: int, alphas: Mapping[str, float], cutmix_share: float) -> Mix:
    check = Arguments(function)
    found = [check.interval(name, alpha, _MOST_ALPHA)[0] for name, alpha in alphas.items()]
    return Mix(check.whole("num_classes", num_classes, 1, _MOST_CLASSES), found[0], found[-1], cutmix_share)


def mixup(num_classes: int, alpha: float = 1.0) -> Mix:
    """Blend each image of a batch with another, and their labels into a `float32` row of shares.

    Args:
        num_classes: How many classes there are.
        alpha: Both parameters of the beta distribution that gives each image's own share.
    """
    return _mix("mixup", num_classes, {"alpha": alpha}, 0)


def cutmix(num_classes: int, alpha: float = 1.0) -> Mix:
    """Paste a box of another image into each image of a batch, and mix their labels by area.

    Args:
        num_classes: How many classes there are.
        alpha: Both parameters of the beta distribution that gives the share of the area that is kept.
    """
    return _mix("cutmix", num_classes, {"alpha": alpha}, 1)


def mixup_or_cutmix(num_classes: int, mixup_alpha: float = 0.2, cutmix_alpha: float = 1.0) -> Mix:
    """Give each batch `mixup` or `cutmix`, with equal chances, as torchvision's ImageNet recipe does.

    Args:
        num_classes: How many classes there are.
        mixup_alpha: The `alpha` of `mixup`.
        cutmix_alpha: The `alpha` of `cutmix`.
    """
    return _mix(
        "mixup_or_cutmix", num_classes, {"mixup_alpha": mixup_alpha, "cutmix_alpha": cutmix_alpha}, 0.5
    )
