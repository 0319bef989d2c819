"""What a trainer's credits say of its pace, for the tuner and for `slack_period`."""

from math import inf

from feedline_protocol.operators.tuning import last_prefetch
from feedline_protocol.transport.messages import Credit
from feedline_server.autotune.tuner import Taken
from feedline_server.planner.output import OutputStage

_SLACK_SHARE = 0.2  # of a step, for which `slack_period` holds refills back


class Pacing:
    def __init__(self, output: OutputStage) -> None:
        self._output, self._tuner, self._clock = output, output.scope.tuner, output.scope.clock
        self._period = prefetch.slack_period if (prefetch := last_prefetch(output.node)) else None
        self._last_credit = self._clock()

    def hear(self, credit: Credit, used: int, before: int, taken: int) -> float:
        """The trainer has used so many elements, and gone from `before` deliveries to `taken`.

        Return the seconds for which refills are now held back.
        """
        output, now = self._output, self._clock()
        output.trainer_waits, self._last_credit = credit.waiting, now
        if not before or taken == before:  # every trainer waits for its first delivery
            return 0.0
        self._tuner.record_taken(now, Taken(used, credit.worked, credit.waited, len(output.sent)))
        if not self._period or credit.waited or taken % self._period:
            return 0.0
        pause = _SLACK_SHARE * credit.worked / max(1, used)
        output.paused_until = now + pause
        return pause

    def wait_share(self, over: bool) -> float:
        """This includes the present wait, which a credit will report only when it has ended."""
        output, pace = self._output, self._tuner.pace
        overdue = self._clock() - self._last_credit - output.in_hand / (pace.appetite or inf)
        return pace.wait_share(0 if output.sent or over else max(0, overdue))
