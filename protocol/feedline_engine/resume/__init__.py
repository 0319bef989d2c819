"""Checkpoints and resuming, for debug mode and the daemon alike.

A trainer that has received n elements still wants the rest. Each operator has a rule that turns the positions wanted
from it into positions wanted from its inputs. Most rules are arithmetic. Where the order depends on values, the rule
reads the progress events that the run has reported. One walk of these rules from the root does two jobs: it leaves in
each OperatorState just what a checkpoint needs, and it returns a plan that makes only the wanted elements.
"""

from feedline_engine.resume.journal import Journal

__all__ = ["Journal"]
