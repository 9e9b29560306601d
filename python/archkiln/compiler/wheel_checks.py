"""Check a finished wheel as a package: its files, its size, its tag and what it links."""

import csv
import io
import json
import re
import subprocess
import sys
import zipfile
import zlib
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import new as new_hash
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from archkiln.commands.output import table
from archkiln.compiler.verify import Report, verify
from archkiln.errors import BuildError, ImageError
from archkiln.runtime.manifest import MANIFEST_FILE, Manifest

_OLD_MANYLINUX = {"1": "2_5", "2010": "2_12", "2014": "2_17"}
_MOST_BYTES, _MOST_METADATA_BYTES = 2**29, 2**24  # of one file
_GPU_LIBRARIES = re.compile(
    r"(lib)?(torch|c10|cu(da|blas|dnn|fft|rand|solver|sparse)|nv(cuda|rtc|jit|idia)|nccl"
    r"|amd(hip|_comgr)|hip|hsa|roc|rccl|miopen)",
    re.IGNORECASE,
)


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as wheel:
            for member in wheel.infolist():
                most = _MOST_METADATA_BYTES if ".dist-info/" in member.filename else _MOST_BYTES
                if member.file_size > most:
                    raise ImageError(f"{path}: {member.filename} unpacks to over {most} bytes")
            yield wheel
    except (zipfile.BadZipFile, zlib.error, EOFError, csv.Error) as error:
        raise ImageError(f"{path} is not a whole wheel: {error}") from None


@contextmanager
def open_wheel(path: Path) -> Iterator[tuple[zipfile.ZipFile, Manifest]]:
    with open_archive(path) as wheel:
        names = [name for name in wheel.namelist() if name.endswith(f"/images/{MANIFEST_FILE}")]
        if not names:
            raise ImageError(f"{path} has no images/{MANIFEST_FILE}, so archkiln did not build it")
        yield wheel, Manifest(zipfile.Path(wheel, names[0].removesuffix(MANIFEST_FILE)))


def verify_wheel(path: Path, *, disassemble: bool = True) -> Report:
    with open_archive(path) as wheel:
        # Nothing more is read from files that are known to be wrong.
        if faults := _record_faults(wheel):
            return Report([], faults)
    with open_wheel(path) as (wheel, manifest):
        faults = _package_faults(path, wheel, manifest)
        report = verify(manifest, unread=() if disassemble else manifest.data["ops"])
    return Report(report.rows, faults + report.problems)


def _record_faults(wheel: zipfile.ZipFile) -> list[str]:
    """Files that are not as RECORD lists them."""
    record = metadata_file(wheel, "RECORD")
    rows = csv.reader(wheel.read(record).decode(errors="replace").splitlines())
    listed = {row[0]: row[1] for row in rows if len(row) == 3}
    present = [name for name in wheel.namelist() if not name.endswith("/")]
    faults = [f"{name} is in RECORD, but missing" for name in listed if name not in present]
    for name in (name for name in present if name != record):
        algorithm, _, expected = listed.get(name, "").partition("=")
        if algorithm not in ("sha256", "sha384", "sha512"):
            faults.append(f"{name} was added: RECORD has no hash of it")
            continue
        hashed = new_hash(algorithm)
        with wheel.open(name) as file:
            while piece := file.read(2**20):
                hashed.update(piece)
        if urlsafe_b64encode(hashed.digest()).rstrip(b"=").decode() != expected:
            faults.append(f"{name} was altered: its hash is not the one in RECORD")
    return faults


