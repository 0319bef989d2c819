"""The Dataset class, put together from its families of methods."""

from feedline.dataset.joins import JoinMethods
from feedline.dataset.order import OrderMethods
from feedline.dataset.results import ResultMethods
from feedline.dataset.selection import SelectionMethods
from feedline.dataset.sequences import SequenceMethods
from feedline.dataset.storage import StorageMethods
from feedline.dataset.trainers import TrainerMethods
from feedline.dataset.tuning import TuningMethods


class Dataset(
    StorageMethods,
    JoinMethods,
    OrderMethods,
    SelectionMethods,
    SequenceMethods,
    TrainerMethods,
    TuningMethods,
    ResultMethods,
):
    """An immutable pipeline with tf.data's methods. Nothing runs until it is iterated.

    Given pure functions, unchanged files and deterministic order, its output depends on the
    pipeline, its seeds and the epoch alone.
    """
