"""A chart of each case's speed against its rivals, from what `archkiln bench --json` prints."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from archkiln.errors import ArchkilnError

_AHEAD, _BEHIND, _INK = "#1f77b4", "#d62728", "#222222"


def speed_ratios(runs: Iterable[Mapping[str, Any]]) -> dict[str, list[float]]:
    """For each suite and rival, the rival's time over ours in each case."""
    rows: dict[str, list[float]] = {}
    for run in runs:
        for name, suite in run["suites"].items():
            for result in suite["results"]:
                rivals = dict(result["microseconds"])
                ours = rivals.pop("archkiln")
                for rival, time in rivals.items():
                    rows.setdefault(f"{name}, against {rival}", []).append(time / ours)
    return rows


def draw_chart(runs: list[dict[str, Any]], path: Path) -> None:
    """In the format that the file's suffix names."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    if not (rows := speed_ratios(runs)):
        raise ArchkilnError("there is nothing to chart: no case was timed beside a rival")
    figure = Figure(figsize=(8.5, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for row, ratios in enumerate(rows.values()):
        colours = [_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios]
        axes.scatter(ratios, [row] * len(ratios), s=14, c=colours, alpha=0.6, linewidths=0)
        axes.scatter([mean := geometric_mean(ratios)], [row], s=130, c=_INK, marker="|")
        beside = axes.get_yaxis_transform()
        axes.text(1.01, row, f"{mean:.2f}x", va="center", fontsize=9, transform=beside)
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9, parse_math=False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.set_xlabel("archkiln's speed over the rival's: a dot a case, a bar their geometric mean")
    settings = dict.fromkeys(f"{run['device']}, {run['dtype']}" for run in runs)
    axes.set_title("; ".join(settings), fontsize=10, parse_math=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "archkiln"}):
        figure.savefig(path)
