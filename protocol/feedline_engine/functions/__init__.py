"""What it takes for a user's function to compute in a worker what it would compute in the trainer."""
