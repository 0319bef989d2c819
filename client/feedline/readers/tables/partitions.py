"""Makes columns of folders such as `year=2024`, and refuses tables whose live files only their logs can tell."""

import os
import re
from itertools import takewhile
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from feedline.io.listing import Listing
from feedline_protocol.errors import PipelineError

_NULL = "__HIVE_DEFAULT_PARTITION__"
# Months and days are written 01, but a longer number with a leading zero is a code.
_WHOLE = re.compile(r"-?(0[0-9]?|[1-9][0-9]{0,17})")
_LIVE_FILES = {
    "Delta": "deltalake.DeltaTable(path).file_uris()",
    "Hudi": "those that Hudi's own reader lists",
    "Iceberg": "those of pyiceberg's table.scan().plan_files()",
}


class Partitions(NamedTuple):
    fields: list[Any]
    values: list[dict[str, Any]]  # of each file


def table_files(listing: Listing) -> Listing:
    """Leave out folders such as `_logs`, as Spark and pyarrow do, unless that would leave nothing."""
    _refuse_logged_table(listing)
    kept = [
        not any(part[:1] == "_" and "=" not in part for part in name.split("/")[:-1])
        for name in listing.names
    ]
    return listing.only(kept) if any(kept) else listing


def partitions_of(listings: list[Listing]) -> Partitions:
    """Read the folders below the one that was named. Of several paths, those that they share count too."""
    roots = [listing.root.split("/") for listing in listings]
    shared = len(os.path.commonprefix(roots))  # noqa: RUF071 (these are lists of names)
    while len(roots) > 1 and shared and "=" in roots[0][shared - 1]:
        shared -= 1
    texts = [
        _pairs([*root[shared:], *name.split("/")[:-1]])
        for root, listing in zip(roots, listings, strict=True)
        for name in listing.names
    ]
    fields = []
    for key in dict.fromkeys(key for pairs in texts for key in pairs):
        known = {text for pairs in texts if (text := pairs.get(key)) is not None}
        whole = all(map(_WHOLE.fullmatch, known))
        fields.append(pa.field(key, pa.int64() if whole else pa.string()))
        if whole:
            for pairs in texts:
                pairs[key] = None if pairs.get(key) is None else int(pairs[key])
    return Partitions(fields, texts)


def _pairs(folders: list[str]) -> dict[str, Any]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def _refuse_logged_table(listing: Listing) -> None:
    """Refuse a Delta, Hudi or Iceberg table. It keeps replaced files, whose deleted rows would come back."""
    if listing.is_file:
        return
    parts = listing.root.split("/")
    up = next(n for n, part in enumerate([*reversed(parts), ""]) if "=" not in part)
    below = {
        "/".join(takewhile(lambda part: "=" not in part, name.split("/")[:-1])) for name in listing.names
    }
    tops = {"/".join([".."] * up), *filter(None, below)}
    for top in sorted(tops):
        names = {name for name, _ in listing.entries(top)}
        kind = None
        if "_delta_log" in names:
            kind = "Delta"
        elif ".hoodie" in names:
            kind = "Hudi"
        elif os.path.basename(os.path.normpath(os.path.join(listing.root, top))) == "data":
            beside = listing.entries(os.path.normpath(os.path.join(top, "..", "metadata")))
            kind = "Iceberg" if any(name.endswith(".metadata.json") for name, _ in beside) else None
        if kind:
            raise PipelineError(
                f"{listing.root} holds files of a {kind} table, and some may have been deleted or replaced. "
                f"Give read_parquet the list of its live files, such as {_LIVE_FILES[kind]}."
            )
