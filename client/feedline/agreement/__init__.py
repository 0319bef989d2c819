"""Checking that the ranks of a `distribute` read the same epoch, without any rank waiting for another.

Each rank posts what it has read (`readings.py`) where the others can see it (`exchange.py`), and compares theirs
with its own at a few of its steps (`watching.py`).
"""
