"""A job's statistics as users see them, and the verdict on why its trainer waits."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from feedline_engine.kinds import Expanding, Parallel
from feedline_engine.meter import Cost, Meter
from feedline_engine.operators.caching import Keeping
from feedline_engine.operators.expanding import Generate
from feedline_engine.operators.joining import Choose, Streams, TakingTurns
from feedline_engine.operators.mapping import Map
from feedline_engine.operators.ordering import Shuffle
from feedline_engine.operators.trainers import Share, distribution_of
from feedline_engine.operators.tuning import PassThrough
from feedline_engine.plan import AUTOTUNE, INFINITE, Node, Seeded
from feedline_protocol.sizes import format_size

_STARVED_SHARE = 0.1  # The pipeline is the bottleneck if the trainer waits for this share of its time.
_WAITING_SHARE = 0.4  # An operator that computes for less of its time than this mostly waits.
_SLEEPS_EACH = 0.5  # It must also sleep this often for each element, or the machine is just busy.
_WORTH_CACHING = 0.2

Entry = Mapping[str, Any]


def operator_stats(plan: Node, meter: Meter, workers: int, threads: dict[int, int]) -> list[dict[str, Any]]:
    """Return the statistics of each operator, after those of its inputs."""
    entries, cacheable, shuffled = [], set[Node](), set[Node]()
    has_cache = any(isinstance(node, Keeping) for node in plan.walk())
    # What an endless mixture reads may never come round again.
    mixes_endlessly = any(isinstance(n, TakingTurns) and n.cardinality == INFINITE for n in plan.walk())
    cache_may_help = not has_cache and not mixes_endlessly
    for node in plan.walk():
        varies = isinstance(node, Keeping | Share) or node.cardinality == INFINITE
        varies |= isinstance(node, Seeded) and not isinstance(node, Shuffle | Expanding)
        if not varies and cacheable.issuperset(node.inputs):
            cacheable.add(node)
        if (isinstance(node, Shuffle) and node.reshuffle) or not shuffled.isdisjoint(node.inputs):
            shuffled.add(node)
        if not is_shown(node):
            continue
        entry = {
            "name": node.short_label,
            **asdict(meter.costs.get(node.id) or Cost()),
            "workers": min(workers, _most_calls(node) or workers),
            "threads": threads.get(node.id, 1),
            "could_use_threads": isinstance(node, Map) and node.parallel_calls is None,
            "cacheable": cache_may_help and node in cacheable,
            "shuffled": node in shuffled,
            "distributed": distribution_of(node) is not None,
            "length": node.cardinality,
        }
        if isinstance(node, TakingTurns | Choose):
            entry["sources"] = _sources(node, meter)
        entries.append((node, entry))
    if any(isinstance(node, Streams) for node in plan.walk()):
        return _joined(entries)
    return [entry for _, entry in entries]


def _joined(entries: list[tuple[Node, dict[str, Any]]]) -> list[dict[str, Any]]:
    """Add up the copies of each operator that `distribute(streams=)` has made."""
    joined: dict[Any, dict[str, Any]] = {}
    for node, entry in entries:
        first = joined.setdefault((type(node), node.nonce, node.site, node.title), entry)
        if first is not entry:
            first |= {name: first[name] + entry[name] for name in asdict(Cost())}
            for label, count in entry.get("sources", {}).items():
                first["sources"][label] = first["sources"].get(label, 0) + count
    return list(joined.values())


def is_shown(node: Node) -> bool:
    return not node.is_internal and not isinstance(node, PassThrough)


def first_shown(node: Node) -> Node:
    return node if is_shown(node) and (node.title or not node.inputs) else first_shown(node.input)


def _most_calls(node: Node) -> int | None:
    if isinstance(node, Generate) or node.sequential:
        return 1
    return node.parallel_calls if isinstance(node, Parallel) and node.parallel_calls != AUTOTUNE else None


def _sources(node: Node, meter: Meter) -> dict[str, int]:
    return {label: meter.turns[node.id, number] for number, label in enumerate(input_labels(node))}


def input_labels(mixture: Node) -> list[str]:
    labels: dict[str, None] = {}
    for number, source in enumerate(mixture.inputs[:-1] if isinstance(mixture, Choose) else mixture.inputs):
        name = next((each.name for each in source.walk() if each.name), None)
        labels[name if name and name not in labels else f"{name or 'dataset'} {number}"] = None
    return list(labels)


def judge(stats: Entry, wait_share: float) -> dict[str, Any]:
    """Return the `bottleneck` and the `verdict`."""
    operators: Sequence[Entry] = stats.get("operators", ())
    total = sum(entry["seconds"] for entry in operators)
    waits = f"The trainer waits {wait_share:.0%} of the time."
    if wait_share < _STARVED_SHARE or not total:
        return {"bottleneck": "consumer", "verdict": f"{waits} The pipeline keeps up." if total else waits}
    slowest = max(operators, key=lambda entry: entry["seconds"] / entry["workers"])
    cost = f"{slowest['name']} takes {slowest['seconds'] / total:.0%} of worker time"
    if "busy_workers" in stats:
        busy, cores = max(1, round(stats["busy_workers"])), stats["cores"]
        cost += f" on {busy} of {cores} {'cores' if cores > 1 else 'core'}"
    if advice := _advice(stats, slowest):
        cost += f"; {advice}"
    return {"bottleneck": slowest["name"], "verdict": f"{waits} {cost}."}


def _advice(stats: Entry, slowest: Entry) -> str:
    computing = slowest["cpu_seconds"] / slowest["seconds"]
    sleeps = slowest["sleeps"] >= _SLEEPS_EACH * max(1, slowest["elements"])
    if slowest["could_use_threads"] and sleeps and computing < _WAITING_SHARE:
        return f"it computes for only {computing:.0%} of that, so num_parallel_calls=AUTOTUNE would overlap its waits"
    if slowest["workers"] < stats.get("most_workers", 1):
        return f"it may use only {slowest['workers']} of them, so move what work you can into a plain map"
    if limit := stats.get("limit"):
        return f"{limit} holds it back"
    return cache_advice(stats["operators"])


def cache_advice(operators: Sequence[Entry]) -> str:
    """Say where a cache would pay and how large it would be, or nothing if none would."""
    total = sum(entry["seconds"] for entry in operators)
    kept = [entry for entry in operators if entry["cacheable"]]
    saved = sum(entry["seconds"] for entry in kept) / total if total else 0.0
    if saved < _WORTH_CACHING:
        return ""
    # The cache goes after the last operator that costs at least a tenth of their mean.
    last = next(entry for entry in reversed(kept) if entry["seconds"] >= saved * total / 10 / len(kept))
    # A cache after a shuffle would freeze its order, and one after `distribute` is refused.
    moved = [
        name for name, key in (("the shuffle", "shuffled"), ("distribute", "distributed")) if last.get(key)
    ]
    order = f", with {' and '.join(moved)} moved after it" if moved else ""
    size = cache_size(last["bytes"] / max(1, last["elements"]), last["length"], last["elements"])
    gain = f"would remove {saved:.0%} of the work from later epochs"
    return f"cache() after {last['name']} {gain}{order}, and hold {size}"


def cache_size(bytes_each: float, length: int, seen: int) -> str:
    if length >= 0:
        return f"about {format_size(bytes_each * length)}"
    return f"about {format_size(bytes_each * seen)} for the {seen:,} elements so far"
