"""What is settled as an iteration starts. `passes.py` gives the order; each other file is one concern."""
