"""Checkpoints and resuming, for debug mode and the daemon alike.

A trainer that has received n elements still wants the rest. Each operator turns what is wanted of it into what it
wants of its inputs: by arithmetic, or, where its order depends on values, by the news that running it has brought.
One such walk from the root does two jobs. It leaves in each operator's Mark just the facts that a checkpoint needs,
and it returns a plan that makes only the wanted elements.
"""

from feedline_engine.resume.journal import Journal

__all__ = ["Journal"]
