"""The Dataset class. Its methods lie in a line of base classes, each of which calls only those before it.

The order is `base`, `transforms`, `sources`, `batching`, `execution`.
"""

from feedline.dataset.execution import ExecutionMethods


class Dataset(ExecutionMethods):
    """An immutable pipeline with tf.data's methods, on numpy. Nothing runs until it is iterated.

    Given pure functions, unchanged files and deterministic order, its output depends only on the
    pipeline, its seeds and the epoch. Each `iter(dataset)` reads the next epoch.

    Attributes:
        class_names: The name of each label, or None. You may set it, and derived datasets inherit it.

    Examples:
        >>> print(*Dataset.range(10).filter(lambda x: x % 2).map(lambda x: x * 10).batch(2))
        [10 30] [50 70] [90]
    """
