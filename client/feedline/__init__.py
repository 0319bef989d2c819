"""Feedline: tf.data's API, run by worker processes that deliver batches through shared memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline.checkpoints import merge_states
from feedline.client import Client, connect
from feedline.dataset import Dataset
from feedline.debug import enable_debug_mode
from feedline.iterator import Iterator
from feedline.options import Options
from feedline.sources.examples import parse_example, parse_sequence_example
from feedline.sources.image_folder import read_image_folder
from feedline.sources.npy import read_npy
from feedline.sources.tables import read_csv, read_jsonl, read_parquet
from feedline.sources.text import read_text
from feedline.sources.tf_datasets import FixedLengthRecordDataset, TextLineDataset, TFRecordDataset
from feedline.sources.tfrecord import read_tfrecord
from feedline.sources.webdataset import read_webdataset
from feedline.variable import Variable
from feedline_protocol.algorithms import AutotuneAlgorithm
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
    "AutotuneAlgorithm",
    "Client",
    "Columns",
    "DaemonError",
    "Dataset",
    "DatasetSpec",
    "ElementError",
    "FeedlineError",
    "FixedLengthRecordDataset",
    "Iterator",
    "Options",
    "PipelineError",
    "Ragged",
    "Source",
    "SplitSource",
    "TFRecordDataset",
    "TensorSpec",
    "TextLineDataset",
    "Variable",
    "connect",
    "enable_debug_mode",
    "from_yaml",
    "merge_states",
    "ops",
    "parse_example",
    "parse_sequence_example",
    "read_csv",
    "read_image_folder",
    "read_jsonl",
    "read_npy",
    "read_parquet",
    "read_text",
    "read_tfrecord",
    "read_webdataset",
    "vision",
]

# These are imported on first use, because they import large libraries.
_LAZY_MODULES = ("ops", "torch", "vision")
_LAZY_NAMES = {"from_yaml": "feedline.pipeline_files"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return import_module(f"feedline.{name}")
    if name in _LAZY_NAMES:
        return getattr(import_module(_LAZY_NAMES[name]), name)
    raise AttributeError(f"module 'feedline' has no attribute {name!r}")


def __dir__() -> list[str]:
    # Not `torch` or `vision`: a tool that fetches every name would fail where their extras are absent.
    return sorted({*globals(), "ops", *_LAZY_NAMES})
