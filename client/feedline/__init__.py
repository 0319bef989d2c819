"""Feedline: tf.data's API, run by worker processes that deliver batches through shared memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline.client import Client, connect
from feedline.dataset import Dataset
from feedline.debug import enable_debug_mode
from feedline.iterator import Iterator
from feedline.options import Options
from feedline.sources.image_folder import read_image_folder
from feedline.sources.text import read_text
from feedline.variable import Variable
from feedline_protocol.columns import Columns
from feedline_protocol.errors import DaemonError, ElementError, FeedlineError, PipelineError
from feedline_protocol.plan import AUTOTUNE
from feedline_protocol.plan import INFINITE as INFINITE_CARDINALITY
from feedline_protocol.plan import UNKNOWN as UNKNOWN_CARDINALITY
from feedline_protocol.ragged import Ragged
from feedline_protocol.source import Source, SplitSource
from feedline_protocol.specs import DatasetSpec, TensorSpec

if TYPE_CHECKING:
    from feedline import ops, vision
    from feedline.pipeline_files import from_yaml

__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "Client",
    "Columns",
    "DaemonError",
    "Dataset",
    "DatasetSpec",
    "ElementError",
    "FeedlineError",
    "Iterator",
    "Options",
    "PipelineError",
    "Ragged",
    "Source",
    "SplitSource",
    "TensorSpec",
    "Variable",
    "connect",
    "enable_debug_mode",
    "from_yaml",
    "ops",
    "read_image_folder",
    "read_text",
    "vision",
]

# These are imported on first use, because they import large libraries.
_LAZY_MODULES = ("ops", "vision")
_LAZY_NAMES = {"from_yaml": "feedline.pipeline_files"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return import_module(f"feedline.{name}")
    if name in _LAZY_NAMES:
        return getattr(import_module(_LAZY_NAMES[name]), name)
    raise AttributeError(f"module 'feedline' has no attribute {name!r}")
