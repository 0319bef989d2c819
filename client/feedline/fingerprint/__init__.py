"""Digests that tell whether two pipelines give the same output. See docs/storage-format.md.

A fingerprint reads everything, and names a cache or a share. A checkpoint holds a `likeness`, which only samples.
"""

from feedline.fingerprint.plans import fingerprint

__all__ = ["fingerprint"]
