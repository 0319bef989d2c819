"""A job's statistics and verdict, as `stats()` and `feedline status` show them."""

from typing import Any

from feedline_protocol.reporting.statistics import operator_facts
from feedline_protocol.reporting.verdict import judge
from feedline_server.coordinator.job import Job
from feedline_server.planner.output import OutputStage


def job_facts(job: Job, output: OutputStage, wait_share: float) -> dict[str, Any]:
    scope, tuner = job.scope, job.scope.tuner
    facts = {
        "id": job.id,
        "pipeline": job.plan.chain(),
        "rate": tuner.pace.rate,
        "wait_share": wait_share,
        "prefetch": output.prefetch_elements(),
        "operators": operator_facts(job.plan, scope.meter, job.most_running, tuner.threads),
        "stages": [stage.facts() for stage in (*scope.stages, output)],
        "choices": list(tuner.choices),
        "cores": job.services.workers,
        "most_workers": job.most_running,
        "busy_workers": min(scope.load.workers(scope.clock()), job.most_running),
        "limit": _limit(job, output),
    }
    return facts | judge(facts, wait_share)


def _limit(job: Job, output: OutputStage) -> str | None:
    """The setting that keeps it from using more workers, if one does."""
    if job.most_running < job.services.workers:
        return f"cpu_budget={job.most_running}"
    if output.bound is not None and output.bound + 1 < job.most_running and not job.scope.spread:
        return f"prefetch({output.bound})"
    fits = job.scope.read_ahead_bytes() // max(1, int(output.sizer.bytes_each))
    return "the memory budget" if fits < job.most_running else None
