"""Alternate Feedline with each installed peer, and print rates, ratios, CPU time and memory."""

import argparse
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console

from intervals import MOST_ROUNDS
from race import HERE, LOADERS, WORKLOADS, Result, add_timing_arguments, workloads_of
from report import Entry, Rounds, results_table, targets_table, unsettled
from sample_photos import photos_in_environment
from workloads import CORES

LOOPBACK_ONLY = str(HERE / "loopback-only")
START_SECONDS = 120  # allowed for imports and the first batch


def obstacle(loader: str) -> str | None:
    module = LOADERS[loader]
    if find_spec(module.partition(".")[0]) is None or find_spec(module) is None:
        return "it is not installed"
    if loader == "ray" and subprocess.run([LOOPBACK_ONLY, "true"], check=False).returncode:
        return "loopback-only cannot make a network namespace"
    return None


def needs_torchvision(entry: Entry) -> bool:
    return entry.loader in ("torch", "swapped") and entry.workload in ("recipe", "validation")


def run(entry: Entry, warmup: float, seconds: float) -> Result:
    """Race in a fresh process, so that no loader inherits another's threads or memory."""
    command = [sys.executable, str(HERE / "race.py"), entry.loader, entry.workload]
    command += ["--warmup", str(warmup), "--seconds", str(seconds)]
    if entry.loader == "ray":
        command.insert(0, LOOPBACK_ONLY)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            output, errors = process.communicate(timeout=START_SECONDS + warmup + seconds)
        except subprocess.TimeoutExpired:
            process.terminate()  # not kill: it may have a daemon to stop
            raise RuntimeError("it did not finish in time") from None
    results = [line for line in output.splitlines() if line.startswith('{"samples_per_second"')]
    if not results:
        raise RuntimeError("\n".join(errors.splitlines()[-15:]) or f"exit status {process.returncode}")
    return Result(**json.loads(results[-1]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--loaders", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--rounds", type=int, default=3, help="runs of each, at least (default: 3)")
    parser.add_argument(
        "--most-rounds", type=int, default=MOST_ROUNDS, help="for a ratio that is not yet known to 10%%"
    )
    parser.add_argument(
        "--chart", type=Path, metavar="OUT.svg", help="also draw the results; needs matplotlib"
    )
    add_timing_arguments(parser)
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    loaders = []
    for loader in args.loaders:
        if reason := obstacle(loader):
            print(f"Leaving out {loader}: {reason}.", file=sys.stderr)
        else:
            loaders.append(loader)
    entries = [
        Entry(work, loader) for work in args.workloads for loader in loaders if work in workloads_of(loader)
    ]

    if not find_spec("torchvision") and any(map(needs_torchvision, entries)):
        print("Leaving out the DataLoaders' recipes: torchvision is not installed.", file=sys.stderr)
        entries = [entry for entry in entries if not needs_torchvision(entry)]

    rounds: Rounds = {}
    failed: set[Entry] = set()
    with photos_in_environment():
        for number in range(1, max(args.rounds, args.most_rounds) + 1):
            if number > args.rounds:  # An entry that stops never goes on, so that rounds stay paired.
                entries = [entry for entry in entries if entry in unsettled(rounds)]
            for entry in [entry for entry in entries if entry not in failed]:
                label = f"round {number}  {entry.workload:7} {entry.loader:9}"
                try:
                    result = run(entry, args.warmup, args.seconds)
                except RuntimeError as error:
                    print(f"{label} failed: {error}", file=sys.stderr)
                    failed.add(entry)
                else:
                    print(f"{label} {result.samples_per_second:12,.0f}/s", file=sys.stderr)
                    rounds.setdefault(entry, []).append(result)

    console = Console(highlight=False)
    console.print(
        f"\n{CORES} cores; rounds of {args.seconds:g} s; median rates, and ratios with 90% intervals"
    )
    console.print(results_table(rounds), targets_table(rounds))
    if args.chart:
        from chart import draw

        draw(rounds, args.chart)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
