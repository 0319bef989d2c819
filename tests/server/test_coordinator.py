"""The coordinator as a state machine: a race is a list of events."""

from dataclasses import replace
from pathlib import Path

import pytest

from feedline import Dataset
from feedline_engine.plan_codec import encode_plan
from feedline_engine.process.crashes import LOST_WITH_NODE
from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_server import commands as c
from feedline_server.coordinator.coordinator import Coordinator
from feedline_server.coordinator.launching import launch_for, worker_variables

ENVIRONMENT = m.Environment("python", (), "/", {}, {}, {})


class Bench:
    def __init__(self, workers, budget=1 << 30):
        self.state = Coordinator(workers, budget, {"pid": 1, "address": "here"})
        spawned = self.state.start(launch_for("python", worker_variables({}, {})), 0.0)
        self.workers = [command.worker for command in spawned]
        for worker in self.workers:
            self.handle(c.FromWorker(worker, m.Ready()))

    def handle(self, event, kind=m.Message):
        self.commands = self.state.handle(event, 0.0)
        return [command for command in self.commands if isinstance(getattr(command, "message", None), kind)]

    def open(self, dataset, client=None):
        if not client:
            client = self.state.new_id()
            self.handle(c.FromClient(client, m.Hello(7)))
        (uploaded,) = self.handle(c.FromClient(client, m.Upload(m.PickledPayload(b"opaque"))))
        plan = encode_plan(dataset._prepared_plan(), lambda _: uploaded.message.payload)
        sent = self.handle(c.FromClient(client, m.Open(plan, 0, ENVIRONMENT)))
        (opened,) = (command.message for command in sent if isinstance(command.message, m.Opened))
        self.handle(c.FromIterator(opened.token, m.Credit(0)))
        return client, opened, [command for command in sent if isinstance(command.message, m.Task)]

    def finish(self, task, kind, size=0):
        worker = int(task.routing_id[1:])
        if size:
            self.handle(c.FromWorker(worker, m.Reserve(size)))
        count = len(task.message.refs)
        return self.handle(c.FromWorker(worker, m.Done(count, count, size, seconds=1.0)), kind)


def test_a_lost_workers_task_goes_to_another():
    bench = Bench(workers=2)
    _, _, (task,) = bench.open(Dataset.range(1))
    (again,) = bench.handle(c.WorkerLost(int(task.routing_id[1:]), -9), m.Task)
    assert again.routing_id != task.routing_id
    assert again.message == replace(task.message, announces_calls=True)
    assert sum(isinstance(command, c.Spawn) for command in bench.commands) == 1


def test_a_worker_that_is_being_killed_gets_no_new_task():
    bench = Bench(workers=1)
    client, opened, (orphan,) = bench.open(Dataset.range(1))
    bench.handle(c.FromClient(client, m.Close(opened.job, 0)))
    bench.open(Dataset.range(1))
    killed = [command for now in (1.0, 3.0) for command in bench.state.handle(c.Tick(), now)]
    assert c.Kill(bench.workers[0]) in killed
    assert bench.finish(orphan, m.Task) == []


def test_a_ray_pool_follows_the_clusters_cpus_and_leaves_local_cores_free():
    bench = Bench(workers=1)
    client = bench.state.new_id()
    bench.handle(c.FromClient(client, m.Hello(7)))
    (uploaded,) = bench.handle(c.FromClient(client, m.Upload(m.PickledPayload(b"opaque"))))
    plan = encode_plan(Dataset.range(99)._prepared_plan(), lambda _: uploaded.message.payload)
    on_ray = replace(ENVIRONMENT, executor="ray", cluster=m.Cluster("head:1"))
    assert not bench.handle(c.FromClient(client, m.Open(plan, 0, on_ray)))
    (driver,) = bench.commands
    assert bench.handle(c.FromWorker(driver.worker, m.Capacity(3)), m.Opened)
    actors = [command.worker for command in bench.commands if isinstance(command, c.SpawnActor)]
    bench.handle(c.WorkerStarted(actors[1], 41))
    assert [worker["pid"] for worker in bench.state.clients.status()["workers"]] == [41]
    assert [len(bench.handle(c.FromWorker(actor, m.Ready()), m.Task)) for actor in actors] == [1, 1, 1]
    _, _, local_tasks = bench.open(Dataset.range(9))
    assert len(local_tasks) == 1
    bench.handle(c.FromWorker(driver.worker, m.Capacity(2)))
    bench.handle(c.WorkerLost(actors[0], LOST_WITH_NODE))
    assert not any(isinstance(command, c.SpawnActor) for command in bench.commands)


def test_a_ray_driver_that_never_joins_is_killed_and_the_open_is_refused():
    bench = Bench(workers=1)
    client = bench.state.new_id()
    bench.handle(c.FromClient(client, m.Hello(7)))
    (uploaded,) = bench.handle(c.FromClient(client, m.Upload(m.PickledPayload(b"opaque"))))
    plan = encode_plan(Dataset.range(9)._prepared_plan(), lambda _: uploaded.message.payload)
    on_ray = replace(ENVIRONMENT, executor="ray", cluster=m.Cluster("head:1"))
    bench.handle(c.FromClient(client, m.Open(plan, 0, on_ray)))
    (driver,) = bench.commands
    assert [bench.state.handle(c.Tick(), now) for now in (1.0, 52.0)] == [[], [c.Kill(driver.worker)]]
    (refused,) = bench.handle(c.WorkerLost(driver.worker, -9), m.Refused)
    assert refused.message.text == "cannot use the Ray at head:1. It was not ready after 50 s."


