"""Tells by their names which files of a folder or a glob are data for a reader."""

import os
import re
from typing import NamedTuple

from feedline.io.compression import NONE, chosen_compression
from feedline.io.listing import Listing
from feedline_protocol.errors import PipelineError


def _suffixes(text: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in text.split())


class Format(NamedTuple):
    """The suffixes that a reader takes, and those of other formats that could also hold its data."""

    own: frozenset[str] = frozenset()
    related: frozenset[str] = frozenset()


_TABLES = _suffixes("csv tsv jsonl ndjson parquet parq pq arrow arrows feather ipc avro orc xls xlsx")
ANY = Format()
CSV = Format(_suffixes("csv tsv"), _TABLES | _suffixes("txt zip"))
JSON_LINES = Format(_suffixes("jsonl ndjson"), _TABLES | _suffixes("json txt zip"))
PARQUET = Format(_suffixes("parquet parq pq"), _TABLES)
ARROW = Format(_suffixes("arrow arrows feather ipc"), _TABLES)
NPY = Format(_suffixes("npy npz"))
TOKENS = Format(_suffixes("bin npy"))
TAR = Format(_suffixes("tar tgz"), _suffixes("zip"))
TFRECORD = Format(_suffixes("tfrecord tfrecords tfrec"))
IMAGES = Format(_suffixes("avif bmp gif jfif jp2 jpeg jpg pbm pgm png pnm ppm tif tiff webp"))

_AUDIO, _VIDEO = _suffixes("wav flac mp3 ogg opus m4a"), _suffixes("mp4 mov avi mkv webm")

#: A file with any other suffix, or with none, may be data for any reader.
_KNOWN = _TABLES.union(
    *(each.own for each in (NPY, TAR, TFRECORD, IMAGES)),
    _suffixes("txt json xml yaml yml toml ini cfg md rst htm html pdf doc docx log out err lock zip aae xmp"),
    _suffixes("py ipynb sh pbtxt idx index db pkl pickle pt pth safetensors mat h5 hdf5 model vocab caption"),
    _AUDIO | _VIDEO,
)
_DOCUMENT = re.compile(
    r"((?i:readme|licen[cs]e)|(README|LICEN[CS]E)[-_]\w+|COPYING|NOTICE|CHANGELOG|CITATION)"
    r"(?i:\.(md|txt|rst|html|pdf|cff))?|(?i:readme[-_]\w+\.(md|rst))"
    r"|dataset_(info|infos|dict)\.json|(?i:(md5|sha\d+)sums?|checksums?)(\.txt)?|cache-[0-9a-f]{16}\w*\.arrow"
)
_LEFTOVER = re.compile(
    r".*(~|\.(bak|orig|swp|tmp|crc|md5|sha\d+|sig|asc)|:Zone\.Identifier)|index\.html(\?.*)?|~\$.*", re.DOTALL
)
# Beside files of a reader's own format, these describe them.
_DESCRIPTION = re.compile(
    r"(.*[-_.])?(config|features|index|info|manifest|meta|metadata|schema|state|statistics|stats|summary)\.json"
    r"|(?i:(.*[-_. ])?(codebook|description|dictionary)\.txt)"
)
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")


def stem_and_suffix(path: str) -> tuple[str, str]:
    """Split a path, without any compression's suffix or shard's number. The suffix is in lower case."""
    stem, dot, suffix = path.rpartition(".")
    if (suffix := dot + suffix.lower()) in _KNOWN:
        return stem, suffix
    bare = _SHARD_NUMBER.sub("", path)
    if chosen_compression(bare, None) != NONE:
        bare = _SHARD_NUMBER.sub("", os.path.splitext(bare)[0])
    stem, suffix = os.path.splitext(bare)
    return stem, suffix.lower()


def is_document(path: str) -> bool:
    """Whether a file, such as a README or a list of checksums, only describes the data beside it."""
    return bool(_DOCUMENT.fullmatch(path.rpartition("/")[2]))


def kind_of(path: str) -> frozenset[str]:
    """Return the suffixes of a file's kind, which for images, audio, video and arrays are several."""
    suffix = stem_and_suffix(path)[1]
    return next(
        (each for each in (IMAGES.own, _AUDIO, _VIDEO, NPY.own) if suffix in each), frozenset([suffix])
    )


def data_in(listing: Listing, format: Format, reader: str) -> Listing:
    """Leave out the files that are not data. Raise a PipelineError if a file may or may not be data."""
    if not listing.wanted.startswith("*"):  # The name was spelt out, at least in part.
        return listing
    if listing.is_folder and any(own := own_files(listing.root, listing.names, format, reader)):
        return listing.only(own)
    any_suffix = listing.wanted.endswith("*")
    bases = [name.rpartition("/")[2] for name in listing.names]
    return listing.only(
        [not (_DOCUMENT.fullmatch(n) or (any_suffix and _LEFTOVER.fullmatch(n))) for n in bases]
    )


def own_files(root: str, names: list[str], format: Format, reader: str) -> list[bool]:
    """Return whether each name has one of the format's suffixes. If some do, the others must not be data."""
    if not format.own:
        return []
    parts = list(map(stem_and_suffix, names))
    own = [suffix in format.own for _, suffix in parts]
    if format is IMAGES:  # Image files are read as they are, so a.jpg.gz is not one.
        own = [
            is_own and name.lower().endswith(suffix)
            for name, (_, suffix), is_own in zip(names, parts, own, strict=True)
        ]
    if format is ARROW:
        own = [is_own and not is_document(name) for name, is_own in zip(names, own, strict=True)]
    if all(own) or not any(own):
        return own
    stems = {stem for (stem, _), is_own in zip(parts, own, strict=True) if is_own}
    doubtful = [
        name
        for name, (stem, suffix), is_own in zip(names, parts, own, strict=True)
        if not is_own
        and (suffix in format.related or suffix not in _KNOWN or (suffix in format.own and format is IMAGES))
        and not (suffix in _TABLES and stem in stems)  # It is the same table in another format.
        and not any(each.fullmatch(os.path.basename(name)) for each in (_DOCUMENT, _LEFTOVER, _DESCRIPTION))
    ]
    if doubtful:
        suffix = parts[own.index(True)][1]
        more = f" and {len(doubtful) - 1:,} more" if len(doubtful) > 1 else ""
        advice = (
            "Convert or move it, or read the folder with read_files."
            if format is IMAGES
            else f"To read it too, give the pattern '{root}/*'. To leave it out, give '{root}/**/*{suffix}*'."
        )
        raise PipelineError(
            f"{reader} found {os.path.join(root, doubtful[0])}{more} beside {suffix} files, "
            f"and it may be data too. {advice}"
        )
    return own
