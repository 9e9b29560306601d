"""Keeps a truncated extension from the dynamic loader, which would end the process with SIGBUS."""

import os
import struct
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder

from archkiln.errors import ImageError

# Of a 64-bit ELF file: where its section table starts, an entry's size, and their number.
_ELF_HEADER = struct.Struct("<5s35xQ10xHH2x")


class DamagedExtensionError(ImageError, ImportError):
    """The extension cannot be imported, since its file is not whole."""


class _Refusal:
    def __init__(self, name: str, folders: Sequence[str]) -> None:
        self._name, self._folders = name, folders

    def find_spec(self, name: str, *_: object) -> None:
        if name == self._name and (damage := _damage(name, self._folders)):
            raise DamagedExtensionError(damage)


def guard_extension(package: str, folders: Sequence[str]) -> None:
    """Call it from a package's `__init__`, with its `__name__` and `__path__`."""
    if _damage(f"{package}.launch", folders):
        sys.meta_path.insert(0, _Refusal(f"{package}.launch", folders))


def _damage(name: str, folders: Sequence[str]) -> str:
    """Linkers put the section table last, so it tells how long the file was."""
    spec = PathFinder.find_spec(name, folders)
    try:
        with open((spec and spec.origin) or "", "rb") as file:
            magic, start, entry_bytes, count = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
            size, whole = file.seek(0, os.SEEK_END), start + entry_bytes * count
    except (OSError, struct.error):
        return ""  # the loader words these itself
    if magic != b"\x7fELF\2" or size >= whole:
        return ""
    return f"{file.name} has {size} bytes, not {whole}. Install the wheel again."
