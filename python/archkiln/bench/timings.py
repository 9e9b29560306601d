"""Runs suites on the GPU, and reports the times."""

import platform
import sys
from dataclasses import asdict
from importlib import metadata
from statistics import geometric_mean
from typing import Any

import torch

from archkiln.bench.suite import Result, Suite
from archkiln.commands.output import Outcome, table
from archkiln.errors import ArchkilnError
from archkiln.runtime.module import module_of


def time_suites(chosen: dict[str, Suite], dtype: str) -> Outcome:
    if not torch.cuda.is_available():
        raise ArchkilnError(f"timing needs a GPU, and torch {torch.__version__} sees none")

    module, device = module_of(), torch.cuda.current_device()
    opened = module.open(device)
    setting = {
        "device": module.describe(device).name,
        "target": opened.target["name"]
        + (" (cross-run)" if module.manifest.data["cross_run"] else ""),
        "driver": f"{opened.driver.backend} {opened.driver.version()}",
        "commit": module.manifest.data["commit"],
        "python": platform.python_version(),
        **{name: _version(name) for name in ("archkiln", "torch", "comfy-kitchen")},
        "dtype": dtype,
    }
    suites, sections = {}, [", ".join(f"{key} {value}" for key, value in setting.items())]
    torch.manual_seed(0)
    for name, suite in chosen.items():
        results = []
        with torch.inference_mode():
            for result in suite.run(suite.shapes, getattr(torch, dtype)):
                print(f"{name} {result.case}", file=sys.stderr)
                results.append(result)
        suites[name], text = _summary(suite, results)
        sections.append(text)
    return Outcome({**setting, "suites": suites}, "\n\n".join(sections))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _summary(suite: Suite, results: list[Result]) -> tuple[dict[str, Any], str]:
    ours, *rivals = dict.fromkeys(name for result in results for name in result.microseconds)
    rows: list[list[str]] = []
    ratios: dict[str, list[float]] = {rival: [] for rival in rivals}
    for result in results:
        times = result.microseconds
        rate = "" if result.rate is None else f"{result.rate:.{2 if result.rate < 100 else 0}f}"
        rows.append([result.case, f"{times[ours]:.2f}", rate])
        for rival in rivals:
            if rival in times:
                ratios[rival].append(times[rival] / times[ours])
            rows[-1] += (
                [f"{times[rival]:.2f}", f"{ratios[rival][-1]:.2f}x"] if rival in times else ["", ""]
            )
    means = {rival: geometric_mean(values) for rival, values in ratios.items()}
    if means:
        rows.append(
            ["geometric mean", "", "", *(c for m in means.values() for c in ("", f"{m:.2f}x"))]
        )
    headings = [
        suite.axes,
        f"{ours} us",
        suite.unit,
        *(c for r in rivals for c in (f"{r} us", "ratio")),
    ]
    data = {"unit": suite.unit, "results": list(map(asdict, results)), "geometric_means": means}
    text = f"{suite.title}\n{table(headings, rows)}"
    peaks = [
        [result.case, name, f"{peak / 2**20:.0f}", f"{result.errors[name]:.4f}"]
        for result in results
        for name, peak in result.peak_bytes.items()
    ]
    if peaks:
        text += f"\n\n{table([suite.axes, '', 'peak MiB', 'relative error'], peaks, left=2)}"
    return data, text
