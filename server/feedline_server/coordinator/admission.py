"""What a request to open a job must meet, so that it cannot hurt the coordinator later."""

from feedline_protocol.errors import PipelineError, ProtocolError
from feedline_protocol.operators.batching import Batch
from feedline_protocol.operators.expanding import Interleave
from feedline_protocol.operators.ordering import Shuffle
from feedline_protocol.operators.tuning import options_of
from feedline_protocol.plan import INFINITE, UNKNOWN, Node
from feedline_protocol.transport.messages import Open
from feedline_protocol.transport.plan_codec import check_plan

MOST_AT_ONCE = 1 << 27  # the coordinator holds 8 to 24 bytes for each
_MOST_OPEN_INPUTS = 1 << 16
_LARGEST_COUNT = 1 << 63
_LONGEST_RUN_ON = 3600
_NUMERIC_OPTIONS = ("autotune.cpu_budget", "autotune.ram_budget", "hang_warning", "element_timeout")


def admit(request: Open) -> None:
    plan = check_plan(request.plan)
    if not 0 <= (request.run_on or 0) <= _LONGEST_RUN_ON:
        raise ProtocolError(f"malformed message: Open.run_on cannot be {request.run_on}")
    options = options_of(plan)
    for name in options.keys() & _NUMERIC_OPTIONS:
        if not isinstance(options[name], int | float) or not options[name] >= 0:
            raise ProtocolError(f"malformed message: the option {name} cannot be {options[name]!r:.40}")
    for name, count in (("epoch", request.epoch), ("position", request.position)):
        if not 0 <= count < _LARGEST_COUNT:
            raise PipelineError(f"the {name} is {count:,}, and must be from 0 to 2**63 - 1.")
    _records_in_element(plan)


def _records_in_element(node: Node) -> int:
    """Refuse an operator that would have the coordinator hold too many references at once."""
    records = max(map(_records_in_element, node.inputs), default=1)
    if isinstance(node, Batch):
        records *= _taken(node, node.size)
        _check(node, records, MOST_AT_ONCE)
    elif isinstance(node, Shuffle) and not node.indexed:
        _check(node, records * _taken(node, node.buffer_size or max(1, node.input.cardinality)), MOST_AT_ONCE)
    elif isinstance(node, Interleave) and node.inputs:
        _check(node, _taken(node, node.cycle_length), _MOST_OPEN_INPUTS)
    return records


def _taken(node: Node, size: int) -> int:
    """A huge size is a usual way to say "all". An input of unknown length comes only as fast as it is computed."""
    length = node.input.cardinality
    return 1 if length == UNKNOWN else size if length == INFINITE else min(size, length)


def _check(node: Node, count: int, most: int) -> None:
    if count > most:
        raise PipelineError(
            f"{node.label} would hold {count:,} elements at once, and the limit is {most:,}. Give it a smaller size."
        )
