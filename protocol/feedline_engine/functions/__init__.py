"""Makes a user's function compute in a worker what it would compute in the trainer."""
