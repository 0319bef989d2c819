"""Ray as the executor: a process that stands in for a pool's workers, and the actors that do their work."""
