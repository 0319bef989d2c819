"""Jobs take turns fairly, and pools grow only into free cores."""

from collections import Counter
from dataclasses import dataclass
from itertools import count

from feedline_server.commands import Launch
from feedline_server.coordinator.pools import Pool, Pools
from feedline_server.coordinator.scheduler import Turns

LAUNCH = Launch("python", ())


@dataclass(eq=False)
class Job:
    id: int
    pool: Pool
    used_seconds: float = 0.0
    running: int = 0


def test_jobs_that_start_one_after_another_get_equal_shares():
    turns, pool = Turns(), Pool(LAUNCH, idle={1: None})

    def serve():
        job = turns.first(cores_free=True)
        turns.note_served(job)
        job.used_seconds += 0.01
        turns.join(job)
        return job.id

    turns.join(Job(0, pool, used_seconds=100))
    for number in range(1, 64):
        serve()
        turns.join(Job(number, pool))
    served = Counter(serve() for _ in range(6400))
    assert len(served) == 64 and max(served.values()) - min(served.values()) <= 12


def test_many_waiting_pools_start_no_more_workers_than_there_are_free_cores():
    pools = Pools(8, count(1).__next__, lambda command: None)
    waiting = [Pool(LAUNCH) for _ in range(20)]
    for pool in waiting:
        pools.want(pool, 1)
        for worker in pool.workers.values():
            worker.ready = True
    for _ in range(2):
        pools.grow(waiting, free_cores=3)
    assert len(pools.workers) == 23


def test_a_trainer_that_replaces_one_of_many_starts_with_a_share_of_the_cores():
    pools = Pools(8, count(1).__next__, lambda command: None)
    running = [Pool(LAUNCH, environment=object(), users=1) for _ in range(4)]
    pools.pools += running
    sizes = []
    for pool in running:
        pools.release(pool)
        sizes.append(len(pools.workers))
    assert sizes == [2, 3, 4, 8]
