"""Turns the plan that a user wrote into the plan that an iteration runs. `passes.py` lists the steps in order."""
