"""Names without credentials for the files that `list_files` finds, and the way back to their addresses.

Every worker loads the whole pipeline, and so learns the addresses before any reader there is given a name.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import NamedTuple

from feedline.sources.files import File
from feedline.sources.stores import public, without_login
from feedline_protocol.errors import PipelineError

_QUERY = re.compile(r"https?://[^\s?]*\?(\S*)")
_USER = re.compile(r"://([^/\s:]*):[^/\s]*@")
#: Parameters that only say which file is meant. A query with any other may hold a secret.
_HARMLESS = re.compile(
    r"(name|file|filename|path|id|part|shard|split|index|page|format|version|v|rev|revision|download|raw)(=|$)",
    re.IGNORECASE,
)
#: Parameters that only give access, and change each time that a URL is signed.
_SIGNING = re.compile(
    r"(x-(amz|goog)-[\w-]+|awsaccesskeyid|googleaccessid|key-pair-id|policy|expires|signature|sig|s[ptevr]|spr"
    r"|(access_)?token)=",
    re.IGNORECASE,
)
_MARK = re.compile(r"#listed-[0-9a-f]{16}$")


class Listed(NamedTuple):
    address: str
    size: int
    version: int | str


_listed: dict[str, Listed] = {}


def name_for(file: File) -> tuple[str, Listed]:
    """Return a name that holds no credential and stands for no other file, with what it stands for."""
    entry = Listed(file.address, file.size, file.version)
    parameters = [each for query in _QUERY.findall(entry.address) for each in query.split("&")]
    if all(map(_HARMLESS.match, parameters)):
        name = without_login(entry.address)
    else:
        choosing = [each for each in parameters if not _SIGNING.match(each)]
        name = public(entry.address) + (_mark(choosing) if choosing else "")
    if name == entry.address:
        return name, entry
    known = _listed.get(name, entry)
    if known.address != entry.address and not (entry.version and known[1:] == entry[1:]):
        name = public(entry.address) + _mark([*_USER.findall(entry.address), "", *parameters])
    _listed[name] = entry
    return name, entry


def _mark(parts: list[str]) -> str:
    return "#listed-" + hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def remember(entries: Mapping[str, Listed]) -> None:
    _listed.update(entries)


def address_of(name: str) -> str:
    """Return the address that a name from `list_files` stands for, and any other URL as it is."""
    if name in _listed:
        return _listed[name].address
    if _MARK.search(name):
        raise PipelineError(
            f"{public(name)} is a name that list_files gave in another program, without its URL's query. "
            "Call list_files in this one, or give the whole URL."
        )
    return name
