"""Why a trainer waits, from a job's statistics."""

from collections.abc import Mapping, Sequence
from typing import Any

_STARVED_SHARE = 0.1  # of its time that a trainer must spend waiting for the pipeline to be the bottleneck
_WAITING_SHARE = 0.4  # an operator that computes for less of its time mostly waits
_SLEEPS_EACH = 0.5  # and it sleeps this often for each element: else the machine is just busy
_WORTH_CACHING = 0.2

Entry = Mapping[str, Any]


def judge(facts: Entry, wait_share: float) -> dict[str, Any]:
    """Return the `bottleneck` and the `verdict`."""
    operators: Sequence[Entry] = facts.get("operators", ())
    total, waits = (
        sum(entry["seconds"] for entry in operators),
        f"The trainer waits {wait_share:.0%} of the time.",
    )
    if wait_share < _STARVED_SHARE or not total:
        return {"bottleneck": "consumer", "verdict": f"{waits} The pipeline keeps up." if total else waits}
    slowest = max(operators, key=lambda entry: entry["seconds"] / entry["workers"])
    cost = f"{slowest['name']} takes {slowest['seconds'] / total:.0%} of worker time"
    if "busy_workers" in facts:
        cost += (
            f" on {max(1, round(facts['busy_workers']))} of {facts['cores']} core{'s' * (facts['cores'] > 1)}"
        )
    advice = _advice(facts, slowest, total)
    return {"bottleneck": slowest["name"], "verdict": f"{waits} {cost}{f'; {advice}' if advice else ''}."}


def _advice(facts: Entry, slowest: Entry, total: float) -> str:
    computing = slowest["cpu_seconds"] / slowest["seconds"]
    sleeps = slowest["sleeps"] >= _SLEEPS_EACH * max(1, slowest["elements"])
    if slowest["could_use_threads"] and sleeps and computing < _WAITING_SHARE:
        return f"it computes for only {computing:.0%} of that, so num_parallel_calls=AUTOTUNE would overlap its waits"
    if slowest["workers"] < facts.get("most_workers", 1):
        return f"it may use only {slowest['workers']} of them, so move what work you can into a plain map"
    if limit := facts.get("limit"):
        return f"{limit} holds it back"
    kept = [entry for entry in facts["operators"] if entry["cacheable"]]
    saved = sum(entry["seconds"] for entry in kept) / total
    if saved >= _WORTH_CACHING:
        last = next(entry for entry in reversed(kept) if entry["seconds"] >= saved * total / 10 / len(kept))
        # A cache after a shuffle would freeze its order.
        order = ", with the shuffle moved after it" if last.get("shuffled") else ""
        return f"cache() after {last['name']} would remove {saved:.0%} of it from later epochs{order}"
    return ""
