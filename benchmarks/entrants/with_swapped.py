"""PyTorch's entrant with one line changed: its DataLoader is Feedline's."""

import feedline as fl
from entrants import with_torch

with_torch.DataLoader = fl.torch.DataLoader


def photos():
    return with_torch.photos()


def frames():
    return with_torch.frames()


def rows():
    return with_torch.rows()


def tiny():
    return with_torch.tiny()


def text():
    return with_torch.text()
