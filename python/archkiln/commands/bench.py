"""Time whole calls beside their rivals."""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from importlib.util import find_spec
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import archkiln
from archkiln.bench.chart import draw_chart, speed_ratios
from archkiln.commands.output import Outcome
from archkiln.errors import ArchkilnError
from archkiln.expressions import DTYPE_CODES
from archkiln.names import parse_shapes, split_list, suggest

if TYPE_CHECKING:
    from archkiln.bench.suite import Shape, Suite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="such as linear (default: all)")
    parser.add_argument(
        "--shapes", nargs="+", default=[], help="for one suite, such as 4096x3072x9216"
    )
    parser.add_argument("--dtype", choices=DTYPE_CODES, default="bfloat16")
    parser.add_argument("--estimate", metavar="TARGET", help="model an RDNA target, with no GPU")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw an .svg or .png")
    parser.add_argument(
        "--results",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="chart what earlier runs printed with --json, and time nothing",
    )


def run(options: argparse.Namespace) -> Outcome:
    if options.chart or options.results:
        _check_chart(options)
    if options.results:
        runs = [_saved_run(path) for path in options.results]
        outcome = Outcome({"chart": str(options.chart)}, str(options.chart))
    else:
        outcome = _measure(options)
        runs = [outcome.data]
    if options.chart:
        draw_chart(runs, options.chart)
    return outcome


def _check_chart(options: argparse.Namespace) -> None:
    """Before minutes of timing."""
    chart = options.chart
    if not chart or chart.suffix.lower() not in (".svg", ".png") or not chart.parent.is_dir():
        raise ArchkilnError("--chart needs an .svg or .png file in a folder that exists")
    if options.estimate or (options.results and options.suites):
        raise ArchkilnError("a chart is of timed suites or of --results, and not of estimates")
    if not find_spec("matplotlib"):
        raise ArchkilnError("a chart needs matplotlib: install archkiln's [bench] extra")


def _saved_run(path: Path) -> dict[str, Any]:
    try:
        saved: dict[str, Any] = json.loads(path.read_bytes())
        rows, _, _ = speed_ratios([saved]), saved["device"], saved["dtype"]
        for name, ratios in rows.items():
            if not all(0 < ratio < inf for ratio in ratios):
                raise ValueError(f"in {name}, a time is no positive number")
    except (RecursionError, MemoryError):
        raise ArchkilnError(f"{path} is too large or too deep for saved results") from None
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise ArchkilnError(f"{path} is not what `bench --json` prints ({problem})") from None
    return saved


def _measure(options: argparse.Namespace) -> Outcome:
    try:
        archkiln.ops  # noqa: B018 - the lazy import words a missing torch
    except ModuleNotFoundError as error:
        raise ArchkilnError(str(error)) from None
    from archkiln.bench.suites import all_suites
    from archkiln.bench.timings import time_suites
    from archkiln.runtime.module import use_served_gpu

    suites = all_suites()
    names = split_list(options.suites) or list(suites)
    for name in names:
        if name not in suites:
            raise ArchkilnError(f"unknown suite {name!r}. {suggest(name, suites)}")
    chosen = {n: replace(suites[n], shapes=_shapes(options.shapes, n, suites[n])) for n in names}
    if options.estimate:
        from archkiln.bench.estimates import estimate_suites

        return estimate_suites(chosen, options.dtype, options.estimate)
    use_served_gpu()
    return time_suites(chosen, options.dtype)


def _shapes(typed: list[str], name: str, suite: Suite) -> list[Shape]:
    if typed and not suite.shapes:
        raise ArchkilnError(f"the suite {name} has shapes of its own: leave out --shapes")
    return parse_shapes(typed, suite.axes, f"the suite {name}") or list(suite.shapes)
