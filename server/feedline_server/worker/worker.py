"""What a worker does with each message."""

import os
import pickle
import secrets
import sys
import traceback
from contextlib import suppress
from math import inf
from time import perf_counter

from feedline_protocol.errors import DaemonError, FeedlineError
from feedline_protocol.failure import Disagreement
from feedline_protocol.plan import Node
from feedline_protocol.reporting.statistics import first_shown
from feedline_protocol.runtime import Verdict, enter_worker, seed_global_generators
from feedline_protocol.stamps import imported_sources
from feedline_protocol.transport import messages as m
from feedline_protocol.transport import wire
from feedline_server.worker.channel import Notices
from feedline_server.worker.expansion import Expander
from feedline_server.worker.growth import Growth
from feedline_server.worker.plans import Plans
from feedline_server.worker.storage import NoRoom, Storage
from feedline_server.worker.tasks import deliver, store
from feedline_server.worker.threads import ThreadedEvaluator
from feedline_server.worker.watchdog import Watchdog


class Worker:
    def __init__(self, control: Notices, storage: Storage) -> None:
        self._control = control
        self._storage = storage
        self._plans = Plans(self._storage)
        self._expander = Expander(self._storage)
        self._watchdog, self._growth = Watchdog(control), Growth()
        self._module_count = 0

    def handle(self, message: m.Message) -> m.Message | None:
        match message:
            case m.Task():
                return self._answer(message)
            case m.Load():
                self._plans.add(message)
            case m.Forget():
                self._expander.forget(message.cursors)
                self._plans.forget(message)
                self._storage.forget(message.files)
            case m.Adopt(environment):
                os.environ.clear()
                os.environ.update(environment.variables)
                sys.path[:] = [
                    *environment.path,
                    *(entry for entry in sys.path if entry not in environment.path),
                ]
                with suppress(OSError):  # then only relative paths fail, as they would in the trainer
                    os.chdir(environment.folder)
        return None

    def _answer(self, task: m.Task) -> m.Message:
        try:
            with self._watchdog.watching(self._plans.patience[task.job]) as watch:
                evaluator = self._load(task.job)
                watch.runtime = evaluator.runtime
                done = self._run(task, evaluator)
            done.leaked = self._growth.after_task((self._plans.kinds[task.job], task.node))
            return done
        except NoRoom as refusal:
            return m.Abandoned(m.Refused("DaemonError", str(refusal)) if str(refusal) else None)
        except Disagreement as fault:
            return m.Abandoned(m.Refused("ElementError", fault.failure.summary, pickle.dumps(fault.failure)))
        except FeedlineError as error:
            return m.Abandoned(wire.refusal(error))
        except Exception:
            return m.Abandoned(wire.refusal(DaemonError(f"a worker failed:\n{traceback.format_exc()}")))
        finally:
            self._storage.end_task()
            sys.stdout.flush()
            sys.stderr.flush()

    def _load(self, job: int) -> ThreadedEvaluator:
        if self._plans.is_loaded(job) or self._plans.patience[job].timeout == inf:
            return self._plans.evaluator(job)
        self._control.notify(m.Alive(loading=True))
        evaluator = self._plans.evaluator(job)
        self._control.notify(m.Alive())
        return evaluator

    def _run(self, task: m.Task, evaluator: ThreadedEvaluator) -> m.Done:
        sources = self._note_imports()
        poisoned = {(node, key): (reason, passing) for node, key, reason, passing in task.poisoned}

        def announce(node: Node, key: int) -> Verdict | None:
            self._watchdog.announce(m.Calling(node.id, key))
            return poisoned.get((node.id, key))

        evaluator.runtime.watch = announce if task.careful else None
        evaluator.threads = task.threads | evaluator.threads
        began = perf_counter()
        enter_worker(evaluator.runtime.variables)
        # Writing the results counts as the stage's last operator's time.
        with evaluator.runtime.meter.timing(first_shown(evaluator.runtime.nodes[task.node]).id) as cost:
            if task.action == m.Action.EXPAND:
                done = self._expander.run(task, evaluator)
            else:
                done = (deliver if task.action == m.Action.DELIVER else store)(task, evaluator, self._storage)
            own_sleeps = cost.sleeps
        cost.sleeps = own_sleeps  # waiting for the daemon to give memory is not the operator's doing
        done.skipped = tuple(evaluator.runtime.skipped)
        evaluator.runtime.skipped.clear()
        done.seconds, done.readings = perf_counter() - began, evaluator.runtime.meter.take()
        done.threads = evaluator.threads
        done.sources = sources | self._note_imports()
        return done

    def _note_imports(self) -> m.Stamps:
        if len(sys.modules) == self._module_count:
            return {}
        # A module that seeds a global generator as it is imported would make all workers draw alike.
        seed_global_generators(secrets.randbits(64))
        self._module_count = len(sys.modules)
        return imported_sources()
