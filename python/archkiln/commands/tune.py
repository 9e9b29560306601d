"""Race an op's candidate schedules on this GPU, and write the winners beside the op."""

import argparse
import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from archkiln.commands import options as shared
from archkiln.commands.output import Outcome, table
from archkiln.errors import ArchkilnError

_COUNTS = {
    "max-candidates": (0, "new candidates to try for each variant (default: 64)"),
    "max-new": (0, "schedules that the next build may gain (default: 6)"),
    "held-out": (1, "other shapes that must confirm each rule (default: 8)"),
    "timeout": (1, "seconds after which a candidate counts as hung (default: 30)"),
    "seconds": (1, "stop timing after this long, and write the rules confirmed by then"),
    "jobs": (1, "compilers at once (default: what the cores and memory allow)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="such as int8_linear")
    shared.add(parser, "project")
    parser.add_argument("--shapes", **shared.LISTED, help="such as 77x2048x2048")
    for name, (_, meaning) in _COUNTS.items():
        parser.add_argument(f"--{name}", type=int, metavar="N", help=meaning)
    for name, meaning in (
        ("fresh", "start from op.toml alone, and replace this card's tuned file"),
        ("every-card", "write rules for the whole target, and not for this card alone"),
        ("dry-run", "write nothing"),
    ):
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    parser.add_argument("--cache", type=Path, help="of candidates (default: PROJECT/build/tune)")
    no_gpu = parser.add_mutually_exclusive_group()
    no_gpu.add_argument("--compile-for", metavar="TARGET", help="only fill the cache, with no GPU")
    no_gpu.add_argument(
        "--emulate", metavar="TARGET", default="", help="a dry run on modelled RDNA times"
    )


def run(options: argparse.Namespace) -> Outcome:
    if missing := [name for name in ("torch", "tqdm", "psutil") if not find_spec(name)]:
        raise ArchkilnError(f"tuning needs {', '.join(missing)}: install archkiln[build,torch]")
    from archkiln.tuning.session import Session, Settings

    counts: dict[str, Any] = {}
    for name, (least, _) in _COUNTS.items():
        if (count := getattr(options, key := name.replace("-", "_"))) is not None:
            if count < least:
                raise ArchkilnError(f"--{name} must be at least {least}, not {count}")
            counts[key] = count
    settings = Settings(
        shapes=tuple(options.shapes),
        cache=options.cache,
        fresh=options.fresh,
        every_card=options.every_card,
        write=not (options.dry_run or options.emulate),
        emulate=options.emulate,
        **counts,
    )
    session = Session(options.project, options.op, settings)
    data = session.compile_only(options.compile_for) if options.compile_for else session.tune()
    sections = [text for item in data["kernels"].items() if (text := _kernel_text(*item))]
    if not options.compile_for:
        sections.append(_verdict(data, settings.write))
    if data.get("cut_short"):
        sections.append("--seconds ended the search early, so a longer one may find more.")
    if options.emulate:
        sections.append("These times are modelled, not measured.")
    return Outcome(data, "\n\n".join(sections))


def _kernel_text(name: str, kernel: dict[str, Any]) -> str:
    if kernel.get("shapes") == [] and not kernel["discarded"]:
        return ""
    total = len({*kernel["candidates"].values(), *kernel["discarded"]})
    lines = [f"{name}: {total} candidates, {len(kernel['discarded'])} discarded"]
    if kernel["untried"]:
        lines[0] += f", and {kernel['untried']} more beyond --max-candidates"
    kinds: dict[str, tuple[str, str]] = {}
    counts = Counter[str]()
    for candidate, reason in kernel["discarded"].items():
        kinds.setdefault(kind := re.sub(r"\d+", "", reason), (candidate, reason))
        counts[kind] += 1
    for kind, (candidate, reason) in kinds.items():
        others = f" (and {counts[kind] - 1} alike)" if counts[kind] > 1 else ""
        lines.append(f"  {candidate}: {reason}{others}")
    rows = []
    for rule in kernel.get("rules", []):
        speeds = (
            geometric_mean(time["before"] / time["after"] for time in rule["times"] if key in time)
            for key in ("given", "held_out")
        )
        rows.append([rule["replace"], rule["use"], *(f"{s:.2f}x" for s in speeds), rule["when"]])
    if rows:
        lines.append(table(["replace", "use", "given", "held out", "when"], rows, left=5))
    if unconfirmed := kernel.get("unconfirmed"):
        best = min(unconfirmed, key=lambda win: win["ratio"])
        lines.append(
            f"  Wins with no confirmed range: {len(unconfirmed)}, the largest "
            f"{1 / best['ratio']:.2f}x at {best['call']}. Try more --shapes near it."
        )
    return "\n".join(lines)


def _verdict(data: dict[str, Any], may_write: bool) -> str:
    found = sum(len(kernel["rules"]) for kernel in data["kernels"].values())
    if not found:
        fate = f"{data['file']} is removed" if data["written"] else "nothing was written"
        return f"On {data['device']}, no gain beyond the noise was confirmed: {fate}."
    rules = "1 rule" if found == 1 else f"{found} rules"
    if not may_write:
        return f"Found {rules} for {data['device']}. A dry run writes nothing."
    return f"Wrote {rules} to {data['file']}. Build and install again for them to apply."
