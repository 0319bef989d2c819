"""Digests that tell whether two pipelines give the same output.

`fingerprint` (full.py) reads all code and data, and names a cache or a share. `sampled_fingerprint` (sampled.py)
does a bounded amount of work and ignores libraries' versions, and tells whether a state belongs to a pipeline.
`content_digest` (content.py) reads all of a source's data, to catch a change between those samples.
Users have stored all three, so no result may ever change. See docs/internals/storage-format.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["cache_fingerprint", "content_digest", "fingerprint", "sampled_fingerprint"]

_MODULES = {
    "cache_fingerprint": "full",
    "content_digest": "content",
    "fingerprint": "full",
    "sampled_fingerprint": "sampled",
}

if TYPE_CHECKING:
    from feedline.fingerprint.content import content_digest
    from feedline.fingerprint.full import cache_fingerprint, fingerprint
    from feedline.fingerprint.sampled import sampled_fingerprint
else:

    def __getattr__(name):
        """Load a digest on first use. Each worker imports this package with the readers, and needs none."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
