"""What trainers, the coordinator and workers agree on: plans, operators, messages and block layout."""

__version__ = "0.1.0"
