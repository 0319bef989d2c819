"""The layout of elements in shared memory: in blocks for trainers, and in segments between stages."""
