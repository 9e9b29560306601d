"""Models suites on an RDNA target, from one emulated workgroup of each launch."""

from dataclasses import asdict
from typing import Any

import torch

from archkiln.bench.suite import Suite
from archkiln.commands.output import Outcome, table
from archkiln.emulator.session import device
from archkiln.errors import ArchkilnError

_HEADINGS = ("kernel", "bound", "us", "matrix share", "LDS MB", "global MB", "waves a SIMD")


def estimate_suites(chosen: dict[str, Suite], dtype: str, target: str) -> Outcome:
    data: dict[str, Any] = {}
    sections = []
    for name, suite in chosen.items():
        if suite.rehearse is None:
            continue
        data[name], rows = [], []
        for shape in suite.shapes:
            with device(target, sample=True) as gpu:
                work = suite.rehearse(shape, getattr(torch, dtype))
            label = "x".join(map(str, shape))
            total = sum(launch.estimate.seconds for launch in gpu.launches) * 1e6
            launches = [
                {"kernel": launch.name, **asdict(launch.estimate)} for launch in gpu.launches
            ]
            data[name].append(
                {"case": label, "microseconds": total, "rate": work / total, "launches": launches}
            )
            rows.append(
                [label, "whole call", "", f"{total:.1f}", "", "", "", "", f"{work / total:.3g}"]
            )
            rows += [["", *_row(launch), ""] for launch in launches]
        sections.append(
            f"{suite.title}\n{table([suite.axes, *_HEADINGS, suite.unit], rows, left=3)}"
        )
    if not sections:
        raise ArchkilnError(f"{', '.join(chosen)} can be timed, but not estimated")
    card = gpu.card
    caption = f"Estimates for {gpu.target} ({card}), {dtype}. They are modelled, not measured."
    header = {"estimate": True, "target": gpu.target, "card": card, "dtype": dtype}
    return Outcome(header | {"suites": data}, "\n\n".join([caption, *sections]))


def _row(launch: dict[str, Any]) -> list[str]:
    return [
        launch["kernel"],
        launch["bound"],
        f"{launch['seconds'] * 1e6:.1f}",
        f"{launch['matrix_share']:.0%}",
        f"{launch['lds_bytes'] / 1e6:.0f}",
        f"{(launch['global_bytes_read'] + launch['global_bytes_written']) / 1e6:.0f}",
        f"{launch['waves_per_simd']:g} ({launch['occupancy_limit']})",
    ]
