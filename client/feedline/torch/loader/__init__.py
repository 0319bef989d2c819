"""PyTorch's DataLoader, with Feedline's shared memory, recovery and checkpoints.

`data_loader` is the public class. It makes `iterators`, which load through `fetching`, either in the trainer or in
`workers` that run `worker_loop`. `tracking` counts an epoch's progress, and `states` saves and loads it.
See docs/internals/architecture.md.
"""
