"""Read AMD code objects."""

import io
import tempfile
from pathlib import Path
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile

from archkiln.compiler.toolchain import llvm_tool, run_tool

_METADATA_NOTE = 32  # NT_AMDGPU_METADATA


def kernel_metadata(code_object: bytes) -> dict[str, dict[str, Any]]:
    """Each kernel's `amdhsa.kernels` entry. A linked object has one note per unit."""
    elf: Any = ELFFile(io.BytesIO(code_object))
    notes = [note for section in elf.iter_sections("SHT_NOTE") for note in section.iter_notes()]
    documents = [msgpack.unpackb(n["n_descdata"]) for n in notes if n["n_type"] == _METADATA_NOTE]
    return {kernel[".name"]: kernel for d in documents for kernel in d["amdhsa.kernels"]}


def disassemble(code_object: bytes, symbol: str | None = None) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image.co")
        path.write_bytes(code_object)
        scope = f"--disassemble-symbols={symbol}" if symbol else "--disassemble"
        return run_tool(llvm_tool("llvm-objdump"), scope, path)
