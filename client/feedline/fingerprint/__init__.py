"""Digests that tell whether two pipelines give the same output. See docs/storage-format.md."""

from feedline.fingerprint.plans import fingerprint

__all__ = ["fingerprint"]
