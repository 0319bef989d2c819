"""What a scalar means to the argument that takes it.

Where the type does not settle a spelling on which YAML 1.1 and 1.2 differ (`no`, `010`), it is refused.
"""

from __future__ import annotations

import os
import re
from decimal import Decimal

import numpy as np

import feedline as fl
from feedline.config.kinds import Accepts, Kind
from feedline.config.tree import Node, Scalar, describe, is_null, suggest
from feedline_protocol.errors import PipelineError

_DIGITS = r"[0-9]{1,100}(_[0-9]{1,100}){0,30}"
_INT = re.compile(rf"[-+]?{_DIGITS}")
_RADIX = re.compile(r"[-+]?0(x[0-9a-fA-F]{1,100}|o[0-7]{1,100}|b[01]{1,100})")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{{1,3}})?")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_PADDED = re.compile(r"[-+]?0[0-9_]+")
_BOOLS = {"true": True, "false": False}
_LOOSE_BOOLS = {"yes": True, "on": True, "no": False, "off": False}


def scalar_value(node: Scalar, accepts: Accepts, what: str) -> object:
    text, word = node.text, node.text.lower()
    if is_null(node):
        if Kind.NONE in accepts or Kind.ANY in accepts:
            return None
        if Kind.TEXT not in accepts or not text:
            raise mismatch(node, accepts, what)
    if Kind.AUTO in accepts and word in ("auto", "autotune"):
        return fl.AUTOTUNE
    for spelling, choice in accepts.choices.items():
        if spelling.lower() == word:
            return choice
    if Kind.PATH in accepts:
        return _path(node)
    if Kind.DTYPE in accepts:
        return _dtype(node, what)
    may_be_text = Kind.TEXT in accepts or Kind.ANY in accepts
    if not (node.quoted and may_be_text):
        if Kind.BOOL in accepts and (truth := (_BOOLS | _LOOSE_BOOLS).get(word)) is not None:
            return truth
        number = _number(text)
        if number is not None and not (Kind.TEXT in accepts and _PADDED.fullmatch(text)):
            if Kind.INT in accepts and isinstance(number, int):
                return number
            if Kind.FLOAT in accepts:
                return float(number)
            if Kind.INT in accepts and not may_be_text and float(number).is_integer():
                return int(Decimal(text))  # 1e6
    if Kind.TEXT in accepts:
        return text
    if Kind.BYTES in accepts:
        return text.encode()
    if Kind.ANY in accepts:
        return _untyped(node)
    raise mismatch(node, accepts, what)


def mismatch(node: Node, accepts: Accepts, what: str) -> PipelineError:
    near = f" {suggest(node.text, accepts.choices)}" if accepts.choices and isinstance(node, Scalar) else ""
    return node.place.error(f"{what} must be {accepts}, not {describe(node)}.{near}")


def _untyped(node: Scalar) -> object:
    text, word = node.text, node.text.lower()
    if node.quoted:
        return text
    if word in _LOOSE_BOOLS or _PADDED.fullmatch(text):
        other = str(_LOOSE_BOOLS.get(word, _number(text))).lower()
        raise node.place.error(f'{text} is ambiguous here. Write {other}, or "{text}" for the text.')
    if word in _BOOLS:
        return _BOOLS[word]
    number = _number(text)
    return text if number is None else number


def _number(text: str) -> int | float | None:
    if _INT.fullmatch(text):
        return int(text)
    if _RADIX.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else None


def _path(node: Scalar) -> str:
    if not node.text or "://" in node.text:  # cache("") means memory
        return node.text
    return os.path.join(node.place.folder, os.path.expanduser(node.text))


def _dtype(node: Scalar, what: str) -> np.dtype[np.generic]:
    try:
        return np.dtype(node.text)
    except (TypeError, ValueError, SyntaxError):
        near = suggest(node.text, np.sctypeDict)
        raise node.place.error(f"{what} must be a numpy dtype, not {describe(node)}. {near}") from None
