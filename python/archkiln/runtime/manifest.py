"""A built module's manifest and images, in an installed package or in a wheel."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from archkiln.errors import ImageError
from archkiln.expressions import Expression, Number
from archkiln.names import shortened

if TYPE_CHECKING:
    import zipfile
    from pathlib import Path

    from archkiln.runtime.driver import Driver

MANIFEST_FILE = "manifest.json"
MANIFEST_FORMAT = 2  # also covers what an extension and this runtime say to each other
# Beside the folder of images, since it alone differs between two builds of one commit.
TIMES_FILE = "compile_seconds.json"
_REINSTALL = "Install the wheel again."
_MOST_JSON_BYTES = 2**24
# What readers rely on. A list holds any number of its item, and "*" stands for every key.
_SHAPE = {
    "commit": str, "compilers": {"*": str}, "cross_run": bool, "features": [str],
    "left_out": {"*": str}, "ops": [str], "schedules": [str],
    "targets": [{"name": str, "backend": str, "arch": str, "features": [str], "serves": [str]}],
    "functions": {"*": {"ops": [str], "arguments": dict, "rules": list}},
    "instances": [{"name": str, "op": str, "builds": dict}],
    "images": {"*": {"*": {"file": str, "bytes": int, "crc32": int}}},
}  # fmt: skip

_parsed = cache(Expression)


class Manifest:
    def __init__(self, folder: Path | zipfile.Path) -> None:
        self.folder = folder
        self.data: dict[str, Any] = read_json(folder / MANIFEST_FILE)
        if (found := self.data.get("format", 1)) != MANIFEST_FORMAT:
            raise ImageError(
                f"{folder / MANIFEST_FILE} has format {found!r}, and this archkiln reads format "
                f"{MANIFEST_FORMAT}. Build that package again with this archkiln."
            )
        if key := _misfit(self.data, _SHAPE):
            raise ImageError(f"{folder / MANIFEST_FILE} is damaged at {key[1:]}. {_REINSTALL}")
        self.targets: list[dict[str, Any]] = self.data["targets"]

    def image(self, op: str, backend: str) -> bytes:
        """As a driver takes it. Checked first, since one given a truncated image may crash."""
        entry = self.data["images"][op][backend]
        path = self.folder / entry["file"]
        data = _read(path, entry["bytes"])
        if len(data) != entry["bytes"]:
            raise ImageError(f"{path} has {len(data)} bytes, not {entry['bytes']}. {_REINSTALL}")
        if zlib.crc32(data) != entry["crc32"]:
            raise ImageError(f"{path} fails its checksum. {_REINSTALL}")
        if backend == "cuda":
            return data
        from archkiln.runtime.bundle import decompress_bundle

        return decompress_bundle(data)

    def span(self, op: str, target: dict[str, Any], instance: str) -> tuple[int, int]:
        """The offset and size of what a driver loads for an instance. HIP takes the whole image."""
        spans = self.data["images"][op][target["backend"]].get("spans")
        offset, size = spans[target["name"]][instance] if spans else (0, 0)
        return offset, size

    def instances(self, target: str, op: str | None = None) -> list[dict[str, Any]]:
        return [
            i for i in self.data["instances"] if target in i["builds"] and op in (None, i["op"])
        ]

    def target_serving(self, arch: str) -> dict[str, Any] | None:
        return next((target for target in self.targets if arch in target["serves"]), None)

    def why_not_served(self, arch: str) -> str:
        served = ", ".join(name for target in self.targets for name in target["serves"])
        left_out = self.data["left_out"].get(arch)
        cause = f" (the build left it out: {left_out})" if left_out else ""
        return f"this build has no code for {arch}{cause}; it serves {served}"

    def serving(self, driver: Driver, arch: str) -> tuple[dict[str, Any] | None, str]:
        """The target that runs on such a device under this driver, or None and why not."""
        if (target := self.target_serving(arch)) is None:
            return None, self.why_not_served(arch)
        reason = driver.objection(self.data["compilers"][target["backend"]])
        return None if reason else target, reason

    def rules(self, function: str) -> list[tuple[str, Expression]]:
        rules = self.data["functions"][function]["rules"]
        try:
            return [(reason, _parsed(text)) for reason, text in rules]
        except (ValueError, TypeError) as error:
            problem = f"has a bad rule for {function} ({shortened(str(error))})"
            raise ImageError(f"{self.folder / MANIFEST_FILE} {problem}. {_REINSTALL}") from None

    @staticmethod
    def holds(rule: Expression, values: Mapping[str, Number]) -> bool:
        """True also if it depends on a name that is not given."""
        return _holds(rule, tuple((name, values[name]) for name in rule.names if name in values))

    def objection(
        self, function: str, target: dict[str, Any] | None, codes: Mapping[str, Number]
    ) -> str:
        """Why a function refuses these arguments, or "". Rules on what is not given are skipped."""
        entry, built = self.data["functions"][function], self.data["ops"]
        known = {}
        if target:
            if absent := [op for op in entry["ops"] if op not in built]:
                return f"the op {absent[0]} is not in this build, which has {', '.join(built)}"
            known = {name: int(name in target["features"]) for name in self.data["features"]}
        values = {**known, **codes}
        for reason, rule in self.rules(function):
            if not self.holds(rule, values):
                shown = (
                    f"{name}={_label(labels, codes[name])}"
                    for name, labels in entry["arguments"].items()
                    if name in rule.names and name in codes
                )
                return f"{reason} ({', '.join(shown)})".removesuffix(" ()")
        return ""


def read_json(path: Path | zipfile.Path) -> dict[str, Any]:
    try:
        data = json.loads(_read(path, _MOST_JSON_BYTES))
    except (ValueError, RecursionError, MemoryError) as error:
        raise ImageError(f"{path} is damaged ({error}). {_REINSTALL}") from None
    if not isinstance(data, dict):
        raise ImageError(f"{path} is damaged (it holds no object). {_REINSTALL}")
    return data


def _read(path: Path | zipfile.Path, most: int) -> bytes:
    data = bytearray()
    try:
        with path.open("rb") as file:
            while len(data) <= most and (piece := file.read(2**20)):
                data += piece
    except OSError:
        raise ImageError(f"{path} is missing or unreadable. {_REINSTALL}") from None
    if len(data) > most:
        raise ImageError(f"{path} has more than {most} bytes. {_REINSTALL}")
    return bytes(data)


def _misfit(value: Any, shape: Any) -> str:
    """The path to the first value that is not of its shape, or ""."""
    if type(value) not in (shape, type(shape)):
        return " "
    if isinstance(shape, list):
        inner = [(index, item, shape[0]) for index, item in enumerate(value)]
    elif isinstance(shape, dict):
        keys = value if "*" in shape else shape
        inner = [(key, value.get(key), shape.get("*") or shape[key]) for key in keys]
    else:
        return ""
    faults = (f".{key}{rest}".rstrip() for key, *pair in inner if (rest := _misfit(*pair)))
    return next(faults, "")


@lru_cache(maxsize=2**14)
def _holds(rule: Expression, values: tuple[tuple[str, Number], ...]) -> bool:
    """A model asks the same questions of many layers."""
    try:
        return bool(rule.bind(dict(values)).constant != 0)
    except ZeroDivisionError:
        return False


def _label(values: dict[str, int] | None, code: Number) -> str:
    return next((label for label, known in (values or {}).items() if known == code), str(code))
