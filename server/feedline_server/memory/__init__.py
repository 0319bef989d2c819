"""Accounting for shared memory: blocks for trainers and a heap for rows between stages, under one budget."""
