"""Disk caches that Feedline 0.1 filled with batches that are now made otherwise.

It padded `labels` with tokens, transposed the lists in rows and did not stack subclasses of Tensor. A fingerprint
does not change with Feedline's version, so such a cache is recognised by its elements, and refilled in a new folder.
"""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline import variable
from feedline.compile.function_copies import for_trial
from feedline.storage import ChunkStore
from feedline_engine.kinds import Expanding, Grouping, GroupingByValue
from feedline_engine.operators.batching import Batch, PaddedBatch
from feedline_engine.operators.bucketing import BatchByTokens, BatchInTurn, Bucket
from feedline_engine.operators.caching import WriteChunks
from feedline_engine.operators.packing import Pack, inputs_of
from feedline_engine.plan import Node, inferred_spec_of, transform
from feedline_engine.runtime import inside_pipeline
from feedline_protocol.elements import tensors
from feedline_protocol.elements.padding import IGNORED, LabelPadding, part_of, with_label_padding
from feedline_protocol.elements.specs import ANYTHING, spec_of
from feedline_protocol.elements.structure import is_nested, leaves, parts_of
from feedline_protocol.generators import global_generators_kept

_inferred: dict[tuple[str, int], Any] = {}  # This lets users' functions be tried only once.


def chunk_store_folder(cache: WriteChunks, key: str) -> str:
    """Return the folder of a cache whose input has this key."""
    old = os.path.join(cache.folder, key)
    new = os.path.join(cache.folder, hashlib.blake2b(f"{key} 2".encode(), digest_size=16).hexdigest())
    padders, maker = list(filter(_pads, cache.input.walk())), _maker(cache.input)
    is_batch = isinstance(maker, Batch | BatchInTurn) and not maker.calls_user
    if not padders and not is_batch:
        return old
    if os.path.isdir(new):
        return new
    try:
        (first,) = ChunkStore(old).read(np.zeros(1, np.int64))
    except Exception:  # The store is empty or damaged.
        # One element cannot show that the padding is correct, so a new padded cache never uses the old folder.
        return new if padders else old
    for number, node in enumerate(padders):
        stored = first if node is maker else None
        spec = spec_of(first) if node is maker else _infer(node, (key, number))
        if spec == ANYTHING or _was_padded_wrongly(node, spec, stored):
            return new
    return new if (is_batch or maker in padders) and _is_misstacked(first, None) else old


def _pads(node: Node) -> bool:
    if isinstance(node, Bucket):
        return not node.no_padding
    return node.user[1] is None if isinstance(node, BatchByTokens) else isinstance(node, PaddedBatch | Pack)


def _maker(node: Node) -> Node:
    """Return the last operator that may have given the elements their form."""
    reshaping = Grouping, GroupingByValue, Expanding
    while len(node.inputs) == 1 and not node.calls_user and not isinstance(node, reshaping):
        node = node.input
    return node


def _infer(node: Node, name: tuple[str, int]) -> Any:
    if name not in _inferred:
        try:
            with global_generators_kept(), inside_pipeline(variable.snapshot()):
                _inferred[name] = inferred_spec_of(transform(node, for_trial)).spec
        except Exception:
            _inferred[name] = ANYTHING
    return _inferred[name]


def _was_padded_wrongly(node: Node, spec: Any, stored: Any) -> bool:
    if not isinstance(node, Pack):
        values = node.padding_values if isinstance(node, BatchByTokens) else node.user[-1]
        return _padding_differs(spec, values)
    if "labels" not in spec or not inputs_of(spec):
        return False
    eos, pad = node.user
    is_given = pad.get("labels") is not None if isinstance(pad, Mapping) else pad == IGNORED
    if not is_given or eos is not None or stored is None:
        return True
    starts = (stored["positions"] == 0) & (stored["segment_ids"] > 0)
    return bool((stored["labels"][starts] != IGNORED).any())


def _padding_differs(spec: Any, values: Any) -> bool:
    if not is_nested(spec):
        return False
    now = with_label_padding(spec, values) if isinstance(spec, Mapping) else values
    for key in spec if isinstance(spec, Mapping) else range(len(spec)):
        was, value = part_of(values, key), part_of(now, key)
        shapes = (getattr(leaf, "shape", None) or () for leaf in leaves(spec[key]))
        if value is not was and any(len(shape) > 1 for shape in shapes):
            if (was or 0) != (IGNORED if value is LabelPadding else 0):
                return True
        elif _padding_differs(spec[key], was):
            return True
    return False


def _is_misstacked(part: Any, parent: Any) -> bool:
    """Whether a batch has a list with an array for each place in its rows' lists, or tensors as objects."""
    if not is_nested(part):
        holds_objects = isinstance(part, np.ndarray) and part.dtype == object and part.size > 0
        return holds_objects and tensors.is_any_tensor(part.flat[0])
    if isinstance(part, list) and isinstance(parent, Mapping | tuple):
        vectors = [item for item in part if isinstance(item, np.ndarray) and item.ndim == 1]
        is_transposed = isinstance(parent, Mapping) or all(vector.dtype == object for vector in vectors)
        if (len(vectors) == len(part) and is_transposed) or all(isinstance(item, Mapping) for item in part):
            return True
    return any(_is_misstacked(inner, part) for inner in parts_of(part))
