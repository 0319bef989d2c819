"""Choosing task sizes and prefetch depth from measurements. No choice here can change the output."""
