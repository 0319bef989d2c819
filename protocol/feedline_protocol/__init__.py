"""What trainers, the coordinator and workers agree on: plans, operators, messages and block layout."""
