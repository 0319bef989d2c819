"""Choosing task sizes, prefetch depth and workers from measurements. No choice here can change the output."""
