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


def fetch():
    return with_torch.fetch()


def dicts():
    return with_torch.dicts()


def strings():
    return with_torch.strings()


def audio():
    return with_torch.audio()


def epochs():
    return with_torch.epochs()
