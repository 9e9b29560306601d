"""A checkpoint's layers and tensors, with no model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from archkiln.checkpoints.files import FLOATS, Files, PathName
from archkiln.checkpoints.formats import awq, comfyui, compressed_tensors, gptq, nunchaku
from archkiln.checkpoints.stored import Device, Entry, StoredLayer

_QUANTIZED_PARTS = {comfyui.MARKER, "qweight", "weight_packed", "weight_scale", "scale_weight"}


class Checkpoint(Mapping[str, StoredLayer]):
    """The quantized layers of a file, a folder or an index, by name.

    A layer is checked when it is looked up, so one in a format that we lack spoils no other.
    `unsigned(name)` says which SVDQuant layers follow a GELU, where the file does not.
    """

    def __init__(self, path: PathName, *, unsigned: Callable[[str], bool] | None = None) -> None:
        self.files, self._unsigned = Files(path), unsigned
        self.path = self.files.path
        parts = defaultdict(list)
        for key in self.files.headers:
            name, _, part = key.rpartition(".")
            parts[name].append(part)
        self._settings = comfyui.settings_in_headers(self.files)
        self._parts = {
            name: own for name, own in parts.items() if name and self._is_layer(name, own)
        }
        self.plain_keys = [key for key in self.files.headers if key.rpartition(".")[0] not in self]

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
        settings = self._settings.get(name, comfyui.natural_settings(entry))
        if comfyui.MARKER in entry or settings is not None:
            return comfyui.describe(entry, settings, self._unsigned)
        if "weight_packed" in entry:
            return compressed_tensors.describe(entry)
        if "wscales" in entry:
            return nunchaku.describe(entry, self._unsigned)
        config = self.files.quantization_config
        method = str(config.get("quant_method")).strip().lower()
        if "qweight" in entry and "qzeros" in entry:
            channels = entry.header("scales").shape[-1:]
            is_awq = method == awq.NAME or "w_bit" in config
            if is_awq or (entry.header("qweight").shape[-1:] != channels and "g_idx" not in entry):
                return awq.describe(entry)
            return gptq.describe(entry)
        held = ", ".join(f"{part} {header}" for part, header in entry.headers.items())
        if "quant_method" in config:
            raise entry.lacking(f"{method} {config.get('format', '')}".strip() + f" ({held})")
        raise entry.error(f"no {comfyui.MARKER} or config names its format, and it holds {held}")

    def tensor(self, key: str, device: Device = "cpu") -> Tensor:
        """Any tensor, as it is stored. `plain_keys` lists those outside the quantized layers."""
        return self.files.read(key).to(device)

    def _is_layer(self, name: str, parts: list[str]) -> bool:
        if name in self._settings or not _QUANTIZED_PARTS.isdisjoint(parts):
            return True
        weight = self.files.headers.get(f"{name}.weight")
        if weight is None or weight.dtype in FLOATS:
            return False
        # fp8 with no scale is an ordinary float.
        return not weight.dtype.startswith("F8") or any("scale" in part for part in parts)
