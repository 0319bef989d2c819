"""Feedline for PyTorch: a DataLoader to swap in, and `Dataset.to_torch()`."""

from feedline.checks import require

require("torch", "torch")

from feedline.adapters.torch_dataset import Tensors
from feedline.torch.hugging_face import TrainerMixin, prepare
from feedline.torch.loader.data_loader import DataLoader

__all__ = ["DataLoader", "Tensors", "TrainerMixin", "prepare"]
