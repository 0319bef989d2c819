"""Digests that tell whether two pipelines give the same output.

`fingerprint` (full.py) reads all code and data, and names a cache or a share. `sampled_fingerprint` (sampled.py)
does a bounded amount of work and ignores libraries' versions, and tells whether a state belongs to a pipeline.
Users have stored both, so neither result may ever change. See docs/internals/storage-format.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["cache_fingerprint", "content_digest", "fingerprint", "sampled_fingerprint"]

if TYPE_CHECKING:
    from feedline.fingerprint.full import cache_fingerprint, fingerprint
    from feedline.fingerprint.sampled import content_digest, sampled_fingerprint
else:

    def __getattr__(name):
        """Load a digest on first use. Each worker imports this package with the readers, and needs neither."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "full" if name in ("cache_fingerprint", "fingerprint") else "sampled"
        return getattr(import_module(f"{__name__}.{home}"), name)
