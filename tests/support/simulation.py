"""A seeded simulation: the real coordinator, among model workers and trainers that act in a random order.

Elements are real, so every output is compared with debug mode's. Their sizes and times are invented.
"""

import gc
import random
from collections import Counter, deque
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from feedline import Dataset
from feedline.compile.sharing import with_reader_id
from feedline.debug import LocalJob
from feedline_engine.evaluator import Evaluator
from feedline_engine.operators.expanding import Filter
from feedline_engine.operators.trainers import Share
from feedline_engine.operators.tuning import runtime_for
from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import transform
from feedline_engine.plan_codec import encode_plan
from feedline_engine.resume import Journal
from feedline_engine.runtime import Item, inside_pipeline
from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.hashing import Pass
from feedline_protocol.refs import Refs, Stored
from feedline_protocol.shm.segments import MEMORY_HEAP, SPILL_HEAP, address_of
from feedline_protocol.shm.writing import INLINE
from feedline_server import commands as c
from feedline_server.coordinator.coordinator import Coordinator
from feedline_server.coordinator.launching import launch_for, worker_variables
from feedline_server.memory.blocks import State

ENVIRONMENTS = [m.Environment("python", (), folder, {}, {}, {}) for folder in ("/", "/other")]
MOST_EVENTS, MOST_WAKES = 20_000, 200
MOST_DEATHS = 6  # a few more in a row rightly fail a job


def kept(n):
    return n % 3 != 1


def inner(n):
    return Dataset.range(100 * n, 100 * n + n % 4)


def tokens(n):
    return np.full(n % 4 + 1, n)


def total(state, n):
    return state + n, 100 * state + n


def filtered(n):
    return Dataset.range(n).filter(kept)


def among_ranks(rank):
    return filtered(11).shuffle(3, 1).distribute(rank, 2, "pad")


#: Each takes a reader's rank, 0 or 1.
PIPELINES = {
    "indexed": lambda _: Dataset.range(16).shuffle(None, 1).batch(2),
    "empty": lambda _: filtered(0),
    "filter": lambda _: filtered(9),
    "filter of stored rows": lambda _: Dataset.range(4).flat_map(inner).filter(kept).batch(2),
    "flat_map": lambda _: Dataset.range(6).flat_map(inner),
    "interleave": lambda _: Dataset.range(6).interleave(inner, 3, 2),
    "pack": lambda _: Dataset.range(6).map(tokens).pack(5),
    "buckets": lambda _: Dataset.range(8).map(tokens).bucket_by_sequence_length(len, [3], [3, 2]),
    "scan": lambda _: filtered(6).scan(0, total),
    "two scans": lambda _: Dataset.range(4).scan(0, total).scan(1, total).repeat(2),
    "cache": lambda _: filtered(6).cache().repeat(2),
    "cached scan": lambda rank: Dataset.range(6).scan(0, total).cache().take(3 + 9 * rank),
    "shuffle buffer": lambda _: filtered(11).shuffle(4, 1).batch(2),
    "endless repeat": lambda _: filtered(4).repeat().take(8),
    "take_while": lambda _: Dataset.counter().take_while(lambda n: n < 6),
    "mixture": lambda _: Dataset.sample_from_datasets([filtered(6), Dataset.range(50, 54)], seed=1),
    "zip": lambda _: Dataset.zip(filtered(9), Dataset.range(4).flat_map(inner)),
    "distribute": among_ranks,
    "share": lambda _: Dataset.range(12).shuffle(None, 1).share("all"),
    "share of stages": lambda _: Dataset.range(6).interleave(inner, 2).shuffle(3, 1).share("stages").batch(2),
    "share of a cache": lambda _: filtered(6).cache().share("cached"),
    "share in step": lambda _: filtered(9).share("step", consumers=2, timeout=20),
    "scan of a cache": lambda _: filtered(6).cache().scan(0, total),
    "cache twice at once": lambda _: Dataset.zip(*(filtered(6).cache().skip(n) for n in (0, 2))),
    "scan of a share": lambda _: filtered(7).share("scanned").scan(0, total),
    "share of a scan": lambda _: Dataset.range(6).scan(0, total).share("sums").prefetch(1),
    "cache of a share": lambda _: filtered(6).share("kept").cache(),
    "repeated share": lambda rank: filtered(4).share("again").repeat().take(5 + 3 * rank),
    "distribute a cache": lambda rank: filtered(6).cache().distribute(rank, 2).repeat(2),
    "scan of a share in step": lambda _: filtered(7).share("both", consumers=2, timeout=20).scan(0, total),
    "split": lambda _: filtered(11).share("split", "split"),
}


