"""What a worker does with each message."""

import pickle
import sys
import traceback
from math import inf
from time import perf_counter

from feedline_engine.functions import ranks
from feedline_engine.functions.seeding import RunAgain
from feedline_engine.plan import Node
from feedline_engine.process.modules import imported_sources
from feedline_engine.reporting.statistics import first_shown
from feedline_engine.runtime import Verdict, enter_worker
from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.errors import DaemonError, FeedlineError
from feedline_protocol.failure import Disagreement
from feedline_server.worker.expansion import Expander
from feedline_server.worker.lifetime import Growth
from feedline_server.worker.plans import Plans, Surroundings
from feedline_server.worker.storage import NoRoom, Notices, Storage
from feedline_server.worker.tasks import deliver, store, tracking_files
from feedline_server.worker.threads import ThreadedEvaluator
from feedline_server.worker.watchdog import Watchdog


class Worker:
    def __init__(self, control: Notices, storage: Storage) -> None:
        self._control = control
        self._storage = storage
        self._surroundings = Surroundings()
        self._plans = Plans(self._storage, self._surroundings)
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
                self._surroundings.adopt(environment)
        return None

    def _answer(self, task: m.Task) -> m.Message:
        try:
            with self._watchdog.watching(self._plans.timeouts[task.job]) as watch:
                evaluator = self._load(task.job)
                watch.runtime = evaluator.runtime
                with tracking_files(evaluator.runtime, task):
                    done = self._run(task, evaluator)
            done.leaked = self._growth.after_task((self._plans.kinds[task.job], task.node))
            return done
        except NoRoom as refusal:
            return m.Abandoned(m.Refused("DaemonError", str(refusal)) if str(refusal) else None)
        except Disagreement as fault:
            return m.Abandoned(m.Refused("ElementError", fault.failure.summary, pickle.dumps(fault.failure)))
        except FeedlineError as error:
            return m.Abandoned(codec.refusal(error))
        except Exception:
            return m.Abandoned(codec.refusal(DaemonError(f"a worker failed:\n{traceback.format_exc()}")))
        finally:
            self._storage.end_task()
            sys.stdout.flush()
            sys.stderr.flush()

    def _load(self, job: int) -> ThreadedEvaluator:
        if self._plans.is_loaded(job) or self._plans.timeouts[job].timeout == inf:
            return self._plans.evaluator(job)
        self._control.notify(m.Alive(loading=True))
        evaluator = self._plans.evaluator(job)
        self._control.notify(m.Alive())
        return evaluator

    def _run(self, task: m.Task, evaluator: ThreadedEvaluator) -> m.Done:
        poisoned = {(node, key): (reason, passing) for node, key, reason, passing in task.poisoned}

        def announce(node: Node, key: int) -> Verdict | None:
            self._watchdog.announce(m.Calling(node.id, key))
            return poisoned.get((node.id, key))

        evaluator.runtime.watch = announce if task.careful else None
        evaluator.threads = task.threads | evaluator.threads
        began = perf_counter()
        enter_worker(evaluator.runtime.variables)
        evaluator.runtime.common_to_ranks = self._plans.common_to_ranks[task.job].get(task.node)
        ranks.asked.clear()
        # Writing the results counts as the stage's last operator's time.
        with evaluator.runtime.meter.timing(first_shown(evaluator.runtime.nodes[task.node]).id) as cost:
            done = self._run_until_trusted(task, evaluator)
            own_sleeps = cost.sleeps
        cost.sleeps = own_sleeps  # waiting for the daemon to give memory is not the operator's doing
        done.skipped = tuple(evaluator.runtime.skipped)
        evaluator.runtime.skipped.clear()
        done.seconds, done.readings = perf_counter() - began, evaluator.runtime.meter.take()
        done.threads = evaluator.threads
        done.sources = self._note_imports()
        return done

    def _run_until_trusted(self, task: m.Task, evaluator: ThreadedEvaluator) -> m.Done:
        runtime, node = evaluator.runtime, evaluator.runtime.nodes[task.node]
        if not runtime.caller:
            return self._run_once(task, evaluator)
        try:
            # A function that keeps state cannot be given its inputs twice.
            with runtime.caller.session(in_worker=True, may_run_again=not getattr(node, "sequential", False)):
                return self._run_once(task, evaluator)
        except RunAgain:
            self._expander.forget([task.cursor])
            runtime.skipped.clear()
        with runtime.caller.session(in_worker=True):
            return self._run_once(task, evaluator)

    def _run_once(self, task: m.Task, evaluator: ThreadedEvaluator) -> m.Done:
        if task.action == m.Action.EXPAND:
            return self._expander.run(task, evaluator)
        return (deliver if task.action == m.Action.DELIVER else store)(task, evaluator, self._storage)

    def _note_imports(self) -> m.Stamps:
        if len(sys.modules) == self._module_count:
            return {}
        self._module_count = len(sys.modules)
        return imported_sources()
