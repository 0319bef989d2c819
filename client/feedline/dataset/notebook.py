"""A Dataset as a notebook shows it. Showing one calls no user's function, makes no index and needs no daemon."""

from collections.abc import Callable
from html import escape

from feedline.compile.distributing import with_rank
from feedline_engine.plan import INFINITE, UNKNOWN, Node, transform
from feedline_engine.reporting.explain import explain

_LONGEST = 20_000  # characters of a row


def as_html(plan: Node, known_spec: Callable[[], str]) -> str:
    sizes = {INFINITE: "endless", UNKNOWN: "not known yet; see cardinality()"}
    rows: dict[str, Callable[[], str]] = {
        "Dataset": plan.chain,
        "Elements": lambda: sizes.get(plan.cardinality) or f"{plan.cardinality:,}",
        "Spec": known_spec,
        "Stages": lambda: "\n".join(explain(transform(plan, with_rank))),
    }
    style = 'style="text-align: left; vertical-align: top"'
    cells = "".join(
        f"<tr><th {style}>{title}</th><td {style}><pre>{escape(_attempt(text))}</pre></td></tr>"
        for title, text in rows.items()
    )
    note = "These are the stages as written. <code>explain()</code> shows them after indexing and rewrites."
    return f"<table>{cells}</table><p><small>{note}</small></p>"


def _attempt(describe: Callable[[], str]) -> str:
    try:
        text = describe()
    except Exception as error:  # a pipeline that is wrong is the one most worth looking at
        text = f"not known: {error}"
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
