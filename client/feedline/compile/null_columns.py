"""Finds the columns with nulls of the tables whose rows reach an operator as they were read."""

from feedline_engine.operators.caching import Keeping
from feedline_engine.operators.filtering import IgnoreErrors
from feedline_engine.operators.joining import Concatenate, TakingTurns
from feedline_engine.operators.ordering import Reordering, Repeat, Shuffle, Slice
from feedline_engine.operators.reading import ReadSplits
from feedline_engine.operators.trainers import Distribute, Share
from feedline_engine.operators.tuning import PassThrough
from feedline_engine.plan import Node
from feedline_protocol.elements.nulls import HAS_NULLS, NullColumns

# `filter` is not among these, since it is how people drop the rows that have nulls.
_KEEP_ROWS = (
    *(Concatenate, Distribute, IgnoreErrors, Keeping, PassThrough, Reordering),
    *(Repeat, Share, Shuffle, Slice, TakingTurns),
)


def null_columns(plan: Node) -> NullColumns:
    if isinstance(plan, ReadSplits):
        return getattr(plan.user, "null_columns", ())
    if not isinstance(plan, _KEEP_ROWS):
        return ()
    found = [column for node in plan.inputs for column in null_columns(node)]
    # Where tables disagree on a column, one that surely has nulls comes last, and so decides.
    return tuple(dict(sorted(found, key=lambda column: column[1] == HAS_NULLS)).items())
