"""A loose, sampled digest, which tells whether a checkpoint belongs to a pipeline.

Checkpoints store it, so whatever changes a result here or in a `__likeness__` hook voids them.
"""

from feedline.fingerprint.sampled.contents import content_digest
from feedline.fingerprint.sampled.sampler import sampled_fingerprint

__all__ = ["content_digest", "sampled_fingerprint"]
