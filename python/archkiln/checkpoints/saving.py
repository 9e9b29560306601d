"""Writes a model's layers in public formats."""

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from archkiln.checkpoints.files import PICKLES, SUFFIXES, CheckpointError, PathName, json_object
from archkiln.checkpoints.formats import comfyui, compressed_tensors, gptq, nunchaku
from archkiln.checkpoints.planning import shape_of
from archkiln.checkpoints.stored import Quantized
from archkiln.names import suggest
from archkiln.nn import SVDQuantLinear, W4A16Linear
from archkiln.nn.swapping import is_linear
from archkiln.ops.tensors import mismatch

_OBSTACLES = {
    compressed_tensors.NAME: compressed_tensors.obstacle,
    comfyui.NAME: comfyui.obstacle,
    gptq.NAME: gptq.obstacle,
}
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OWN_NAMES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_Packer = Callable[[], dict[str, Tensor]]


def save(
    model: nn.Module,
    path: PathName,
    *,
    w4a16_format: str | None = None,
    max_shard_bytes: int | None = None,
) -> dict[str, str]:
    """Writes a .safetensors file, or else a folder with a config.json. Returns each layer's format.

    INT8 layers take ComfyUI's format, and SVDQuant layers Nunchaku's where it can hold them.
    `w4a16_format` is "compressed-tensors", "comfyui" or "gptq": by default the first that is exact.
    A folder is sharded at `max_shard_bytes`, by default 5 GB. Nothing that is already at `path`
    changes until everything is written.
    """
    path = Path(path).expanduser()
    is_file = path.suffix.lower() in SUFFIXES and not path.is_dir()
    if (
        not is_file
        and not path.is_dir()
        and (path.exists() or path.suffix.lower() in (*PICKLES, ".json", ".gguf"))
    ):
        raise ValueError(f"save: {path} should be a folder, or end in .safetensors")
    if is_file and max_shard_bytes is not None:
        raise ValueError("save: max_shard_bytes needs a folder, not a file")
    if max_shard_bytes is not None and not (
        isinstance(max_shard_bytes, int | float) and max_shard_bytes > 0
    ):
        raise mismatch("save", "max_shard_bytes", "a positive number", repr(max_shard_bytes))
    if isinstance(model, Quantized):
        raise ValueError("save: a stored layer needs a name; wrap it in torch.nn.Sequential")
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            raise ValueError(f"save: {key} is on the meta device, so it has no values to write")

    formats, packers, config = _formats(model, w4a16_format)
    metadata = {"format": "pt"} | ({"quantization_config": json.dumps(config)} if config else {})
    settings = _settings_of(model)
    if nunchaku.NAME in formats.values():
        metadata |= {"model_class": type(model).__name__, "config": json.dumps(settings)}
    folder = path.parent if is_file else path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (
            TemporaryDirectory(prefix=".saving-", dir=folder) as temporary,
            torch.no_grad(),
            torch.device("cpu"),
        ):
            staged, tensors = Path(temporary), _tensors(model, packers)
            if is_file:
                save_file(dict(tensors), staged / path.name, metadata)
            else:
                _write_config(staged, folder, settings, config)
                _write_shards(staged, tensors, metadata, max_shard_bytes or 5 * 10**9)
            _publish(staged, folder, replace_set=not is_file)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} could not be written: {error}") from error
    return formats


def _formats(
    model: nn.Module, w4a16_format: str | None
) -> tuple[dict[str, str], dict[str, _Packer], dict[str, Any]]:
    """Each layer's format and packer, and the quantization_config that goes with them."""
    modules = dict(model.named_modules())
    layers = {name: module for name, module in modules.items() if isinstance(module, Quantized)}
    formats = dict.fromkeys(layers, comfyui.NAME)
    packers: dict[str, _Packer] = {
        name: partial(comfyui.pack, layer) for name, layer in layers.items()
    }
    config: dict[str, Any] = {}

    def rows_of(name: str) -> int | None:
        return (shape_of(modules.get(name)) or [None])[0]

    held = []
    for name, layer in layers.items():
        if isinstance(layer, SVDQuantLinear) and nunchaku.holds(name, layer, rows_of):
            formats[name], packers[name] = nunchaku.NAME, partial(nunchaku.pack, layer)
            held.append(layer)
    if held:
        config |= nunchaku.config_of(held)

    w4a16 = {name: layer for name, layer in layers.items() if isinstance(layer, W4A16Linear)}
    chosen = _w4a16_format(w4a16, w4a16_format, mixed=len(w4a16) < len(layers))
    formats |= dict.fromkeys(w4a16, chosen)
    if w4a16 and chosen == compressed_tensors.NAME:
        floats = [name for name, module in modules.items() if is_linear(module)]
        config |= compressed_tensors.config_of(w4a16, floats)
        packers |= {name: partial(compressed_tensors.pack, layer) for name, layer in w4a16.items()}
    elif w4a16 and chosen == gptq.NAME:
        config |= gptq.config_of(w4a16)
        packers |= {name: partial(gptq.pack, layer, config) for name, layer in w4a16.items()}
    return formats, packers, config


