"""The coordinator: a state machine that takes events and returns commands. It does no I/O."""
