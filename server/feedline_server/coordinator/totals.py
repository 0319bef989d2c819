"""Counts since the daemon started. They only grow."""

from dataclasses import dataclass


@dataclass(slots=True)
class Totals:
    tasks: int = 0
    elements_delivered: int = 0  # by jobs that have ended; those that are open keep their own count
    trainer_wait_seconds: float = 0.0
    worker_deaths: int = 0
    skipped_elements: int = 0
