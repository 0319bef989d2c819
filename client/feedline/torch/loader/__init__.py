"""PyTorch's DataLoader, with Feedline's shared memory, recovery and checkpoints.

`data_loader` is the public class. It makes `iterators`, which read the sampler through `sampling`, and make batches
through `fetching` and `collation`, either in the trainer or in `workers` that run `worker_loop`. A worker's batch
comes back through `serialization` and `transport`. `tracking` counts an epoch's `progress`, which holds `snapshots`
of the random generators, and `states` saves and loads it.
See docs/internals/architecture.md.
"""
