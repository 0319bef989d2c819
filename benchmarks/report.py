"""Prints the results of a comparison, and how they stand against Feedline's targets."""

from dataclasses import astuple
from statistics import median
from typing import NamedTuple

from rich import box
from rich.table import Table

from intervals import Comparison
from race import WORKLOADS, Result


class Entry(NamedTuple):
    workload: str
    loader: str


class Target(NamedTuple):
    workload: str
    least: float
    baseline: Entry | None  # `least` is a multiple of this rate; without one it is samples a second
    loader: str = "feedline"


TARGETS = [
    Target("photos", 1.05, Entry("photos", "torch")),
    Target("vision", 1.05, Entry("vision", "tf")),
    Target("antialiased", 2.0, Entry("antialiased", "tf")),
    Target("antialiased", 1.7, Entry("antialiased", "dali")),
    Target("recipe", 3.0, Entry("recipe", "torch")),
    Target("filling", 2.5, Entry("recipe", "torch")),
    Target("cached", 7.0, Entry("recipe", "torch")),
    Target("validation", 2.5, Entry("validation", "torch")),
    Target("frames", 1.2, Entry("frames", "loop")),
    Target("rows", 1.0, Entry("rows", "loop")),
    Target("tiny", 3.0, Entry("tiny", "torch")),
    Target("text", 1.4, Entry("text", "torch")),
    Target("fetch", 10_000, None),
    Target("strings", 1.3, Entry("strings", "torch")),
    Target("dicts", 3.0, Entry("dicts", "torch")),
    *(
        Target(name, {"frames": 8.0, "photos": 1.05}.get(name, 1.0), Entry(name, "torch"), "swapped")
        for name in WORKLOADS
    ),
]
Rounds = dict[Entry, list[Result]]


def middle(results: list[Result]) -> Result:
    return Result(*map(median, zip(*map(astuple, results), strict=True)))


def compared(ours: list[Result], theirs: list[Result]) -> Comparison:
    """Compare the rates of the rounds that both ran."""
    return Comparison(
        [(a.samples_per_second, b.samples_per_second) for a, b in zip(ours, theirs, strict=False)]
    )


def unsettled(rounds: Rounds) -> set[Entry]:
    """Return the entries that need another round: those of each target whose ratio is not yet known well."""
    pairs = [(Entry(target.workload, target.loader), target.baseline) for target in TARGETS]
    ran = [(ours, theirs) for ours, theirs in pairs if ours in rounds and theirs in rounds]
    return {entry for pair in ran if not compared(*map(rounds.get, pair)).is_settled for entry in pair}


def results_table(rounds: Rounds) -> Table:
    table = Table("workload", "loader", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("samples/s", "spread", "Feedline's\nratio", "CPU µs\na sample", "PSS MB"):
        table.add_column(heading, justify="right")
    for workload in WORKLOADS:
        ours = rounds.get(Entry(workload, "feedline"))
        for entry in (entry for entry in rounds if entry.workload == workload):
            result = middle(rounds[entry])
            rate, rates = result.samples_per_second, [each.samples_per_second for each in rounds[entry]]
            table.add_row(
                *entry,
                f"{rate:,.0f}",
                f"{(max(rates) - min(rates)) / rate:.0%}" if len(rates) > 1 else "",
                str(compared(ours, rounds[entry])) if ours and entry.loader != "feedline" else "",
                f"{result.cpu_seconds_per_sample * 1e6:,.2f}",
                f"{result.pss_bytes / 1e6:,.0f}",
            )
        table.add_section()
    return table


def targets_table(rounds: Rounds) -> Table:
    table = Table("workload", "target", "measured", "", box=box.SIMPLE_HEAD, pad_edge=False)
    rates = {entry: middle(results).samples_per_second for entry, results in rounds.items()}
    for workload, least, baseline, loader in TARGETS:
        rate = rates.get(Entry(workload, loader))
        if rate is None:
            continue
        if baseline is None:
            table.add_row(workload, f"{least:,.0f}/s", f"{rate:,.0f}/s", _verdict(rate >= least))
            continue
        target = f"{loader}: {least}x {baseline.loader} on {baseline.workload}"
        if baseline in rates:
            comparison = compared(rounds[Entry(workload, loader)], rounds[baseline])
            table.add_row(workload, target, str(comparison), _verdict(comparison.ratio >= least))
        else:
            table.add_row(workload, target, "", "peer not run")
    return table


def _verdict(met: bool) -> str:
    return "[green]met" if met else "[red]missed"
