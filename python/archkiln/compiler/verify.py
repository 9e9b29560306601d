"""Check finished fat binaries against the manifest that ships with them."""

import struct
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from elftools.common.exceptions import ELFError

from archkiln.compiler.binaries import WAVE_LANES, KernelCode, read_kernels, split_image
from archkiln.compiler.toolchain import cuda_tool, llvm_tool
from archkiln.errors import ArchkilnError
from archkiln.runtime.manifest import MANIFEST_FILE, TIMES_FILE, Manifest, read_json

_FATBIN_MAGIC = b"\x50\xed\x55\xba\1\0"  # with its version; then the header's size and the rest's
_REGISTER_GRANULE = 8
_AWAIT_PREVIOUS_KERNEL = "ACQBULK"  # what griddepcontrol.wait compiles to


@dataclass
class Row:
    """One op on one target. Registers and shared memory are the largest of its kernels."""

    op: str
    target: str
    kernels: int = 0
    registers: int = 0
    shared_bytes: int = 0
    code_bytes: int = 0
    compile_seconds: float = 0.0
    slowest_unit_seconds: float = 0.0
    problems: list[str] = field(default_factory=list)


@dataclass
class Report:
    rows: list[Row]
    problems: list[str]


def verify(manifest: Manifest, *, unread: Collection[str] = ()) -> Report:
    """Of the `unread` ops it checks only that each image is whole, which needs no vendor's tool."""
    problems = []
    work = []
    for op, backend in product(manifest.data["ops"], manifest.data["compilers"]):
        if disassemble := op not in unread:
            # Found first, since a missing tool is no fault of the image.
            llvm_tool("llvm-objdump") if backend == "hip" else cuda_tool("nvdisasm")
        targets = [target for target in manifest.targets if target["backend"] == backend]
        image = manifest.data["images"][op].get(backend)
        try:
            data = manifest.image(op, backend) if image else b""
            code = split_image(backend, data) if image and disassemble else []
        except (ArchkilnError, struct.error) as error:
            problems.append(f"{op}: {error}")
            continue
        if image and backend == "cuda":
            problems += _span_faults(manifest, op, data)
        if not disassemble:
            continue
        for arch in sorted({arch for arch, _ in code} - {target["arch"] for target in targets}):
            problems.append(f"{image['file']}: holds code for {arch}, which is not planned")
        work += [(op, t, [piece for arch, piece in code if arch == t["arch"]]) for t in targets]
    listed = {image["file"] for op in manifest.data["images"].values() for image in op.values()}
    for name in sorted(
        {file.name for file in manifest.folder.iterdir()} - listed - {MANIFEST_FILE}
    ):
        problems.append(f"{name}: not in the manifest")

    # A wheel packed from images that were compiled elsewhere has no times.
    package: Any = manifest.folder.parent
    times = package / TIMES_FILE
    seconds = read_json(times) if times.is_file() else {}
    with ThreadPoolExecutor() as pool:
        rows = list(pool.map(lambda job: _check_target(manifest, seconds, *job), work))
    return Report(rows, problems + [f"{r.op} on {r.target}: {p}" for r in rows for p in r.problems])


def _span_faults(manifest: Manifest, op: str, image: bytes) -> list[str]:
    """A launch hands the driver whatever lies at the manifest's offset."""
    faults = []
    for target, spans in manifest.data["images"][op]["cuda"]["spans"].items():
        for name, (offset, size) in spans.items():
            header = _FATBIN_MAGIC + struct.pack("<HQ", 16, max(size - 16, 0))
            if not image.startswith(header, offset) or offset + size > len(image):
                faults.append(f"{op} on {target}: {name} has no fatbin at byte {offset}")
    return faults


def _check_target(
    manifest: Manifest,
    seconds: dict[str, dict[str, float]],
    op: str,
    target: dict[str, Any],
    code: list[bytes],
) -> Row:
    planned = {
        i["name"]: i["builds"][target["name"]]
        | {"seconds": seconds.get(i["name"], {}).get(target["name"], 0.0)}
        for i in manifest.instances(target["name"], op)
    }
    row = Row(op, target["name"], code_bytes=sum(map(len, code)))
    found: dict[str, KernelCode] = {}
    for piece in filter(None, code):
        try:
            found |= read_kernels(target["backend"], piece)
        except (ArchkilnError, ELFError) as error:
            row.problems.append(f"its code cannot be read: {error}")
    row.kernels = len(found)
    row.problems += [f"{name} is not planned" for name in found if name not in planned]
    for name, build in planned.items():
        row.compile_seconds += build["seconds"]
        row.slowest_unit_seconds = max(row.slowest_unit_seconds, build["seconds"])
        if (kernel := found.get(name)) is None:
            row.problems.append(f"{name} is missing")
            continue
        row.registers = max(row.registers, kernel.registers)
        row.shared_bytes = max(row.shared_bytes, kernel.static_shared_bytes + build["shared_bytes"])
        faults = kernel_faults(kernel, build, target["limits"])
        row.problems += [f"{name} {fault}" for fault in faults]
    return row


def kernel_faults(kernel: KernelCode, build: dict[str, Any], limits: dict[str, int]) -> list[str]:
    faults = []
    # An instruction is named by its start; `|` separates the names it has on different chips.
    if not any(
        opcode.startswith(tuple(build["instruction"].split("|"))) for opcode in kernel.opcodes
    ):
        faults.append(f"has no {build['instruction']} instruction")
    if build.get("early_start") and not kernel.opcodes[_AWAIT_PREVIOUS_KERNEL]:
        faults.append("has early_start, but never calls ak::await_previous_kernel()")
    if kernel.spills or kernel.scratch_bytes:
        faults.append(f"has {kernel.spills} spills and {kernel.scratch_bytes} bytes of scratch")
    if kernel.max_threads != build["threads"]:
        faults.append(f"was compiled for {kernel.max_threads} threads, not {build['threads']}")
    if (lanes := kernel.wave_lanes) != WAVE_LANES:
        faults.append(f"has waves of {lanes} lanes, but src/device is written for {WAVE_LANES}")
    granules = -(-kernel.registers // _REGISTER_GRANULE)
    used = {
        "shared_bytes": kernel.static_shared_bytes + build["shared_bytes"],
        "threads": kernel.max_threads,
        "registers": kernel.registers,
        "block_registers": granules * _REGISTER_GRANULE * -(-kernel.max_threads // lanes) * lanes,
    }
    faults += [
        f"needs {n} {key}, over the limit of {limits[key]}"
        for key, n in used.items()
        if n > limits[key]
    ]
    return faults
