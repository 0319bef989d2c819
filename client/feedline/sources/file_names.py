"""File names by tf.data's rules: the source of `list_files`, and the exact names that its file datasets take."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feedline.fingerprint import file_samples
from feedline.io import remote
from feedline.io.downloads import Downloads
from feedline.io.files import File, is_url
from feedline.io.listing import local_matches, local_path, patterns_in
from feedline.io.stores import Access, redacted
from feedline.sources.memory import Slices
from feedline_engine.process.modules import stamp
from feedline_protocol.elements.collate import objects
from feedline_protocol.errors import PipelineError


class FileNames(Slices):
    """Names that a later operator will open, so a change in their files changes the fingerprint."""

    fingerprint_is_fixed = False

    def __init__(self, matches: list[str | File]) -> None:
        """A match is a local path or a remote file."""
        names, addresses = [], []
        self._with_credentials: dict[str, remote.Listed] = {}
        for match in matches:
            name = address = _address(match)
            if isinstance(match, File):
                name, entry = remote.name_for(match)
                if name != address:
                    self._with_credentials[name] = entry
            names.append(name)
            addresses.append(address)
        super().__init__(objects(names))
        self._addresses = os.fsencode("\0".join(addresses))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        remote.remember(self._with_credentials)

    def __fingerprint__(self) -> Any:
        addresses = os.fsdecode(self._addresses).split("\0")
        return [(address, None if is_url(address) else stamp(address)) for address in addresses]

    def __sampled_fingerprint__(self) -> Any:
        return "Paths", file_samples.of_listing(len(self), self._address_at)

    def _address_at(self, index: int) -> str:
        name: str = self._arrays[index]
        return self._with_credentials[name].address if name in self._with_credentials else name


def _address(match: str | File) -> str:
    return match.address if isinstance(match, File) else match


def _remote_files(url: str, reader: str, access: Access) -> list[File]:
    if not (files := remote.find_remote(url, access)[1]):
        raise PipelineError(f"{reader} found no file at {redacted(url)}. Check the path or the pattern.")
    return files


def named_file(name: str, reader: str, compression: str, access: Access) -> File:
    """Return exactly that file. The name is not a pattern, and its suffix implies no compression."""
    advice = "For a folder or a pattern, pass Dataset.list_files(pattern)."
    if is_url(name):
        file, *others = _remote_files(name, reader, access)
        if others:
            raise PipelineError(
                f"{reader} takes names of files, but {redacted(name)} stands for several. {advice}"
            )
        return replace(file, compression=compression)
    path = os.path.abspath(local_path(name))
    if not os.path.isfile(path):
        raise PipelineError(f"{reader} found no file named {path}. {advice}")
    return replace(File.at(path), compression=compression)


def matching_names(patterns: Any, storage_options: Mapping[str, Any] | None) -> list[str | File]:
    """Return the matches of all patterns, sorted together. As in tf.data, a local folder is one match."""
    names: list[str | File] = []
    for pattern in patterns_in(patterns, "list_files"):
        if is_url(pattern):
            names += _remote_files(pattern, "list_files", Access(storage_options, Downloads()))
        elif found := local_matches(pattern):
            names += found
        else:
            raise PipelineError(f"list_files found no file at {os.path.abspath(pattern)}. Check the pattern.")
    if not names:
        raise PipelineError("list_files was given an empty list of patterns.")
    return sorted(names, key=_address)
