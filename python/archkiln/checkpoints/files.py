"""Finds and opens the safetensors files of a checkpoint, and the JSON beside them."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from archkiln.checkpoints import documents
from archkiln.checkpoints.documents import Document, as_object
from archkiln.checkpoints.errors import CheckpointError, listed
from archkiln.checkpoints.folders import CONFIG, FAMILIES, displaced

PathName = str | os.PathLike[str]
SUFFIXES = (".safetensors", ".sft")
PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
FLOATS = ("F16", "BF16", "F32", "F64")
# In the headers that we write: the JSON files that go with the weights, and what one save's
# shards have in common.
STAMP, SHARD_SET = "archkiln", "archkiln_shard_set"
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(\.\w+)")
_LONGEST_KEY, _MOST_AXES = 1024, 64


@dataclass(frozen=True)
class Header:
    file: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Files:
    """Opening reads the headers, and so finds a missing or truncated shard."""

    def __init__(self, path: PathName) -> None:
        self.headers: dict[str, Header] = {}
        self.metadata: dict[Path, dict[str, str]] = {}
        self._handles: dict[Path, Any] = {}
        with ExitStack() as opened:
            try:
                self._open(Path(path).expanduser(), opened)
            except OSError as error:
                raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
            self.stamp = self.in_header(STAMP)
            self.close = opened.pop_all().close

    def read(self, key: str) -> Tensor:
        file = self.headers[key].file
        try:
            tensor: Tensor = self._handles[file].get_tensor(key)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{file}: cannot read {key}: {error}") from None
        return tensor

    def in_header(self, key: str) -> Document | None:
        for file, metadata in self.metadata.items():
            if text := metadata.get(key):
                return documents.json_object(text.encode(), f"{file}: the header's {key}")
        return None

    def beside(self, name: str) -> Document | None:
        file = self._located(self.folder / name)
        return documents.read_object(file) if file.is_file() else None

    def _located(self, file: Path) -> Path:
        return self._displaced.get(file.name, file) if file.parent == self.folder else file

    def _open(self, path: Path, opened: ExitStack) -> None:
        self.folder = path if path.is_dir() else path.parent
        self._displaced = displaced(self.folder)
        self.path = self._entry_point() if path.is_dir() else path
        _refuse_pickle(self.path)
        if not self._located(self.path).exists():
            raise CheckpointError(
                f"{self.path} does not exist. A model on a hub must be downloaded first."
            )
        if self.path.suffix.lower() == ".json":
            for file, promised in self._indexed().items():
                self._add(file, promised, opened)
        else:
            self._add(self.path, [], opened)
            own = self.metadata[self.path]
            if STAMP not in own or SHARD_SET in own:  # else it is whole, whatever its name
                for file in _numbered_set(self.path):
                    if file != self.path:
                        self._add(file, [], opened)
        sets = {metadata.get(SHARD_SET): file.name for file, metadata in self.metadata.items()}
        if len(sets) > 1:
            raise CheckpointError(f"{path}: {listed([*sets.values()])} come from different saves")
        if path.is_dir() and (path / "adapter_config.json").exists() and not self.in_header(STAMP):
            raise CheckpointError(
                f"{path} also holds an adapter, which transformers would apply and archkiln does "
                f"not. Name {self.path.name} to load the model without it."
            )

    def _entry_point(self) -> Path:
        """What transformers or diffusers would open, or else the folder's only checkpoint."""
        folder = self.folder
        if (named := (self.beside(CONFIG) or {}).get("transformers_weights")) is not None:
            return _inside(folder, named, f"{folder / CONFIG}: transformers_weights")
        names = sorted({*os.listdir(folder), *self._displaced})
        files = [folder / name for name in names if not name.startswith(".")]
        usual = ([folder / name for name in family if name in names] for family in FAMILIES)
        weights = (file for file in files if file.suffix.lower() in SUFFIXES)
        found = (
            [family[0] for family in usual if family]
            or [file for file in files if re.search(r"\.safetensors\.index\..*json$", file.name)]
            or list({next(_numbered_set(file)): file for file in weights}.values())
        )
        if len(found) > 1:
            several = listed([file.name for file in found])
            raise CheckpointError(f"{folder} holds several checkpoints; name one of {several}")
        if not found:
            for file in files:
                _refuse_pickle(file)
            raise CheckpointError(f"{folder} holds no safetensors file")
        return found[0]

    def _indexed(self) -> dict[Path, list[str]]:
        """Each file, with the keys that the index promises it holds."""
        index = documents.read_object(self._located(self.path)).get("weight_map")
        if not index:
            raise CheckpointError(f"{self.path} has no weight_map, so it is not an index of shards")
        shards: dict[Path, list[str]] = {}
        for key, name in as_object(index, f"{self.path}: weight_map").items():
            file = _inside(self.folder, name, f"{self.path}: {key:.200}")
            if file not in shards:
                self._check_present(file, [key])
            shards.setdefault(file, []).append(key)
        return shards

    def _check_present(self, file: Path, promised: list[str]) -> None:
        _refuse_pickle(file)
        if not self._located(file).is_file():
            shard = f"{file.name}{_holding(promised)}"
            raise CheckpointError(f"{self.path}: the shard {shard} is missing")

    def _add(self, file: Path, promised: list[str], opened: ExitStack) -> None:
        self._check_present(file, promised)
        handle = opened.enter_context(open_file(self._located(file), _holding(promised)))
        self._handles[file], self.metadata[file] = handle, handle.metadata() or {}
        keys = handle.offset_keys()
        if absent := sorted(set(promised).difference(keys)):
            raise CheckpointError(
                f"{file} lacks {absent[0]:.200}, which {self.path.name} puts there"
            )
        for key in keys:
            if key in self.headers:
                raise CheckpointError(f"{file}: {key} is also in {self.headers[key].file.name}")
            view = handle.get_slice(key)
            if len(key) > _LONGEST_KEY or len(shape := view.get_shape()) > _MOST_AXES:
                raise CheckpointError(f"{file}: the name or shape of {key:.60} is too long")
            self.headers[key] = Header(file, view.get_dtype(), tuple(shape))


