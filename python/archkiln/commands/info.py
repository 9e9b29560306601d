"""Say what is installed, which devices it serves, and why not the others."""

from __future__ import annotations

import argparse
import platform
import subprocess
import sys
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from archkiln.commands.output import Outcome
from archkiln.errors import DriverError, ImageError

if TYPE_CHECKING:
    from archkiln.runtime.manifest import Manifest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(options: argparse.Namespace) -> Outcome:
    from archkiln.compiler.selection import by_reason
    from archkiln.runtime.discovery import BACKENDS
    from archkiln.runtime.module import module_of

    manifest = module_of().manifest
    problems = _extension_problems()
    for op, images in manifest.data["images"].items():
        for backend in images:
            try:
                manifest.image(op, backend)
            except ImageError as error:
                problems.append(str(error))
    # torch comes before the drivers, since it may bring the HIP runtime that launches would use.
    try:
        torch_version = str(import_module("torch").__version__)
    except (ImportError, OSError) as error:
        torch_version = f"not usable ({error})"

    drivers = {backend: _driver(backend, manifest) for backend in BACKENDS}
    data = {
        "version": metadata.version("archkiln"),
        "python": platform.python_version(),
        "torch": torch_version,
        "targets": {target["name"]: target["serves"] for target in manifest.targets},
        **{
            key: manifest.data[key]
            for key in ("commit", "compilers", "cross_run", "left_out", "ops")
        },
        "drivers": drivers,
        "problems": problems,
    }
    targets = (n if s == [n] else f"{n} (on {', '.join(s)})" for n, s in data["targets"].items())
    lines = [
        f"archkiln {data['version']} ({data['commit']}), Python {data['python']}",
        f"torch: {torch_version}",
        f"built with: {', '.join(data['compilers'].values())}",
        f"targets: {', '.join(targets)}",
        *(f"left out {line}" for line in by_reason(data["left_out"])),
        f"ops: {', '.join(data['ops'])}",
    ]
    for backend, driver in drivers.items():
        state = driver.get("error") or f"{driver['version']} from {driver['library']}"
        lines.append(f"{backend}: {state}")
        for index, device in enumerate(driver["devices"]):
            verdict = f"served by {device['target']}" if device["target"] else device["reason"]
            lines.append(f"  device {index}: {device['name']} ({device['arch']}): {verdict}")
    lines += [f"PROBLEM {problem}" for problem in problems]
    return Outcome(data, "\n".join(lines), ok=not problems)


def _extension_problems() -> list[str]:
    """In a process of its own, since a damaged library can end the one that loads it."""
    code = "import sys; sys.path = sys.argv[1:]; import archkiln.launch"
    done = subprocess.run(
        [sys.executable, "-c", code, *sys.path], capture_output=True, text=True, errors="replace"
    )
    if done.returncode == 0:
        return []
    cause = done.stderr.strip().rpartition("\n")[2]
    if done.returncode != 1:
        file = getattr(find_spec("archkiln.launch"), "origin", "it")
        cause = f"{file} ends the process with status {done.returncode}. Install the wheel again."
    return [f"the extension does not load: {cause}"]


def _driver(backend: str, manifest: Manifest) -> dict[str, Any]:
    from archkiln.runtime import discovery

    try:
        driver = discovery.open_driver(backend)
        found = [driver.describe(ordinal) for ordinal in range(driver.device_count())]
        version = driver.version()
    except DriverError as error:
        return {"error": str(error), "devices": []}
    devices = []
    for info in found:
        target, reason = manifest.serving(driver, info.arch)
        name = target["name"] if target else None
        devices.append({"name": info.name, "arch": info.arch, "target": name, "reason": reason})
    return {"library": driver.source, "version": version, "devices": devices}
