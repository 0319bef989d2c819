"""A mapping of options as `fl.Options`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import feedline as fl
from feedline.config.functions import Convert
from feedline.config.kinds import Accepts, Kind
from feedline.config.tree import Node, as_table


def option_accepts(name: str, default: object) -> Accepts:
    """`fl.Options` checks the values. This only settles how they are read."""
    if name == "worker_env":  # variables are text, whatever they look like
        return Accepts({Kind.MAPPING, Kind.NONE}, inner=Accepts({Kind.TEXT}))
    return Accepts({Kind.BOOL if isinstance(default, bool) else Kind.ANY})


def options_value(node: Node, convert: Convert) -> fl.Options:
    def read(node: Node, fields: Mapping[str, object], section: str | None) -> dict[str, Any]:
        table = as_table(node, f"`{section or 'options'}:`")
        for name, key in table.keys.items():
            group, _, setting = name.partition(".")
            if setting and group in fl.Options.GROUPS:
                raise key.place.error(f"in a file, {name} is nested: write `{group}: {{{setting}: ...}}`.")
        table.only(
            {*fields} if section else {*fields, *fl.Options.GROUPS},
            f"an option of {section}" if section else "an option",
        )
        values: dict[str, Any] = {}
        for name, item in table.values.items():
            if name in fl.Options.GROUPS:
                values[name] = read(item, fl.Options.GROUPS[name].FIELDS, name)
                continue
            values[name] = convert(item, option_accepts(name, fields[name]), f"the option {name}")
            alone: dict[str, Any] = {name: values[name]}
            try:  # one at a time, to name the line
                fl.Options(**({section: alone} if section else alone))
            except fl.PipelineError as error:
                raise item.place.error(str(error)) from None
        return values

    return fl.Options(**read(node, fl.Options.FIELDS, None))