def _package_faults(path: Path, wheel: zipfile.ZipFile, manifest: Manifest) -> list[str]:
    parts = path.name.removesuffix(".whl").split("-")
    if len(parts) not in (5, 6) or path.suffix != ".whl":
        return [f"{path.name} is not a wheel's name, so pip refuses it. Restore the name."]
    version, (python, abi, platforms) = parts[1], parts[-3:]
    faults = []
    declared = re.findall(
        r"^Tag: (\S+)", wheel.read(metadata_file(wheel, "WHEEL")).decode(), re.MULTILINE
    )
    if {f"{python}-{abi}-{platform}" for platform in platforms.split(".")} != set(declared):
        faults.append(f"its name has other tags than its WHEEL file: {', '.join(declared)}")
    if (planned := manifest.data["wheel"]) and version.partition("+")[2] != planned["label"]:
        faults.append(f"it holds the {planned['name']} wheel's code, but its version is {version}")
    faults += _budget_faults(path, manifest)

    binaries = [n for n in wheel.namelist() if re.search(r"\.(so(\.\d+)*|pyd|dll)$", n)]
    if not any(re.search(r"/launch\.[^/]*$", name) for name in binaries):
        return [*faults, "it has no launch extension"]
    for name in binaries:
        linked = linked_libraries(wheel.read(name))
        faults += [f"{name} links {library}" for library in linked if _GPU_LIBRARIES.match(library)]
    if abi == "abi3":
        faults += _abi3_faults(path)
    if "manylinux" in platforms:
        faults += _manylinux_faults(path, platforms)
    return faults


def _budget_faults(path: Path, manifest: Manifest) -> list[str]:
    planned, size = manifest.data["wheel"], path.stat().st_size
    if not planned or size <= planned["max_bytes"]:
        return []
    ops = manifest.data["ops"]
    rows = []
    for target in manifest.targets:
        images = (manifest.data["images"][op].get(target["backend"], {}) for op in ops)
        sizes = [image.get("target_bytes", {}).get(target["name"], 0) for image in images]
        rows.append([target["name"], *sizes, sum(sizes)])
    rows.append(["all", *map(sum, list(zip(*rows, strict=True))[1:])])
    return [
        f"{path.name} has {size} bytes, over the {planned['name']} wheel's budget of "
        f"{planned['max_bytes']}. Bytes of code:\n{table(['target', *ops, 'all'], rows)}"
    ]


def metadata_file(wheel: zipfile.ZipFile, name: str) -> str:
    for member in wheel.namelist():
        if re.fullmatch(rf"[^/]+\.dist-info/{name}", member):
            return member
    raise ImageError(f"{wheel.filename} is not a whole wheel: it has no {name} file")


def linked_libraries(binary: bytes) -> list[str]:
    if binary.startswith(b"MZ"):
        _require("pefile")
        import pefile

        imports = getattr(pefile.PE(data=binary), "DIRECTORY_ENTRY_IMPORT", [])
        return [entry.dll.decode() for entry in imports]
    elf: Any = ELFFile(io.BytesIO(binary))
    sections = elf.iter_sections("SHT_DYNAMIC")
    return [tag.needed for section in sections for tag in section.iter_tags("DT_NEEDED")]


def _abi3_faults(path: Path) -> list[str]:
    faults = []
    for audited in _report("abi3audit", "--strict", "--report", path)["specs"].values():
        for extension in audited["wheel"]:
            result = extension["result"]
            if symbols := [*result["non_abi3_symbols"], *result["future_abi3_objects"]]:
                faults.append(
                    f"{extension['name']} uses more than Python {result['baseline']}'s stable "
                    f"ABI: {', '.join(symbols)}"
                )
    return faults


def _manylinux_faults(path: Path, platforms: str) -> list[str]:
    def glibc(tags: str) -> list[tuple[int, int]]:
        for old, new in _OLD_MANYLINUX.items():
            tags = tags.replace(f"manylinux{old}_", f"manylinux_{new}_")
        return [(int(a), int(b)) for a, b in re.findall(r"manylinux_(\d+)_(\d+)", tags)]

    earned = _report("auditwheel", "show", "--json", path)["overall_tag"]
    if glibc(earned) and all(glibc(earned)[0] <= claimed for claimed in glibc(platforms)):
        return []
    return [f"it is tagged {platforms}, but auditwheel finds it fit only for {earned}"]


def _require(tool: str) -> None:
    if not find_spec(tool):
        raise BuildError(f"checking a wheel needs {tool}: install archkiln's [verify] extra")


def _report(tool: str, *arguments: str | Path) -> Any:
    _require(tool)
    command = [sys.executable, "-m", tool, *arguments[:-1], Path(arguments[-1]).absolute()]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    try:
        return json.loads(done.stdout)
    except ValueError:
        raise BuildError(f"{tool} failed: {done.stderr.strip()}") from None
