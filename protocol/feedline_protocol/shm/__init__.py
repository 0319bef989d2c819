"""How elements lie in shared memory: in blocks for trainers, and in pieces between stages."""
