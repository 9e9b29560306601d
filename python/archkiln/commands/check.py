"""Run every installed kernel on this GPU against its reference, and write a report to send us."""

import argparse
import json
import platform
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from archkiln.commands import options as shared
from archkiln.commands.output import Outcome, table
from archkiln.errors import ArchkilnError
from archkiln.names import split_list, suggest

_RESULTS = ("passed", "wrong", "refused", "crashed", "hung", "not run")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", metavar="NAME", **shared.LISTED, help="these ops, kernels or instances"
    )
    parser.add_argument("--out", type=Path, help="default: archkiln-check-ARCH.json")
    parser.add_argument("--emulate", metavar="TARGET", help="check RDNA code with no GPU")
    parser.add_argument(
        "--timeout", type=int, default=120, metavar="N", help="seconds for one (default: 120)"
    )


def run(options: argparse.Namespace) -> Outcome:
    if missing := [name for name in ("torch", "tqdm") if not find_spec(name)]:
        raise ArchkilnError(f"checking needs {', '.join(missing)}: install archkiln[torch]")
    if not __debug__:
        raise ArchkilnError("the checks are assertions: run Python without -O or PYTHONOPTIMIZE")
    if options.timeout < 1:
        raise ArchkilnError(f"--timeout must be at least 1, not {options.timeout}")
    from tqdm import tqdm

    from archkiln.checks.report import check_each, checker, image_hashes, impersonal
    from archkiln.isolation import Worker
    from archkiln.runtime.module import module_of

    manifest = module_of().manifest
    with Worker(partial(_placed, checker, options.emulate)) as worker:
        device = worker.call(options.timeout, "describe")
        instances = _chosen(manifest.instances(device["target"]), options.only)
        results = {i["name"]: {"op": i["op"], "result": "not run"} for i in instances}
        report = {
            "format": 1,
            "archkiln": metadata.version("archkiln"),
            **{key: manifest.data[key] for key in ("commit", "compilers", "cross_run")},
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.machine()}",
            **device,
            "images": image_hashes(manifest, device["driver"].split()[0]),
            "results": results,
        }
        path = options.out or Path(f"archkiln-check-{device['arch']}.json")
        _save(path, report)
        checked = tqdm(check_each(worker, instances, options.timeout), "checking", len(results))
        try:
            # Saved as it goes, since a hung card can take the whole machine along.
            for result, name in zip(checked, results, strict=True):
                results[name] = result
                _save(path, report)
        except ArchkilnError as error:
            report["stopped"] = f"the GPU could not be opened again: {impersonal(str(error))}"
            _save(path, report)
    passed = all(result["result"] == "passed" for result in results.values())
    return Outcome(report, _text(report, path), passed)


def _placed(checker: Callable[[str], Any], emulate: str | None) -> Any:
    """Runs in the worker."""
    from archkiln.runtime.module import use_served_gpu

    if not emulate:
        use_served_gpu()
    return checker(emulate or "gpu")


def _chosen(instances: list[dict[str, Any]], typed: list[str]) -> list[dict[str, Any]]:
    wanted = {name.lower() for name in split_list(typed)}
    groups = {instance[key] for instance in instances for key in ("op", "kernel")}
    for name in sorted(wanted - groups - {instance["name"] for instance in instances}):
        raise ArchkilnError(
            f"unknown op, kernel or instance {name!r}. {suggest(name, sorted(groups))}"
        )
    return [i for i in instances if not wanted or wanted & {i["op"], i["kernel"], i["name"]}]


def _save(path: Path, report: dict[str, Any]) -> None:
    from archkiln.files import replace_file

    replace_file(path, json.dumps(report, indent=2) + "\n")


def _text(report: dict[str, Any], path: Path) -> str:
    results = report["results"]
    counts = Counter((result["op"], result["result"]) for result in results.values())
    kinds = [kind for kind in _RESULTS if kind == "passed" or any(k == kind for _, k in counts)]
    ops = dict.fromkeys(op for op, _ in counts)
    lines = [
        f"{report['device']} ({report['arch']}), served by {report['target']}",
        table(["op", *kinds], ([op, *(counts[op, kind] for kind in kinds)] for op in ops)),
        *(f"{name} {r['result']}: {r['detail']}" for name, r in results.items() if "detail" in r),
        *([f"Stopped: {report['stopped']}"] if "stopped" in report else []),
        f"The report is in {path}. It names no user, host or path.",
    ]
    return "\n".join(lines)
