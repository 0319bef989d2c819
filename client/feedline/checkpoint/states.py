"""The outer form of a state: its version, its checksum, and the errors with which one is refused."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from feedline_protocol.errors import PipelineError

VERSION = 3
#: The order of whole shuffles. An epoch that began with a state before version 3 keeps the first.
BUFFERED_ORDER, BLOCK_ORDER = 1, 2
_WITHOUT_CHECKSUM = 1  # the version that had none
_FIELDS = {
    "epoch": int,
    "position": int,
    "over": bool,
    "marks": dict,
    "pipeline": dict,
    "options": dict,
    "python": str,
    "drawn": list,
    "salts": dict,
    "variables": dict,
}


def checked(state: Any) -> dict[str, Any]:
    """Return a private copy of a state. Refuse one that is damaged, or of a version that this release cannot read."""
    if not isinstance(state, Mapping) or "feedline_state" not in state:
        raise PipelineError(
            f"a state must be the dict that an iterator's state_dict() returned, not {state!r:.120}. "
            "If it is JSON text, parse it first."
        )
    if state["feedline_state"] not in range(_WITHOUT_CHECKSUM, VERSION + 1):
        raise PipelineError(
            f"the state has version {state['feedline_state']!r:.20}, and this release reads up to version {VERSION}. "
            "Upgrade Feedline."
        )
    for name, kind in _FIELDS.items():
        if type(value := state.get(name)) is not kind or (type(value) is int and not 0 <= value < 1 << 63):
            raise damaged(f"its {name!r} is {value!r:.80}")
    try:
        copy = dict(json.loads(json.dumps(dict(state))))
        expected = _checksum(copy)
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise damaged(str(error)) from None
    if copy["feedline_state"] != _WITHOUT_CHECKSUM and "checksum" not in copy:
        raise damaged("it has no checksum")
    if copy.get("checksum", expected) != expected:
        raise damaged("its checksum is wrong, so a field was changed, added or removed")
    return copy


def with_checksum(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"checksum": _checksum(state)}


def checksum_of(state: Mapping[str, Any]) -> str:
    """Digest every field but the checksum. The order of keys, and a trip through JSON, make no difference."""
    # JSON turns keys that are numbers into strings, which sort differently.
    plain = json.loads(json.dumps({name: value for name, value in state.items() if name != "checksum"}))
    return hashlib.sha256(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]


def _checksum(state: dict[str, Any]) -> str:
    return checksum_of(state | {"pipeline": _without_content(state["pipeline"])})


def _without_content(outline: dict[str, Any]) -> dict[str, Any]:
    """A user may delete an operator's `content` to accept a change. A damaged one simply matches no pipeline."""
    return {
        name: list(map(_without_content, value)) if name == "inputs" else value
        for name, value in outline.items()
        if name != "content"
    }


def damaged(how: str) -> PipelineError:
    return PipelineError(
        f"the state is damaged: {how}. Give it as state_dict() returned it, or through JSON."
    )


def mismatch(how: str, advice: str = "Undo the change, or start the epoch anew.") -> PipelineError:
    return PipelineError(f"the state is of another pipeline: {how}. {advice}")
