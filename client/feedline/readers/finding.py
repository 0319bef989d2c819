"""Turns the paths and options that a reader is given into its list of files."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from feedline import checks
from feedline.io.compression import chosen_compression
from feedline.io.downloads import Downloads
from feedline.io.files import File, PathName, PathNames, is_url, size_and_time
from feedline.io.listing import Listing, list_matches, patterns_in
from feedline.io.stores import Access, redacted
from feedline.readers.data_names import ANY, Format, data_in
from feedline.readers.in_workers import map_files
from feedline_protocol.errors import PipelineError

Choice: TypeAlias = Callable[[Listing], Listing]

_LOOKUPS_AT_ONCE = 16


def remote_access(
    storage_options: Mapping[str, Any] | None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
) -> Access:
    """Check the three arguments that say how a reader reaches URLs."""
    if cache_dir is None and cache_size is not None:
        raise PipelineError("cache_size limits the folder that cache_dir names. Give that too.")
    folder = None if cache_dir is None else checks.folder(cache_dir, "cache_dir")
    if folder:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise PipelineError(f"cannot make the cache_dir {folder}: {error.strerror}.") from None
    limit = None if cache_size is None else checks.size(cache_size, "cache_size")
    return Access(storage_options, Downloads(folder, limit))


def find_listings(
    paths: PathNames,
    reader: str,
    access: Access | None = None,
    format: Format = ANY,
    choose: Choice | None = None,
) -> list[Listing]:
    """Return the data that each path stands for, or raise a PipelineError if that is nothing.

    `choose` applies a format's own rules to what was listed, before those of all formats.
    """
    patterns = patterns_in(paths, reader)
    if not patterns:
        raise PipelineError(f"{reader} was given an empty list of files.")
    find = partial(_data_at, reader, access or Access(None, Downloads()), format, choose)
    if sum(map(is_url, patterns)) < 2:
        return list(map(find, patterns))
    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
        return list(pool.map(find, patterns))


def _data_at(reader: str, access: Access, format: Format, choose: Choice | None, pattern: str) -> Listing:
    listing = list_matches(pattern, access)
    chosen = choose(listing) if choose and listing.names else listing
    data = data_in(chosen, format, reader)
    if not data.names:
        where = redacted(pattern) if is_url(pattern) else os.path.abspath(pattern)
        others = f", apart from such as {listing.names[0]}, which is not data" if listing.names else ""
        raise PipelineError(f"{reader} found no file at {where}{others}. Check the path or the pattern.")
    return data


def files_of(listings: list[Listing], compression: str | None) -> list[File]:
    local = [path for listing in listings if listing.remote is None for path in listing.paths]
    stats = zip(local, map_files(size_and_time, local), strict=True)
    files = []
    for listing in listings:
        kinds = [chosen_compression(name, compression) for name in listing.names]
        if listing.remote is None:
            files += [File.of(*next(stats), kind) for kind in kinds]
        else:
            for file, kind in zip(listing.remote, kinds, strict=True):
                # A web server may have stated a compression that the name does not.
                stated_by_server = file.compressed and compression is None
                files.append(file if stated_by_server else replace(file, compression=kind))
    return files


def find_files(
    paths: PathNames,
    reader: str,
    compression: str | None = None,
    access: Access | None = None,
    format: Format = ANY,
) -> list[File]:
    """Return the files for the function named `reader`. A list keeps its order, and a glob or a folder is sorted."""
    return files_of(find_listings(paths, reader, access, format), compression)
