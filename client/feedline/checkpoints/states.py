"""The outer form of a state."""

import json
from collections.abc import Mapping
from typing import Any

from feedline_protocol.errors import PipelineError

VERSION = 1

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
    """Return a private copy of a state that has this release's form."""
    if not isinstance(state, Mapping) or "feedline_state" not in state:
        raise PipelineError(
            f"a state must be the dict that an iterator's state_dict() returned, not {state!r:.120}. "
            "If it is JSON text, parse it first."
        )
    if state["feedline_state"] != VERSION:
        raise PipelineError(
            f"the state has version {state['feedline_state']!r:.20}, and this release reads version {VERSION}. "
            "Upgrade Feedline."
        )
    for name, kind in _FIELDS.items():
        if type(value := state.get(name)) is not kind or (type(value) is int and not 0 <= value < 1 << 63):
            raise damaged(f"its {name!r} is {value!r:.80}")
    try:
        return dict(json.loads(json.dumps(dict(state))))
    except (TypeError, ValueError, RecursionError) as error:
        raise damaged(str(error)) from None


def damaged(how: str) -> PipelineError:
    return PipelineError(
        f"the state is damaged: {how}. Give it as state_dict() returned it, or through JSON."
    )
