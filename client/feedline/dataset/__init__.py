"""The Dataset class, put together from its families of methods."""

from feedline.dataset.elements import ElementMethods
from feedline.dataset.groups import GroupMethods
from feedline.dataset.order import OrderMethods
from feedline.dataset.starts import StartMethods
from feedline.dataset.tuning import TuningMethods


class Dataset(StartMethods, ElementMethods, OrderMethods, GroupMethods, TuningMethods):
    """An immutable pipeline with tf.data's methods. Nothing runs until it is iterated.

    Given pure functions, unchanged files and deterministic order, its output depends on the
    pipeline, its seeds and the epoch alone.
    """
