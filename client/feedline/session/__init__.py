"""A trainer's side of the conversation with a daemon."""
