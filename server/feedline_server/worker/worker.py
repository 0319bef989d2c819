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
from feedline_server.worker.expanding import Expander
from feedline_server.worker.health import LeakMeter, Watchdog
from feedline_server.worker.plans import LoadedJob, Plans
from feedline_server.worker.storage import NoRoom, Notices, Storage
from feedline_server.worker.tasks import deliver, store, tracking_files
from feedline_server.worker.threads import ThreadedEvaluator


class Worker:
    def __init__(self, control: Notices, storage: Storage) -> None:
        self._control, self._storage = control, storage
        self._plans, self._expander = Plans(storage), Expander(storage)
        self._watchdog, self._leaks = Watchdog(control), LeakMeter()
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
                self._plans.environment.adopt(environment)
        return None

    def _answer(self, task: m.Task) -> m.Message:
        try:
            job = self._plans.jobs[task.job]
            with self._watchdog.watching(job.call_limits) as watch:
                evaluator = self._enter(job)
                watch.runtime = evaluator.runtime
                evaluator.runtime.common_to_ranks = job.common_to_ranks.get(task.node)
                with tracking_files(evaluator.runtime, task):
                    done = self._run(task, evaluator)
            done.leaked = self._leaks.after_task((job.pipeline, task.node))
            return done
        except NoRoom as refusal:
            return refusal.outcome()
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

    def _enter(self, job: LoadedJob) -> ThreadedEvaluator:
        if job.evaluator or job.call_limits.timeout == inf:
            return self._plans.enter(job)
        self._control.notify(m.Alive(loading=True))  # Loading must not be timed out.
        evaluator = self._plans.enter(job)
        self._control.notify(m.Alive())
        return evaluator

    def _run(self, task: m.Task, evaluator: ThreadedEvaluator) -> m.Done:
        given_up = {(node, key): (reason, transient) for node, key, reason, transient in task.given_up_calls}

        def announce(node: Node, key: int) -> Verdict | None:
            self._watchdog.announce(m.Calling(node.id, key))
            return given_up.get((node.id, key))

        evaluator.runtime.watch = announce if task.announces_calls else None
        evaluator.threads = task.threads | evaluator.threads
        began = perf_counter()
        enter_worker(evaluator.runtime.variables)
        ranks.asked.clear()
        # Writing the results counts as the stage's last operator's time.
        with evaluator.runtime.meter.timing(first_shown(evaluator.runtime.nodes[task.node]).id) as cost:
            done = self._run_checked(task, evaluator)
            own_sleeps = cost.sleeps
        cost.sleeps = own_sleeps  # Waiting for the daemon to give memory is not the operator's doing.
        done.skipped = tuple(evaluator.runtime.skipped)
        evaluator.runtime.skipped.clear()
        done.seconds, done.readings = perf_counter() - began, evaluator.runtime.meter.take()
        done.threads = evaluator.threads
        done.sources = self._new_imports()
        return done

    def _run_checked(self, task: m.Task, evaluator: ThreadedEvaluator) -> m.Done:
        """Run the task, and run it again if a function turns out to need seeding or copying."""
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

    def _new_imports(self) -> m.Stamps:
        if len(sys.modules) == self._module_count:
            return {}
        self._module_count = len(sys.modules)
        return imported_sources()