def _w4a16_format(layers: dict[str, W4A16Linear], asked: str | None, mixed: bool) -> str:
    if asked is not None and asked not in _OBSTACLES:
        raise ValueError(f"save: unknown w4a16_format {asked!r}. {suggest(asked, _OBSTACLES)}")
    # Only ComfyUI's format lets each layer say what it is.
    order = [comfyui.NAME, gptq.NAME] if mixed else list(_OBSTACLES)
    refusals = []
    for format in [asked] if asked else order:
        reasons = ((name, _OBSTACLES[format](layer)) for name, layer in layers.items())
        refusal = next((f"{format} cannot hold {name}: {why}" for name, why in reasons if why), "")
        if not refusal:
            return format
        refusals.append(refusal)
    raise CheckpointError(f"save: {'; '.join(refusals)}")


def _tensors(model: nn.Module, packers: dict[str, _Packer]) -> Iterator[tuple[str, Tensor]]:
    """Copies on the host, made on demand. What is tied comes once, under its first name."""
    seen, modules = set(), dict(model.named_modules(remove_duplicate=False))
    for key, tensor in model.state_dict(keep_vars=True).items():
        name = key.rpartition(".")[0]
        owner = modules.get(name)
        shared = owner if isinstance(owner, Quantized) else tensor
        if id(shared) in seen:
            continue
        seen.add(id(shared))
        if isinstance(owner, Quantized):
            bias = {} if owner.bias is None else {"bias": owner.bias}
            parts = {f"{name}.{part}": value for part, value in (bias | packers[name]()).items()}
            if bias:
                parts[f"{name}.bias"] = parts[f"{name}.bias"].flatten()
        elif isinstance(tensor, Tensor):
            parts = {key: tensor}
        else:
            raise CheckpointError(f"save: {key} is {type(tensor).__name__}, and not a tensor")
        for part, value in parts.items():
            yield part, value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _settings_of(model: Any) -> dict[str, Any]:
    """The config of a transformers or diffusers model."""
    for holder in (getattr(model, "config", None), model):
        if hasattr(type(holder), "to_json_string"):
            settings: dict[str, Any] = json.loads(holder.to_json_string())  # type: ignore[union-attr]
            if holder is not model:
                settings["architectures"] = [type(model).__name__]
                settings["dtype"] = str(getattr(model, "dtype", torch.float32)).removeprefix(
                    "torch."
                )
            settings.pop("quantization_config", None)
            return settings
    return {}


def _write_config(
    staged: Path, folder: Path, settings: dict[str, Any], config: dict[str, Any]
) -> None:
    if not settings and (old := folder / "config.json").is_file():
        settings = json_object(old.read_bytes(), old)
        settings.pop("quantization_config", None)
    if config:
        settings = settings | {"quantization_config": config}
    (staged / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _write_shards(
    staged: Path, tensors: Iterator[tuple[str, Tensor]], metadata: dict[str, str], limit: int
) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = held = 0

    def flush() -> None:
        save_file(pending, staged / str(len(shards)), metadata)
        shards.append(list(pending))
        pending.clear()

    layer = None
    for key, tensor in tensors:
        # A layer's tensors stay together, for programs that read one shard at a time.
        if pending and held + tensor.nbytes > limit and key.rpartition(".")[0] != layer:
            flush()
            held = 0
        pending[key], layer = tensor, key.rpartition(".")[0]
        total, held = total + tensor.nbytes, held + tensor.nbytes
    flush()
    count = len(shards)
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards):
        name = _SINGLE if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
        (staged / str(number)).rename(staged / name)
        weight_map |= dict.fromkeys(keys, name)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (staged / _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _publish(staged: Path, folder: Path, replace_set: bool) -> None:
    """Shards left from an earlier save would be read with, or instead of, the new ones."""
    files = sorted(staged.iterdir(), key=lambda file: file.suffix == ".json")
    (probe := staged / ".mode").touch()  # safetensors makes private files, whatever the umask
    for file in files:
        file.chmod(probe.stat().st_mode)
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
    for file in files:
        file.replace(folder / file.name)
    written = {file.name for file in files}
    for old in list(folder.iterdir()) if replace_set else []:
        if _OWN_NAMES.fullmatch(old.name) and old.name not in written:
            old.unlink()
