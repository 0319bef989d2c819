"""Choosing task sizes, prefetch depth, workers and threads from measurements. No choice here can change the output."""
