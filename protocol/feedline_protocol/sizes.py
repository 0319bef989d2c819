"""Sizes as people write them."""

import re

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


def parse_size(text: str) -> int | None:
    """Return bytes, or None if `text` is no size. `4GB` is decimal. `4GiB`, `4Gi` and Docker's `4g` are binary."""
    found = _SIZE.fullmatch(text.strip())
    if found is None:
        return None
    number, prefix, binary, unit = found.groups()
    base = 1000 if unit and not binary else 1024
    return int(float(number) * base ** " kmgt".index((prefix or " ").lower()))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
