"""What a fat binary really holds, read with the vendors' own tools."""

import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from archkiln.compiler import amdgpu
from archkiln.compiler.toolchain import cuda_tool, run_tool
from archkiln.runtime.bundle import bundle_entries

WAVE_LANES = 32  # every NVIDIA card's, and what src/device is written for
# From sm90 on, the driver's reserved kilobyte is counted in a kernel's static shared memory.
_RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class KernelCode:
    registers: int
    static_shared_bytes: int
    scratch_bytes: int
    spills: int
    max_threads: int
    wave_lanes: int
    opcodes: Counter[str]


def split_image(backend: str, image: bytes) -> list[tuple[str, bytes]]:
    """Each piece of machine code, with its architecture."""
    if backend == "hip":
        return [(arch, image[span]) for arch, span in bundle_entries(image).items()]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "image.fatbin").write_bytes(image)
        run_tool(cuda_tool("cuobjdump"), "--extract-elf", "all", "image.fatbin", cwd=folder)
        return [(file.suffixes[-2][1:], file.read_bytes()) for file in Path(folder).glob("*.cubin")]


def read_kernels(backend: str, code: bytes) -> dict[str, KernelCode]:
    return _amd_kernels(code) if backend == "hip" else _nvidia_kernels(code)


def _opcodes(listing: str, heading: str, instruction: str) -> dict[str, Counter[str]]:
    _, *parts = re.split(heading, listing, flags=re.MULTILINE)
    return {
        name: Counter(re.findall(instruction, body, re.MULTILINE))
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


def _amd_kernels(code: bytes) -> dict[str, KernelCode]:
    opcodes = _opcodes(amdgpu.disassemble(code), r"^[0-9a-f]+ <(\S+)>:", r"^\t(\w+)")
    return {
        name: KernelCode(
            registers=entry[".vgpr_count"],
            static_shared_bytes=entry[".group_segment_fixed_size"],
            scratch_bytes=entry[".private_segment_fixed_size"],
            spills=entry[".vgpr_spill_count"] + entry[".sgpr_spill_count"],
            max_threads=entry[".max_flat_workgroup_size"],
            wave_lanes=entry[".wavefront_size"],
            opcodes=opcodes[name],
        )
        for name, entry in amdgpu.kernel_metadata(code).items()
    }


def _nvidia_kernels(code: bytes) -> dict[str, KernelCode]:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "image.cubin")
        cubin.write_bytes(code)
        usage = run_tool(cuda_tool("cuobjdump"), "--dump-resource-usage", cubin)
        listing = run_tool(cuda_tool("nvdisasm"), "--no-dataflow", cubin)
    opcodes = _opcodes(
        listing, r"^\.text\.(\S+):", r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?([A-Z][\w.]*)"
    )
    entries = re.findall(r'\.other\s+(\S+),@"STO_CUDA_ENTRY', listing)
    sections = re.split(r"^\s+\.section\s+([^,]+),", listing, flags=re.MULTILINE)
    attributes = dict(zip(sections[1::2], sections[2::2], strict=True))
    reserved = _RESERVED_SHARED_BYTES if ".nv.reservedSmem" in listing else 0
    lines = dict(re.findall(r"Function (\S+):\n(.*)", usage))
    kernels = {}
    for name in entries:
        used = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", lines[name])}
        bound = re.search(
            r"EIATTR_MAX_THREADS.*?\.word\s+(\w+)", attributes[f".nv.info.{name}"], re.S
        )
        kernels[name] = KernelCode(
            registers=used["REG"],
            static_shared_bytes=max(0, used["SHARED"] - reserved),
            scratch_bytes=used["STACK"] + used["LOCAL"],
            spills=sum(
                count for opcode, count in opcodes[name].items() if opcode.startswith("STL")
            ),
            max_threads=int(bound[1], 16) if bound else 0,
            wave_lanes=WAVE_LANES,
            opcodes=opcodes[name],
        )
    return kernels
