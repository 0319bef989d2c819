"""Text in an encoding in which a line's end cannot be found from its bytes, such as UTF-16."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from feedline.io.files import File
from feedline_protocol.errors import PipelineError

# A lone surrogate is not UTF-8 either, so the line that holds it fails, and no other.
codecs.register_error("feedline.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass(frozen=True, slots=True)
class Recoded(File):
    """A file whose content is given as UTF-8. Like a compressed one, it can be read only from its start."""

    encoding: str = "utf-16"

    @property
    def compressed(self) -> bool:
        return True

    def blocks(self) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(self.encoding)("feedline.mark")
        for block in File(**_fields(self)).blocks():
            yield decoder.decode(block).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def recoded(files: list[File], encoding: str) -> list[File]:
    return [Recoded(**_fields(file), encoding=encoding) for file in files]


def _fields(file: File) -> dict[str, Any]:
    return {field.name: getattr(file, field.name) for field in fields(File)}


def codec_name(encoding: str, reader: str) -> str:
    try:
        "".encode(encoding)  # refuses codecs that are not for text
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, TypeError):
        raise PipelineError(f"{reader} does not know the encoding {encoding!r:.80}.") from None
