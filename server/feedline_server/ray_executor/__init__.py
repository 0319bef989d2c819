"""Ray as the executor: a Ray driver that acts for a pool's workers, and the actors that do their work."""
