"""Feedline for PyTorch: a DataLoader to swap in, and `Dataset.to_torch()`."""

from feedline.checks import require

require("torch", "torch")

from feedline.torch.hugging_face import (
    TrainerMixin,
    prepare,
)
from feedline.torch.loader import DataLoader
from feedline.torch.tensor_dataset import Tensors

__all__ = ["DataLoader", "Tensors", "TrainerMixin", "prepare"]
