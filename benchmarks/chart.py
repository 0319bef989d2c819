"""Draws a comparison: a panel for each workload, with a bar for each loader."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from race import WORKLOADS
from report import Rounds, middle

NAMES = {
    "feedline": "Feedline",
    "torch": "DataLoader",
    "tf": "tf.data",
    "grain": "Grain",
    "spdl": "SPDL",
    "ray": "Ray Data",
}
OURS, OTHERS = "#1667b8", "#a9b1ba"
COLUMNS = 3


def draw(rounds: Rounds, path: Path) -> None:
    rates = {
        entry: middle(results).samples_per_second
        for entry, results in rounds.items()
        if entry.loader in NAMES
    }
    panels = {
        work: {NAMES[e.loader]: rate for e, rate in rates.items() if e.workload == work} for work in WORKLOADS
    }
    panels = {work: bars for work, bars in panels.items() if len(bars) > 1}
    rows = -(-len(panels) // COLUMNS)
    with rc_context({"svg.fonttype": "none", "font.size": 9}):
        figure = Figure((9, 1.45 * rows + 0.4), layout="constrained")
        figure.suptitle("Samples a second (longer is better; each panel has its own scale)")
        for number, (work, bars) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, COLUMNS, number, title=work, xticks=[], frame_on=False)
            drawn = axes.barh(
                bars.keys(), bars.values(), color=[OURS if name == "Feedline" else OTHERS for name in bars]
            )
            axes.bar_label(drawn, [EngFormatter()(float(f"{rate:.3g}")) for rate in bars.values()], padding=3)
            axes.set(xlim=(0, 1.3 * max(bars.values())), ylim=(len(NAMES) - 0.5, -0.5))
            axes.tick_params(length=0)
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
