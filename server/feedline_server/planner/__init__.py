"""Lowering a plan to streams of references, and to the stages whose tasks make their values."""
