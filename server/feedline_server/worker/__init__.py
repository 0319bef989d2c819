"""A worker process: it runs one task at a time, in the environment of the trainers that it serves."""
