"""What a plan's functions compute from in this process that their fingerprint does not cover.

Stored caches are found by their fingerprints, so those cannot change. A cache's key therefore has these as an extra
part, which is left out when it is empty.
"""

import ast
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from feedline.fingerprint.plans import PlanDigester
from feedline_engine.functions.context import changed_settings
from feedline_engine.functions.reach import Place, Reach, is_importable
from feedline_engine.plan import Node
from feedline_engine.process.modules import stamp

_UNKNOWN = object()


def surroundings(plan: Node, digester: PlanDigester) -> dict[str, str]:
    """The changed settings, and the module variables that `digester` has not seen as it digested `plan`."""
    functions = [node.user for node in plan.walk() if node.runs_user_code]
    if not functions:
        return {}
    reach = Reach.through_modules([Reach(functions)])
    found = {name: repr(value) for name, value in changed_settings(of_values=True).items()}
    for place, value in reach.variables.items():
        if not place.holder and (place.module, place.name) not in digester.variables and _is_data(value):
            written = _literal(place)
            # What a function assigns to is most often its own cache, unless it started empty and is now filled.
            is_own = place.name in reach.assigned_globals and written is not None
            if not is_own and not (type(written) is type(value) and repr(written) == repr(value)):
                with digester.forgiving():
                    found[str(place).rpartition("/")[2]] = digester.digest(value).hex()
    return found


def _is_data(value: Any) -> bool:
    """The text of a module stands for the code that it defines."""
    code = getattr(value, "__dict__", {}).get("__wrapped__", value)
    is_code = isinstance(code, FunctionType | type) and (code is not value or is_importable(code))
    return not is_code and not isinstance(value, ModuleType)


def _literal(place: Place) -> Any:
    path = getattr(sys.modules[place.module], "__file__", None)
    return _literals(path, stamp(path)).get(place.name, _UNKNOWN) if path else _UNKNOWN


@lru_cache(maxsize=256)
def _literals(path: str, _stamp: tuple[int, int]) -> dict[str, Any]:
    """The variables to which a module's text gives a plain value."""
    found = {}
    with suppress(OSError, SyntaxError, ValueError):
        for statement in ast.parse(Path(path).read_bytes()).body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    found[name] = _UNKNOWN
                    with suppress(ValueError, TypeError):
                        found[name] = ast.literal_eval(value)
    return found