@cache
def plan_of(name, rank):
    return transform(PIPELINES[name](rank)._prepared_plan(), partial(with_reader_id, rank))


@cache
def expected(name, rank, epoch):
    job = LocalJob(plan_of(name, rank), epoch, plan_of(name, rank))
    return [plain(value) for _, values in iter(job.next_elements, None) for value in values]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def addresses_in(part):
    """The segments that references point into."""
    if isinstance(part, Stored):
        return set(part.addresses.tolist())
    if isinstance(part, Refs | dict):
        part = tuple(part.wire_fields() if isinstance(part, Refs) else part.values())
    return set().union(*map(addresses_in, part)) if type(part) is tuple else set()


class Heaps:
    """Stands in for the heaps' files. A segment is lost once its extent is given out again or discarded."""

    def __init__(self):
        self.segments = {}  # by address: file, start, stop and items

    def erase(self, file, offset, size):
        lost = {
            address
            for address, (other, start, stop, _) in self.segments.items()
            if other == file and start < offset + size and offset < stop
        }
        for address in lost:
            del self.segments[address]
        return lost

    def write(self, place, items):
        address = address_of(place.file, place.offset)
        self.segments[address] = place.file, place.offset, place.offset + place.size, items
        return address

    def items(self, refs):
        refs = refs.row_by_row()
        return [self.segments[a][3][row] for a, row in zip(refs.addresses.tolist(), refs.rows, strict=True)]

    def values(self, refs, copy, allocate):
        return [item.value for item in self.items(refs)]

    def trace(self, refs):
        keys, sources, records = zip(*((i.key, i.source, i.record) for i in self.items(refs)), strict=True)
        return np.array(keys, np.uint64), np.array(sources), np.array(records)


