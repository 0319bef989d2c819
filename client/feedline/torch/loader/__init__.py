"""PyTorch's DataLoader, with Feedline's shared memory, recovery and checkpoints. See docs/architecture.md."""

from feedline.torch.loader.data_loader import DataLoader

__all__ = ["DataLoader"]
