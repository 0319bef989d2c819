"""Memory for a task's results: a block for a delivery, or a piece of a heap for rows."""

from feedline_protocol.messages import File, Message, Refused
from feedline_protocol.shm.writing import INLINE
from feedline_server.coordinator.pools import Worker
from feedline_server.memory.budget import Memory
from feedline_server.planner.output import OutputStage

_MARGIN = 1.15  # times the bytes that a task is expected to store


def offer(memory: Memory, worker: Worker) -> File | None:
    """Room for results like the recent ones. It goes with a task, which then seldom has to ask."""
    assert worker.assignment
    run = worker.assignment.run
    if isinstance(run.stage, OutputStage):
        return _provide_block(memory, worker, min(run.nbytes, memory.budget)) if run.nbytes > INLINE else None
    nbytes = int(run.nbytes * _MARGIN)
    if not run.stage.takes_offers or worker.pool.store or not memory.heap_has_room(nbytes):
        return None
    run.segment = memory.store(nbytes)
    return File(run.segment.heap.file, run.segment.size, run.segment.offset)


def reserve(memory: Memory, worker: Worker, nbytes: int) -> Message:
    """Answer a worker's Reserve. A refusal with no text means that its task will run again later."""
    assert worker.assignment
    job, run = worker.assignment.job, worker.assignment.run
    if run.stage.closed:
        return Refused("", "")
    if not isinstance(run.stage, OutputStage):
        run.segment = memory.store(nbytes)
        return File(run.segment.heap.file, run.segment.size, run.segment.offset)
    if nbytes > memory.budget and run.refs is not None and len(run.refs) > 1:
        run.stage.divide(run)  # it was cut when elements were smaller
        return Refused("", "")
    if nbytes > memory.budget:
        return Refused(
            "DaemonError",
            f"an element of {job.plan.short_label} needs {nbytes:,} bytes, but the daemon's whole memory budget "
            f"is {memory.budget:,}. Use smaller batches, or raise `feedline serve --memory`.",
        )
    if run.block and run.block.size >= nbytes:
        return File(run.block.id, run.block.size)
    first = run.stage.runs[0]
    # The oldest task will need as much, and it has no block if it started before sizes were known.
    spare = nbytes if first is not run and not first.block and not first.done else 0
    if nbytes + spare - (run.block.size if run.block else 0) > memory.room and not run.stage.is_awaited(run):
        run.least_bytes = nbytes
        return Refused("", "")
    return _provide_block(memory, worker, nbytes)


def _provide_block(memory: Memory, worker: Worker, nbytes: int) -> File:
    assert worker.assignment
    run = worker.assignment.run
    run.block = memory.provide(worker.assignment.job.client, run.block, nbytes, worker.id)
    run.block.writers.add(worker.id)
    return File(run.block.id, run.block.size)
