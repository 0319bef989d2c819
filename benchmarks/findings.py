"""Figures beside their targets, and the command line of a script that has several checks."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table

from intervals import Comparison
from race import private_daemon
from workloads import CORES


@dataclass
class Finding:
    what: str
    unit: str
    base: float
    measured: float
    target: float
    at_most: bool = False
    comparison: Comparison | None = None

    @classmethod
    def of(cls, what: str, unit: str, comparison: Comparison, target: float) -> "Finding":
        ours, theirs = comparison.medians
        return cls(what, unit, theirs, ours, target, comparison=comparison)

    def row(self) -> list[str]:
        ratio = self.comparison.ratio if self.comparison else self.measured / self.base
        met = ratio <= self.target if self.at_most else ratio >= self.target
        figures = [f"{figure:,.0f} {self.unit}" for figure in (self.measured, self.base)]
        target = f"{'≤' if self.at_most else '≥'} {self.target:g}"
        return [self.what, *figures, str(self.comparison or f"{ratio:.2f}x"), target, "yes" if met else "NO"]


def run_checks(
    title: str, about: str, checks: Mapping[str, Callable[..., Iterator[Finding]]], with_daemon: bool = False
) -> None:
    """With `with_daemon`, each check gets the process id of a daemon of its own."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the daemon is stopped
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    findings: list[Finding] = []
    for name in parser.parse_args().checks:
        if with_daemon:
            with private_daemon() as daemon:
                findings += checks[name](daemon)
        else:
            findings += checks[name]()
    table = Table("", "measured", "against", "ratio", "target", "met", title=f"{title}, on {CORES} cores")
    for finding in findings:
        table.add_row(*finding.row())
    Console(highlight=False).print(table)
