"""The Feedline daemon: coordinator, workers and command line."""
