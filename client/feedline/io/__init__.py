"""Paths, URLs and compression: how the readers find and open files."""
