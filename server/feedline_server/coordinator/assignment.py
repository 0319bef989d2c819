"""A task that a worker is running, and what is known of how it goes."""

from dataclasses import dataclass

from feedline_engine.process.crashes import Call
from feedline_server.coordinator.job import Job
from feedline_server.planner.stage import Run


@dataclass(eq=False)
class Assignment:
    job: Job
    run: Run
    careful: bool
    began: float
    heard: float  # when the worker last gave a sign of life
    call: Call | None = None
    loading: bool = False
    stack_asked: bool = False
    time_out: str | None = None  # the report, once it is being killed for one
    orphaned_at: float | None = None
