"""Feedline: tf.data's API, run by worker processes that deliver batches through shared memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline.checkpoint import merge_states
from feedline.client import Client, connect
from feedline.dataset import Dataset
from feedline.debug import enable_debug_mode
from feedline.iteration.iterator import Iterator
from feedline.iteration.origins import Origin
from feedline.options import Options
from feedline.readers.examples import parse_example, parse_sequence_example
from feedline.readers.folders import read_files, read_image_folder
from feedline.readers.npy import read_npy
from feedline.readers.tables import read_arrow, read_csv, read_jsonl, read_parquet
from feedline.readers.text import read_text
from feedline.readers.tf_datasets import FixedLengthRecordDataset, TextLineDataset, TFRecordDataset
from feedline.readers.tfrecord import read_tfrecord
from feedline.readers.tokens import read_tokens
from feedline.readers.webdataset import read_webdataset
from feedline.variable import Variable
from feedline_engine.operators.tuning import AutotuneAlgorithm
from feedline_engine.plan import AUTOTUNE
from feedline_engine.plan import INFINITE as INFINITE_CARDINALITY
from feedline_engine.plan import UNKNOWN as UNKNOWN_CARDINALITY
from feedline_engine.source import Source, SplitSource
from feedline_protocol.elements.columns import Columns
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.specs import DatasetSpec, TensorSpec
from feedline_protocol.errors import DaemonError, ElementError, FeedlineError, PipelineError

if TYPE_CHECKING:
    from feedline import ops, vision
    from feedline.config.building import from_yaml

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
    "Origin",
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
    "read_arrow",
    "read_csv",
    "read_files",
    "read_image_folder",
    "read_jsonl",
    "read_npy",
    "read_parquet",
    "read_text",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "vision",
]


def __getattr__(name: str) -> Any:
    # These names are imported on first use, because they import large libraries.
    if name in ("ops", "torch", "vision"):
        return import_module(f"feedline.{name}")
    if name == "from_yaml":
        return import_module("feedline.config.building").from_yaml
    raise AttributeError(f"module 'feedline' has no attribute {name!r}")


def __dir__() -> list[str]:
    # `torch` and `vision` are left out: a tool that fetches every name would fail where their extras are absent.
    return sorted({*globals(), "ops", "from_yaml"})
