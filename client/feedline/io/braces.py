"""Expands `{000..127}` and `{train,val}` in a path, as a shell does."""

import re
from collections.abc import Sequence
from itertools import product
from math import prod

from feedline.io.stores import redacted
from feedline_protocol.errors import PipelineError

MOST_NAMES = 1_000_000  # for one pattern
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*+(?:,[^{},]*+)++)\}")


def expand_braces(pattern: str, reader: str) -> list[str]:
    path, mark, query = pattern, "", ""
    if pattern.startswith(("http://", "https://")):  # A URL's query may be signed, so it stays as it is.
        path, mark, query = pattern.partition("?")
    texts = _BRACES.split(path)
    choices = [_choices(text) if at % 2 else [text] for at, text in enumerate(texts)]
    if not 0 < (count := prod(map(len, choices))) <= MOST_NAMES:
        raise PipelineError(
            f"{reader}: the braces in {redacted(path)} name {count:,} files. "
            f"Write a range as {{first..last}}, with at most {MOST_NAMES:,} in all."
        )
    # A range's first number says how many digits they all have.
    widths = [
        len(text.partition("..")[0]) if isinstance(c, range) else 0
        for text, c in zip(texts, choices, strict=True)
    ]
    return [
        "".join(str(part).zfill(width) for part, width in zip(parts, widths, strict=True)) + mark + query
        for parts in product(*choices)
    ]


def _choices(inside: str) -> Sequence[int | str]:
    if "," in inside:
        return inside.split(",")
    first, last = inside.split("..")
    return range(int(first), int(last) + 1)
