"""A checkpoint's layers and tensors, with no model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from torch import Tensor

from archkiln.checkpoints import configs
from archkiln.checkpoints.documents import Document, word
from archkiln.checkpoints.errors import CheckpointError, listed
from archkiln.checkpoints.files import FLOATS, Files, PathName
from archkiln.checkpoints.formats import awq, comfyui, compressed_tensors, gptq, groups, nunchaku
from archkiln.checkpoints.stored import Device, Entry, StoredLayer

_QUANTIZED_PARTS = {comfyui.MARKER, "qweight", "weight_packed", "weight_scale", "scale_weight"}
_METHODS = (awq.NAME, compressed_tensors.NAME, gptq.NAME, groups.AUTO_ROUND)


class Checkpoint(Mapping[str, StoredLayer]):
    """The quantized layers of a file, a folder or an index, by name.

    A layer is checked when it is looked up, so one in a format that we lack spoils no other.
    `unsigned(name)` says which SVDQuant layers follow a GELU, where the file does not.
    """

    def __init__(self, path: PathName, *, unsigned: Callable[[str], bool] | None = None) -> None:
        self.files, self._unsigned = Files(path), unsigned
        self.path = self.files.path
        self._settings = comfyui.settings_in_headers(self.files)
        parts = defaultdict(list)
        for key in self.files.headers:
            name, _, part = key.rpartition(".")
            if part != comfyui.MARKER or not self._is_idle_marker(name):
                parts[name].append(part)
        self._parts = {
            name: own for name, own in parts.items() if name and self._is_layer(name, own)
        }
        self.plain_keys = [
            key
            for key in self.files.headers
            if key.rpartition(".")[0] not in self and not key.endswith(f".{comfyui.MARKER}")
        ]

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.files.close()

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __getitem__(self, name: str) -> StoredLayer:
        entry = Entry(self.files, name, self._parts[name])
        if self._names_its_format(entry):
            return comfyui.describe(entry, self._settings.get(name), self._unsigned)
        config = self._config
        if "wscales" in entry:
            return nunchaku.describe(entry, config, self._unsigned)
        method = word(config.get("quant_method"))
        if "weight_packed" in entry:
            describe = compressed_tensors.describe
        elif "qweight" in entry and "qzeros" in entry:
            transposed = entry.header("qweight").shape[-1:] != entry.header("scales").shape[-1:]
            is_awq = method == awq.NAME or "w_bit" in config
            is_awq |= transposed and "g_idx" not in entry
            describe = awq.describe if is_awq else gptq.describe
        else:
            held = listed([f"{part} {header}" for part, header in entry.headers.items()], 8)
            if "quant_method" in config:
                raise entry.lacking(f"{method} {config.get('format', '')}".strip() + f" ({held})")
            raise entry.error(
                f"no {comfyui.MARKER} or config names its format, and it holds {held}"
            )
        stored = describe(entry, config)
        if self._objection:
            raise entry.error(self._objection)
        return stored

    def check_config(self) -> None:
        """Refuses a config that changes more of a model than its quantized layers."""
        entries = (Entry(self.files, name, parts) for name, parts in self._parts.items())
        if self and all(map(self._names_its_format, entries)):
            return  # ComfyUI reads no config
        if word(self._config.get("quant_method")) in _METHODS and (
            cause := configs.objection(self._config, whole_model=True)
        ):
            raise CheckpointError(f"{self.path}: {cause}")

    def tensor(self, key: str, device: Device = "cpu") -> Tensor:
        """Any tensor, as it is stored. `plain_keys` lists those outside the quantized layers."""
        return self.files.read(key).to(device)

    @cached_property
    def _config(self) -> Document:
        return configs.find(self.files)

    @cached_property
    def _objection(self) -> str:
        return configs.objection(self._config, whole_model=False)

    def _names_its_format(self, entry: Entry) -> bool:
        marked = comfyui.MARKER in entry or entry.name in self._settings
        return marked or comfyui.natural_format(entry) is not None

    def _is_idle_marker(self, name: str) -> bool:
        """Some converters leave an empty one, or one of NULs, on a layer that stays in float."""
        weight = self.files.headers.get(f"{name}.weight")
        needed = weight is not None and weight.dtype in comfyui.BYTES and name not in self._settings
        return (
            bool(name) and not needed and comfyui.is_blank(self.files, f"{name}.{comfyui.MARKER}")
        )

    def _is_layer(self, name: str, parts: list[str]) -> bool:
        if name in self._settings or not _QUANTIZED_PARTS.isdisjoint(parts):
            return True
        weight = self.files.headers.get(f"{name}.weight")
        if weight is None or weight.dtype in FLOATS:
            return False
        # fp8 with no scale is an ordinary float.
        return not weight.dtype.startswith("F8") or any("scale" in part for part in parts)
