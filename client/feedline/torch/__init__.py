"""Feedline for PyTorch: a DataLoader to swap in, and `Dataset.to_torch()`."""

from feedline.extras import require

require("torch", "torch")

from feedline.torch.hugging_face import TrainerMixin, prepare  # noqa: E402
from feedline.torch.loader import DataLoader  # noqa: E402
from feedline.torch.tensor_dataset import Tensors  # noqa: E402

__all__ = ["DataLoader", "Tensors", "TrainerMixin", "prepare"]