def open_file(file: Path, holding: str = "") -> Any:
    size = file.stat().st_size
    with file.open("rb") as opened:
        # safetensors aborts the process if a header takes more memory than there is.
        if (length := int.from_bytes(opened.read(8), "little")) < size:
            documents.check_size(length, documents.MOST_BYTES // 2, f"{file}: the header")
            documents.check_values(opened.read(length), f"{file}: the header")
    try:
        # A mapped file would kill the process if it were later cut short or overwritten.
        return safe_open(file, "pt", backend="pread")
    except MemoryError:  # it maps the whole file to read the header
        raise CheckpointError(
            f"{file} is too large for this process's address space: it has {size:,} bytes"
        ) from None
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{file}{holding} is truncated, damaged or not safetensors "
            f"(it has {size:,} bytes): {error!s:.300}"
        ) from None


def _holding(promised: list[str]) -> str:
    return f", which holds {promised[0]:.200}," if promised else ""


def _refuse_pickle(file: Path) -> None:
    if file.suffix.lower() in PICKLES:
        raise CheckpointError(
            f"{file} is a pickle, which can run code when it is read; only safetensors are opened"
        )


def _inside(folder: Path, name: Any, what: str) -> Path:
    # Windows's rules take in both kinds of slash, and drives.
    parsed = PureWindowsPath(name if isinstance(name, str) and len(name) <= _LONGEST_KEY else "..")
    if parsed.anchor or ".." in parsed.parts or not parsed.parts:
        raise CheckpointError(f"{what} should be in a file of this folder, not {name!r:.200}")
    return folder.joinpath(*parsed.parts)


def _numbered_set(file: Path) -> Iterator[Path]:
    """All the shards, for a name such as model-00002-of-00003.safetensors."""
    if not (match := _SHARD.fullmatch(file.name)) or not 1 <= int(match[2]) <= int(match[3]):
        yield file
        return
    stem, number, count, suffix = match.groups()
    for i in range(int(count)):
        yield file.with_name(f"{stem}-{i + 1:0{len(number)}}-of-{count}{suffix}")
