"""Finds the names that a function's bytecode reads, assigns and imports."""

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from types import CellType, CodeType
from typing import Any


@dataclass(frozen=True)
class Import:
    module: str
    names: tuple[str, ...]
    level: int


@dataclass
class Uses:
    read: set[str] = field(default_factory=set)  # This and `assigned` hold the names of globals.
    assigned: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    assigned_attributes: set[str] = field(default_factory=set)
    assigns_items: bool = False
    imports: list[Import] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    own_constants: set[int | None] = field(default_factory=set)  # These are indices, without nested code's.


@lru_cache(maxsize=4096)
def uses_of(outermost: CodeType) -> Uses:
    """Return what a code object uses, including the functions and comprehensions inside it."""
    uses, pending = Uses(), [outermost]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        uses.strings.update(constant for constant in code.co_consts if isinstance(constant, str))
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for number, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                uses.read.add(step.argval)
            elif step.opname == "STORE_GLOBAL":
                uses.assigned.add(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                uses.attributes.add(step.argval)
            elif step.opname == "STORE_ATTR":
                uses.assigned_attributes.add(step.argval)
            elif step.opname == "STORE_SUBSCR":
                uses.assigns_items = True
            elif step.opcode in dis.hasconst and code is outermost:
                uses.own_constants.add(step.arg)
            elif step.opname == "IMPORT_NAME":
                level, names = steps[number - 2].argval, steps[number - 1].argval
                uses.imports.append(Import(step.argval, names or (), level))
    return uses


def cell_content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return CellType  # The variable is not assigned yet.