def test_results_wait_for_their_turn():
    bench = Bench(workers=2)
    _, _, (first, second) = bench.open(Dataset.range(2))
    assert bench.finish(second, m.Delivery) == []
    assert len(bench.finish(first, m.Delivery)) == 2


def test_a_trainer_that_takes_nothing_gets_only_its_window():
    bench = Bench(workers=2)
    _, opened, tasks = bench.open(Dataset.range(1000))
    finished = 0
    while tasks:
        tasks += bench.finish(tasks.pop(0), m.Task)
        finished += 1
    assert finished == 4
    assert len(bench.handle(c.FromIterator(opened.token, m.Credit(1)), m.Task)) == 1


def test_a_block_that_is_written_as_its_client_dies_is_freed_afterwards():
    bench = Bench(workers=1)
    client, _, (task,) = bench.open(Dataset.range(1))
    bench.handle(c.FromWorker(bench.workers[0], m.Reserve(1 << 20)))
    bench.handle(c.ClientLost(client))
    assert bench.state.memory.used == 1 << 20
    bench.finish(task, m.Delivery)
    assert bench.state.memory.used == 0


def test_a_leased_block_is_never_truncated_when_its_client_is_lost():
    bench = Bench(workers=1)
    client, _, (task,) = bench.open(Dataset.range(1))
    (delivery,) = bench.finish(task, m.Delivery, size=1 << 20)
    bench.handle(c.FromIterator(delivery.routing_id, m.Credit(1)))
    bench.handle(c.ClientLost(client))
    assert c.CloseFile(delivery.message.block) in bench.commands
    assert not any(isinstance(command, c.ResizeFile) for command in bench.commands)


def test_releasing_anothers_block_is_refused():
    bench = Bench(workers=1)
    _, _, (task,) = bench.open(Dataset.range(1))
    (delivery,) = bench.finish(task, m.Delivery, size=1 << 20)
    other, _, _ = bench.open(Dataset.range(0))
    assert bench.handle(c.FromClient(other, m.Release((delivery.message.block,))), m.Refused)
    assert c.Disconnect(other) in bench.commands
    assert bench.state.memory.blocks.free_bytes == 0


def test_workers_that_cannot_start_fail_the_job_and_are_not_restarted():
    bench = Bench(workers=1)
    _, _, (task,) = bench.open(Dataset.range(1))
    bench.handle(c.WorkerLost(int(task.routing_id[1:]), -9))
    (spawn,) = (command for command in bench.commands if isinstance(command, c.Spawn))
    bench.handle(c.WorkerWrote(spawn.worker, 2, "ImportError: numpy"))
    (refused,) = bench.handle(c.WorkerLost(spawn.worker, 1), m.Refused)
    assert "ImportError: numpy" in refused.message.text
    assert not any(isinstance(command, c.Spawn) for command in bench.commands)


@pytest.mark.parametrize("name", m.MESSAGES)
def test_the_protocol_page_covers_every_message(name):
    page = Path(__file__).parents[2].joinpath("docs", "internals", "protocol.md").read_text()
    assert f"`{name}`" in page
    assert f"version {codec.VERSION}" in page


def test_one_credit_and_one_release_may_stand_for_several_deliveries():
    bench = Bench(workers=3)
    client, opened, tasks = bench.open(Dataset.range(3))
    blocks = tuple(bench.finish(task, m.Delivery, size=1 << 16)[0].message.block for task in tasks)
    bench.handle(c.FromClient(client, m.Release(blocks)))
    bench.handle(c.FromIterator(opened.token, m.Credit(3, 0.0, 0.5)))
    assert bench.state.memory.blocks.in_use == 0
    assert bench.state.scheduler.jobs[opened.job].output.received == 3


def test_a_worker_that_stood_in_for_a_hung_one_is_retired():
    bench = Bench(workers=1)
    client, _, (hung,) = bench.open(Dataset.range(1))
    bench.open(Dataset.range(1), client)
    (spawn,) = (each for each in bench.state.handle(c.Tick(), 20.0) if isinstance(each, c.Spawn))
    (task,) = bench.handle(c.FromWorker(spawn.worker, m.Ready()), m.Task)
    assert bench.finish(task, m.Delivery) and bench.finish(hung, m.Delivery)
    assert not bench.state.handle(c.Tick(), 30.0)
    (kill,) = bench.state.handle(c.Tick(), 90.0)
    bench.handle(c.WorkerLost(kill.worker, -9))
    assert len(bench.state.pools.workers) == 1


def test_tasks_that_started_before_any_size_was_known_count_against_the_budget():
    bench = Bench(workers=4)
    _, _, tasks = bench.open(Dataset.range(99).model(ram_budget=4 << 20))
    assert len(tasks) == 4
    assert bench.finish(tasks[0], m.Task, size=1 << 20) == []
