"""The safetensors files of a checkpoint, and the JSON beside them."""

import json
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from archkiln.errors import ArchkilnError

PathName = str | os.PathLike[str]
SUFFIXES = (".safetensors", ".sft")
PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
FLOATS = ("F16", "BF16", "F32", "F64")
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(\.\w+)")


class CheckpointError(ArchkilnError):
    """A checkpoint is damaged, is in a format that we lack, or does not fit the model."""


@dataclass(frozen=True)
class Header:
    file: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def json_object(text: str | bytes, what: object) -> dict[str, Any]:
    try:
        return as_object(json.loads(text), what)
    except ValueError as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}") from None


def as_object(value: Any, what: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} should be a JSON object, but is {value!r:.60}")
    return value


class Files:
    """Opening reads the headers, and so finds a missing or truncated shard."""

    def __init__(self, path: PathName) -> None:
        self.path = _entry_point(Path(path).expanduser())
        self.headers: dict[str, Header] = {}
        self.metadata: dict[Path, dict[str, str]] = {}
        self._handles: dict[Path, Any] = {}
        with ExitStack() as opened:
            for file, promised in _shards(self.path).items():
                self._add(file, promised, opened)
            self.close = opened.pop_all().close

    def read(self, key: str) -> Tensor:
        file = self.headers[key].file
        try:
            tensor: Tensor = self._handles[file].get_tensor(key)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{file}: cannot read {key}: {error}") from None
        return tensor

    @cached_property
    def quantization_config(self) -> dict[str, Any]:
        """From a header, from config.json, or from AutoGPTQ's or AutoAWQ's own file. Or empty."""
        for file, metadata in self.metadata.items():
            if text := metadata.get("quantization_config"):
                return json_object(text, f"{file}: the header's quantization_config")
        if (file := self.path.with_name("config.json")).is_file():
            config = json_object(file.read_bytes(), file)
            for key in ("quantization_config", "compression_config"):
                if config.get(key) is not None:
                    return as_object(config[key], f"{file}: {key}")
        for name in ("quantize_config.json", "quant_config.json"):
            if (file := self.path.with_name(name)).is_file():
                return json_object(file.read_bytes(), file)
        return {}

    def _add(self, file: Path, promised: list[str], opened: ExitStack) -> None:
        _refuse_pickle(file)
        holding = f", which holds {promised[0]}," if promised else ""
        if not file.is_file():
            raise CheckpointError(f"{self.path}: the shard {file.name}{holding} is missing")
        try:
            # A mapped file would kill the process if it were later cut short or overwritten.
            handle = opened.enter_context(safe_open(file, "pt", backend="pread"))
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{file}{holding} is truncated, damaged or not safetensors "
                f"(it has {file.stat().st_size:,} bytes): {error}"
            ) from None
        self._handles[file], self.metadata[file] = handle, handle.metadata() or {}
        keys = handle.offset_keys()
        if absent := sorted(set(promised).difference(keys)):
            raise CheckpointError(f"{file} lacks {absent[0]}, which {self.path.name} puts there")
        for key in keys:
            if key in self.headers:
                raise CheckpointError(f"{file}: {key} is also in {self.headers[key].file.name}")
            view = handle.get_slice(key)
            self.headers[key] = Header(file, view.get_dtype(), tuple(view.get_shape()))


def _refuse_pickle(file: Path) -> None:
    if file.suffix.lower() in PICKLES:
        raise CheckpointError(
            f"{file} is a pickle, which can run code when it is read; only safetensors are opened"
        )


def _entry_point(path: Path) -> Path:
    """A file or an index. A folder must hold one checkpoint."""
    _refuse_pickle(path)
    if not path.exists():
        raise CheckpointError(f"{path} does not exist. A model on a hub must be downloaded first.")
    if not path.is_dir():
        return path
    files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    found = [file for file in files if re.search(r"\.safetensors\.index\..*json$", file.name)]
    if not found:
        weights = [file for file in files if file.suffix.lower() in SUFFIXES]
        found = list(dict.fromkeys(_numbered_set(file)[0] for file in weights))
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise CheckpointError(f"{path} holds several checkpoints; name one of {names}")
    if not found:
        for file in files:
            _refuse_pickle(file)
        raise CheckpointError(f"{path} holds no safetensors file")
    return found[0]


def _numbered_set(file: Path) -> list[Path]:
    """All the shards, for a name such as model-00002-of-00003.safetensors."""
    if not (match := _SHARD.fullmatch(file.name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [file]
    stem, number, count, suffix = match.groups()
    numbers = (str(i + 1).zfill(len(number)) for i in range(int(count)))
    return [file.with_name(f"{stem}-{number}-of-{count}{suffix}") for number in numbers]


def _shards(path: Path) -> dict[Path, list[str]]:
    """Each file, with the keys that an index promises it holds."""
    if path.suffix.lower() != ".json":
        return {file: [] for file in _numbered_set(path)}
    index = json_object(path.read_bytes(), path).get("weight_map")
    if not index:
        raise CheckpointError(f"{path} has no weight_map, so it is not an index of shards")
    shards: dict[Path, list[str]] = {}
    for key, name in as_object(index, f"{path}: weight_map").items():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{path}: {key} should be in a file of this folder, not {name!r}")
        shards.setdefault(path.parent / name, []).append(key)
    return shards