class Worker:
    _expansions = {}  # noqa: RUF012  (inner datasets are slow to start, and the same in every schedule)

    def __init__(self, world, number):
        self.world, self.number, self.rng = world, number, world.rng
        self.inbox, self.evaluators, self.cursors = deque(), {}, {}
        self.being_killed = False
        self.block, self.segments = None, set()  # that its task uses
        self._steps = self._start()

    @property
    def can_act(self):
        return self._steps or self.inbox or self.being_killed

    def receive(self, message):
        if isinstance(message, m.Task):
            assert not any(isinstance(earlier, m.Task) for earlier in self.inbox), "two tasks at once"
            self.segments = addresses_in(message.refs)
            assert self.segments <= self.world.heaps.segments.keys(), (
                "a task refers to a segment that is gone"
            )
            if self.segments:  # or the copy here would keep them allocated
                message = codec.decode(codec.encode(message))
            if message.block and message.action == m.Action.DELIVER:
                self.world.grant_block(self, message.block)
        self.inbox.append(message)

    def act(self):
        if self.being_killed and (self.rng.random() < 0.5 or not (self._steps or self.inbox)):
            return self.die()
        while not self._steps and self.inbox:
            match message := self.inbox.popleft():
                case m.Load():
                    plan = self.world.plans[id(message.plan)][1]
                    self.evaluators[message.job] = Evaluator(runtime_for(plan), self.world.heaps)
                case m.Forget():
                    for job in message.jobs:
                        del self.evaluators[job]
                    for cursor in message.cursors:
                        self.cursors.pop(cursor, None)
                case m.Task():
                    self._steps = self._run(message)
        if self._steps and (last := next(self._steps)):
            self._steps, self.block, self.segments = None, None, set()
            self.world.handle(c.FromWorker(self.number, last))

    def die(self):
        self.world.seen["death in a task" if self._steps else "death at rest"] += 1
        del self.world.workers[c.worker_routing_id(self.number)]
        self.world.handle(c.WorkerLost(self.number, -9))

    def _start(self):
        yield m.Ready()

    def _run(self, task):
        """Yield None wherever others may come between, and then the outcome."""
        world, rng, evaluator = self.world, self.rng, self.evaluators[task.job]
        node = evaluator.runtime.nodes[task.node]
        count = rng.randint(1, len(task.refs)) if rng.random() < 0.2 else len(task.refs)
        world.seen["handed back"] += count < len(task.refs)
        refs = evaluator.resolve(task.refs)[:count]
        items = evaluator.items(refs, evaluator.values(refs))
        done = m.Done(count, count, seconds=count * world.pace * rng.choice((0.5, 1, 1, 8)))
        if task.action == m.Action.EXPAND:
            items = self._expand(task, node, evaluator.runtime, items, done)
        elif task.action == m.Action.MEASURE:
            done.measures = tuple(node.measured(evaluator.runtime, item) for item in items)
        filters = task.action == m.Action.EXPAND and isinstance(node, Filter)
        done.size = len(items) * min(world.budget, world.row_bytes * rng.choice((1, 1, 1, 2, 5)))
        if task.action == m.Action.DELIVER:
            done.tables = ((count, [plain(item.value) for item in items]),)
            for nbytes in (done.size // 2, done.size)[rng.random() < 0.8 :]:
                if nbytes > (world.files[self.block] if self.block else INLINE):
                    if not self._reserve(nbytes):
                        yield None
                        yield m.Abandoned(None)
                    yield None
            if self.block:
                world.contents[self.block] = done.tables
        elif filters and isinstance(refs, Stored) and items and rng.random() < 0.5:
            done.kept = np.flatnonzero(done.counts)
        elif items:
            fits = task.block and task.block.size >= done.size
            world.seen["offer taken" if fits else "offer passed over"] += bool(task.block)
            if not (place := task.block if fits else self._reserve(done.size)):
                yield m.Abandoned(None)
            assert place.offset + place.size <= world.files[place.file]
            world.erase(place.file, place.offset, place.size)
            world.seen["spilled"] += place.file == SPILL_HEAP
            self.segments.add(world.heaps.write(place, items))
            yield None
        done.leaked = 1 << 40 if world.leaky and rng.random() < 0.1 else 0
        yield done

    def _reserve(self, nbytes):
        reply = self.world.handle(c.FromWorker(self.number, m.Reserve(nbytes)))
        if isinstance(reply, m.Refused):
            assert not reply.text, reply.text
            self.world.seen["refused memory"] += 1
            return None
        assert reply.size >= nbytes
        return reply

    def _expand(self, task, node, runtime, inputs, done):
        rows, counts = [], []
        parts = {number: IndexSet(held, start, 1, stop) for number, held, start, stop in task.parts}
        for number, item in enumerate(inputs):
            if (outputs := self.cursors.pop(task.cursor, None)) is None:
                self.world.seen["cursor replayed"] += task.skip > 0
                outputs = self._outputs(node, runtime, item, Pass(*task.pass_), parts.get(number))
                outputs = outputs[task.skip :]
            if node.fans_out and outputs and self.rng.random() < 0.3:
                stop = self.rng.randint(1, len(outputs))
                outputs, self.cursors[task.cursor], done.cursor_open = outputs[:stop], outputs[stop:], True
            rows += outputs
            counts.append(len(outputs))
            if done.cursor_open:
                break
        done.consumed, done.produced = len(counts) - done.cursor_open, len(rows)
        done.counts = np.array(counts, np.int32)
        return rows

    def _outputs(self, node, runtime, item, pass_, wanted):
        key = (id(node), item.value, item.key, pass_) if node.fans_out and not wanted else None
        if key in self._expansions:
            return self._expansions[key]
        given = runtime, item, pass_
        outputs = []
        with inside_pipeline({}):
            for found in node.expand_part(*given, wanted) if wanted else node.expand(*given):
                if isinstance(found, Item):
                    outputs.append(found)
                else:
                    traced = zip(found.values, found.keys.tolist(), found.records.tolist(), strict=True)
                    outputs += [Item(value, k, found.source, record) for value, k, record in traced]
        if key:
            self._expansions[key] = outputs
        return outputs


class Socket:
    """Events on their way to the coordinator. They keep their order only within one socket."""

    def __init__(self, world):
        self.world, self.can_act = world, deque()
        self.send = self.can_act.append

    def act(self):
        self.world.handle(self.can_act.popleft())

    def flush(self):
        while self.can_act:
            self.act()


@dataclass
class OpenJob:
    """A job, as its trainer sees it."""

    opened: m.Opened
    inbox: deque
    taken: int = 0


class Trainer:
    def __init__(self, world, name, rank):
        self.world, self.rng, self.name, self.rank = world, world.rng, name, rank
        self.number, self.plan = world.coordinator.new_id(), plan_of(name, rank)
        self.control, self.data = Socket(world), Socket(world)
        self.job, self.held, self.got = None, [], []
        self.stalled = self.gone = self.finished = self.waited = False
        self.environment = ENVIRONMENTS[self.rng.random() < 0.1]
        self.keeps = self.rng.choice((0, 0, 1, 2, 99))
        shares = [node for node in self.plan.walk() if isinstance(node, Share) and node.group]
        self.splits = any(node.mode == "split" for node in shares)
        self.in_step = any(node.consumers for node in shares)
        self._ask(m.Hello(self.number))
        upload = cache(lambda _: self._ask(m.Upload(m.PickledPayload(b""))).payload)
        self.skeleton = encode_plan(self.plan, lambda node: upload(node.payload))
        world.plans[id(self.skeleton)] = self.skeleton, self.plan
        for node in shares:
            self._ask(m.Join(node.group, name, (), upload(node.payload)))
        self._steps = self._live()

    @property
    def can_act(self):
        if self.job and not self.job.inbox:
            self.waited = True
            return False
        return not self.gone and not self.stalled

    def act(self):
        next(self._steps, None)

    def die(self):
        self.gone, self.job = True, None
        self.control.send(c.ClientLost(self.number))

    def close(self):
        job, self.job = self.job, None
        self.control.send(c.FromClient(self.number, m.Close(job.opened.job, job.taken)))

    def _live(self):
        rng = self.rng
        next_epoch_delay = None if self.splits or self.in_step else rng.choice((None, 0.0, 0.0, 0.02))
        epoch = 0
        for _ in range(1 if self.splits else rng.choice((1, 1, 1, 1, 2))):
            yield from self._read(epoch, next_epoch_delay)
            epoch += rng.choice((1, 1, 1, 0))
            yield
        self._release(rng.choice((0, 99)))
        self.die()

    def _read(self, epoch, next_epoch_delay):
        wanted, self.got = expected(self.name, self.rank, epoch), []
        progress_events, start, operator_states = [], 0, {}
        self._open(m.Open(self.skeleton, epoch, self.environment, next_epoch_delay=next_epoch_delay))
        while True:
            yield
            if not self.job:  # it was closed early
                return
            match message := self.job.inbox.popleft():
                case m.Delivery():
                    self._take(message)
                    progress_events += message.progress_events
                    assert self.splits or self.got == wanted[: len(self.got)], f"{self.got} is not {wanted}"
                case m.End():
                    assert self.splits or self.got == wanted, f"{self.got} ends before {wanted}"
                    self.finished = True
                    return self.close()
                case m.Evicted():
                    self.world.seen["evicted"] += 1
                    journal = Journal(self.plan, epoch, start, operator_states)
                    journal.add(progress_events, len(self.got))
                    progress_events, start = [], len(self.got)
                    operator_states = journal.operator_states(start)
                    self.close()
                    self._open(m.Open(self.skeleton, epoch, self.environment, start, operator_states))
                case m.Refused():
                    raise AssertionError(message.text)

    def _open(self, request):
        self.control.flush()
        running = set(self.world.coordinator.scheduler.jobs)
        opened = self._ask(request)
        self.world.seen["next epoch adopted"] += opened.job in running
        self.job = OpenJob(opened, self.world.inboxes.setdefault(opened.token, deque()))
        self.world.tokens[opened.job] = opened.token
        self.data.send(c.FromIterator(opened.token, m.Credit(0)))

    def _take(self, delivery):
        self.got += [value for _, values in delivery.tables for value in values]
        self.job.taken += 1
        self.data.send(
            c.FromIterator(self.job.opened.token, m.Credit(self.job.taken, 0.01 * self.waited, 0.01))
        )
        self.waited = False
        if delivery.block:
            assert self.world.contents[delivery.block] is delivery.tables, "a block was overwritten"
            self.held.append(delivery.block)
        self._release(self.keeps)

    def _release(self, keeping):
        while len(self.held) > keeping:
            block = self.held.pop(self.rng.randrange(len(self.held)))
            self.control.send(c.FromClient(self.number, m.Release((block,), self.rng.random() < 0.05)))

    def _ask(self, message):
        return self.world.handle(c.FromClient(self.number, message))


class World:
    def __init__(self, seed, seen):
        rng = self.rng = random.Random(seed)
        self.seen, self.now, self.events, self.deaths = seen, 1.0, 0, 0
        self.budget = rng.choice((1 << 17, 1 << 19, 1 << 21, 1 << 30))
        self.row_bytes, self.pace = rng.choice((100, 12_000, 40_000)), rng.choice((1e-4, 1e-4, 0.004, 0.05))
        self.trouble, self.leaky = rng.choice((0, 0.03, 0.1)), rng.random() < 0.15
        self.workers, self.trainers, self.wakes, self.heaps = {}, [], set(), Heaps()
        self.plans, self.inboxes, self.tokens = {}, {}, {}
        self.files, self.contents, self.leased = {}, {}, {}  # sizes; deliveries; tokens and turns
        self.sent, self.speeds = Counter(), {}
        self.coordinator = Coordinator(rng.choice((1, 2, 2, 3, 4)), self.budget, {"pid": 1, "address": ""})
        self._carry_out(self.coordinator.start(launch_for("python", worker_variables({}, {})), self.now))

    def run(self):
        rng, name = self.rng, self.rng.choice(list(PIPELINES))
        together = any(word in name for word in ("share", "split", "distribute", "cache"))
        for number in range(rng.choice((2, 2, 2, 2, 3) if together else (1, 1, 1, 1, 2, 3))):
            other = rng.random() < (0.1 if together else 0.7)
            self.trainers.append(Trainer(self, rng.choice(list(PIPELINES)) if other else name, number % 2))
        sockets = [socket for trainer in self.trainers for socket in (trainer.control, trainer.data)]
        while True:
            able = [actor for actor in (*self.workers.values(), *self.trainers, *sockets) if actor.can_act]
            self.now += 0.001
            if self.wakes and min(self.wakes) <= self.now and (not able or rng.random() < 0.3):
                self._wake()
            elif able and rng.random() < self.trouble:
                self._make_trouble()
            elif able:
                # Lasting differences in speed find races that even chances would not.
                speeds = [
                    self.speeds.get(a) or self.speeds.setdefault(a, 6 ** rng.randrange(3)) for a in able
                ]
                rng.choices(able, speeds)[0].act()
            elif not self._go_on_from_rest():
                break
        self._check_splits()
        self._check_nothing_is_left()

    def handle(self, event):
        """Return the reply, if there is one."""
        self.events += 1
        assert self.events < MOST_EVENTS, "the schedule never ends"
        if isinstance(event, c.FromClient) and isinstance(event.message, m.Release):
            del self.leased[event.message.blocks[0]]
        elif isinstance(event, c.FromClient) and isinstance(close := event.message, m.Close):
            token = self.tokens[close.job]
            self.leased = {b: (t, n) for b, (t, n) in self.leased.items() if t != token or n <= close.taken}
            self.inboxes[token] = None
        # The event loop schedules once for all the events of a turn.
        unscheduled = not isinstance(event, c.Woken | c.Tick) and self.rng.random() < 0.3
        if unscheduled:
            self.wakes.add(self.now)
        commands = self.coordinator.handle_events([event], self.now)
        reply = self._carry_out(commands if unscheduled else commands + self.coordinator.schedule(self.now))
        self._check_accounting()
        return reply

    def grant_block(self, worker, file):
        assert file.file not in self.leased, "a block is written while it is leased"
        assert all(w is worker or w.block != file.file for w in self.workers.values()), "two write one block"
        assert self.files[file.file] == file.size
        worker.block, self.contents[file.file] = file.file, None

    def erase(self, file, offset, size):
        lost = self.heaps.erase(file, offset, size)
        assert not any(lost & worker.segments for worker in self.workers.values()), (
            "a segment in use is reused"
        )

    def _carry_out(self, commands):
        reply = None
        for command in commands:
            match command:
                case c.Send(address, message) if address in self.workers:
                    self.workers[address].receive(message)
                case c.Send(token, message) if self.inboxes.get(token) is not None:
                    self.inboxes[token].append(message)
                    self.sent[token] += isinstance(message, m.Delivery)
                    if isinstance(message, m.Delivery) and message.block:
                        assert message.block not in self.leased, "a block is leased twice"
                        self.leased[message.block] = token, self.sent[token]
                case c.Reply(peer, _, reply):
                    if isinstance(reply, m.File) and reply.file not in (MEMORY_HEAP, SPILL_HEAP):
                        self.grant_block(self.workers[c.worker_routing_id(peer)], reply)
                case c.Wake():
                    self.wakes.add(self.now + command.after)
                case c.Spawn(number):
                    self.workers[c.worker_routing_id(number)] = Worker(self, number)
                case c.Kill(number):
                    self.workers[c.worker_routing_id(number)].being_killed = True
                case c.ResizeFile(file, size):
                    assert file not in self.leased, "a block is resized while it is leased"
                    self.files[file] = size
                case c.CloseFile(file):
                    del self.files[file]
                case c.DiscardPages(file, offset, size):
                    self.erase(file, offset, size)
                case c.Disconnect():
                    raise AssertionError(f"an honest client was refused: {commands}")
        return reply

    def _wake(self):
        """With nothing else happening, the coordinator must come to rest."""
        for _ in range(MOST_WAKES):
            self.wakes = {due for due in self.wakes if due > self.now}
            self.handle(c.Woken())
            if not self.wakes or min(self.wakes) > self.now or self.rng.random() < 0.005:
                return
        raise AssertionError("the coordinator wakes itself without end")

    def _tick(self, seconds):
        self.now += seconds
        self.handle(c.Tick())

    def _make_trouble(self):
        rng, trainer = self.rng, self.rng.choice(self.trainers)
        kind = rng.choice(("worker", "worker", "worker", "tick", "tick", "stall", "stall", "close", "death"))
        if kind == "worker" and self.workers and self.deaths < MOST_DEATHS:
            self.deaths += 1
            workers = list(self.workers.values())
            rng.choices(workers, [1 + 4 * bool(w.can_act) + 20 * bool(w.cursors) for w in workers])[0].die()
        elif kind == "tick":
            for worker in list(self.workers.values()):
                self.handle(c.FromWorker(worker.number, m.Alive()))
            self._tick(rng.choice((0.03, 0.5, 1.1, 6)))
        elif kind == "stall":
            trainer.stalled = not trainer.gone
        elif kind == "close" and trainer.job:
            self.seen["closed early"] += 1
            trainer.close()
        elif kind == "death" and not trainer.gone:
            self.seen["trainer died"] += 1
            trainer.die()

    def _go_on_from_rest(self):
        """Nobody can act. Only readers in step may be waiting, for each other or for their time-out."""
        left = [trainer for trainer in self.trainers if not trainer.gone]
        waiting = [trainer for trainer in left if trainer.job and not trainer.job.inbox]
        for trainer in waiting:
            assert trainer.in_step, f"a reader of {trainer.name!r} is stalled after {trainer.got}"
        if stalled := [trainer for trainer in left if trainer.stalled]:
            self.rng.choice(stalled).stalled = False
        elif waiting:
            assert self.now < 1000, "readers in step wait past their time-out"
            self._tick(21)
        return bool(left)

    def _check_accounting(self):
        memory = self.coordinator.memory
        blocks = memory.blocks.by_id
        sizes = {file: size for file, size in self.files.items() if file not in (MEMORY_HEAP, SPILL_HEAP)}
        assert sizes == {number: block.size for number, block in blocks.items()}
        assert memory.blocks.total_bytes == sum(sizes.values())
        assert memory.blocks.free_bytes == sum(b.size for b in blocks.values() if b.state is State.FREE)
        assert all(blocks[number].state is State.LEASED for number in self.leased if number in blocks)
        writing = {worker.block for worker in self.workers.values() if worker.block}
        assert writing == {number for number, block in blocks.items() if block.state is State.WRITING}
        for heap in (memory.heap, memory.spill):
            assert 0 <= heap.live_bytes <= self.files.get(heap.file, 0) - heap.warm_bytes
        assert memory.heap.live_bytes <= self.budget

    def _check_splits(self):
        if readers := [trainer for trainer in self.trainers if trainer.splits]:
            got, whole = sorted(v for reader in readers for v in reader.got), expected(readers[0].name, 0, 0)
            assert len(set(got)) == len(got), f"a split gave an element twice: {got}"
            assert got == whole or not all(reader.finished for reader in readers), f"a split gave only {got}"

    def _check_nothing_is_left(self):
        for _ in range(2):
            self._tick(11)
            while able := [worker for worker in self.workers.values() if worker.can_act]:
                able[0].act()
        coordinator, memory = self.coordinator, self.coordinator.memory
        assert not coordinator.scheduler.jobs
        assert not coordinator.payloads.by_id
        assert (memory.used, memory.spill.live_bytes, memory.spill.warm_bytes) == (0, 0, 0)
        assert [pool.users for pool in coordinator.pools.pools] == [0]
        assert len(self.workers) == coordinator.pools.size
        assert not any(worker.cursors or worker.evaluators for worker in self.workers.values())


def simulate(seeds):
    """Run a schedule for each seed, and return how often each rare thing happened."""
    seen = Counter()
    gc.disable()  # segments must be freed without it, and its timing would make a seed unrepeatable
    try:
        for seed in seeds:
            world = World(seed, seen)
            try:
                world.run()
            except Exception as error:
                names = [trainer.name for trainer in world.trainers]
                error.add_note(f"At event {world.events} over {names}. Repeat with simulate([{seed}]).")
                raise
            seen["events"] += world.events
            gc.collect(0)
    finally:
        gc.enable()
    return seen
