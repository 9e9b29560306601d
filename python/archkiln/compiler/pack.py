"""Gather each op's machine code into its images. It needs no vendor's tool, so any host can."""

import json
import shutil
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from archkiln.compiler.emit.commands import linked_path, object_path
from archkiln.compiler.origin import changed_file, portable_reads, reads_of
from archkiln.compiler.reads import Reads
from archkiln.errors import BuildError
from archkiln.runtime.bundle import bundle_entries, compress_bundle, write_bundle
from archkiln.runtime.manifest import MANIFEST_FILE, TIMES_FILE, Manifest

PLAN_FILE = "plan.json"
ORIGIN_FILE = "origin.json"
_SUFFIXES = {"cuda": "fatbin", "hip": "hipfb"}

Json = dict[str, Any]
# By op, target and name: an instance's fatbin on CUDA, and the op's code object on HIP.
Code = Callable[[str, Json, str], bytes]


def pack(kiln: Path, ninja_log: Path) -> None:
    """Write the part of the package that is the same on every platform, under `packed`."""
    manifest = json.loads((kiln / PLAN_FILE).read_bytes())
    manifest |= json.loads((kiln / ORIGIN_FILE).read_bytes())
    project, *supplied = map(Path, manifest.pop("folders"))
    if manifest["line"]:
        manifest["read"] = _sources_read(kiln, manifest, project, supplied)
    shutil.rmtree(kiln / "packed", ignore_errors=True)
    (folder := kiln / "packed" / "images").mkdir(parents=True)
    if prebuilt := manifest.pop("prebuilt"):
        code = _prebuilt_code(prebuilt)
    else:
        code = partial(_linked_code, kiln)
        folder.with_name(TIMES_FILE).write_text(json.dumps(_compile_seconds(manifest, ninja_log)))
    with ThreadPoolExecutor() as pool:
        images = pool.map(partial(_write_op, folder, manifest, code), manifest["ops"])
        manifest["images"] = dict(zip(manifest["ops"], images, strict=True))
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, separators=(",", ":")))


def _sources_read(kiln: Path, manifest: Json, project: Path, supplied: list[Path]) -> Reads:
    """For the job that packs these images into a wheel to compare with its own checkout."""
    units = (
        object_path(i["name"], target) for i in manifest["instances"] for target in i["builds"]
    )
    reads: Reads = {}
    for unit in units:
        for path, digest in reads_of(kiln / unit).items():
            reads[path] = digest if reads.get(path, digest) == digest else "?"
    portable = portable_reads(reads, project, supplied)
    if changed := changed_file(portable, project):
        raise BuildError(f"{changed} changed during the build. Build again.")
    return portable


def _write_op(folder: Path, manifest: Json, code: Code, op: str) -> Json:
    entries = {}
    instances = [instance for instance in manifest["instances"] if instance["op"] == op]
    for backend, suffix in _SUFFIXES.items():
        members = [
            (target, names)
            for target in manifest["targets"]
            if target["backend"] == backend
            if (names := [i["name"] for i in instances if target["name"] in i["builds"]])
        ]
        if members:
            join = _join_fatbins if backend == "cuda" else _join_code_objects
            data, entry = join(op, members, code)
            file = folder / f"{op}.{suffix}"
            file.write_bytes(data)
            entries[backend] = {"file": file.name, "bytes": len(data), "crc32": zlib.crc32(data)}
            entries[backend] |= entry
    return entries


def _join_fatbins(op: str, members: list[tuple[Json, list[str]]], code: Code) -> tuple[bytes, Json]:
    """End to end, as in a library's .nv_fatbin section."""
    data, spans, sizes = bytearray(), {}, {}
    for target, names in members:
        start, located = len(data), {}
        for name in names:
            fatbin = code(op, target, name)
            located[name] = (len(data), len(fatbin))
            data += fatbin
        spans[target["name"]], sizes[target["name"]] = located, len(data) - start
    return bytes(data), {"target_bytes": sizes, "spans": spans}


def _join_code_objects(
    op: str, members: list[tuple[Json, list[str]]], code: Code
) -> tuple[bytes, Json]:
    objects = {target["arch"]: code(op, target, op) for target, _ in members}
    data = compress_bundle(write_bundle(objects))
    # Compressed together, each is charged its share of the file.
    ratio = len(data) / sum(map(len, objects.values()))
    sizes = {target["name"]: round(len(objects[target["arch"]]) * ratio) for target, _ in members}
    return data, {"target_bytes": sizes}


def _linked_code(kiln: Path, op: str, target: Json, name: str) -> bytes:
    return (kiln / linked_path(name, target["name"])).read_bytes()


def _prebuilt_code(folders: dict[str, str]) -> Code:
    manifest_in = cache(lambda folder: Manifest(Path(folder)))
    image_in = cache(lambda folder, op, backend: manifest_in(folder).image(op, backend))

    def code(op: str, target: Json, name: str) -> bytes:
        folder = folders[target["name"]]
        image: bytes = image_in(folder, op, target["backend"])
        if target["backend"] == "hip":
            return image[bundle_entries(image)[target["arch"]]]
        offset, size = manifest_in(folder).span(op, target, name)
        return image[offset : offset + size]

    return code


def _compile_seconds(manifest: Json, ninja_log: Path) -> dict[str, dict[str, float]]:
    rows = (line.split("\t") for line in ninja_log.read_text(encoding="utf-8").splitlines()[1:])
    seconds = {
        "/".join(Path(output).parts[-3:]): (int(end) - int(start)) / 1000
        for start, end, _, output, _ in rows
    }
    return {
        i["name"]: {target: seconds[object_path(i["name"], target)] for target in i["builds"]}
        for i in manifest["instances"]
    }
