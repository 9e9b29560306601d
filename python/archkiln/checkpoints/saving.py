"""Writes a model's layers in public formats."""

import json
from collections.abc import Iterator
from math import inf
from pathlib import Path
from uuid import uuid4

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from archkiln.checkpoints import configs, folders, libraries, overwriting, unfinished
from archkiln.checkpoints.documents import Document, read_object
from archkiln.checkpoints.errors import CheckpointError
from archkiln.checkpoints.files import PICKLES, SHARD_SET, STAMP, SUFFIXES, PathName
from archkiln.checkpoints.folders import CONFIG, GENERATION_CONFIG, INDEX, SINGLE
from archkiln.checkpoints.formats import compressed_tensors, gptq, nunchaku
from archkiln.checkpoints.packing import Packing
from archkiln.checkpoints.reading import Checkpoint
from archkiln.checkpoints.stored import Quantized
from archkiln.checkpoints.wrappers import unwrapped
from archkiln.ops.tensors import mismatch

_Tensors = Iterator[tuple[str, Tensor]]


def save(
    model: nn.Module,
    path: PathName,
    *,
    overwrite: bool = False,
    w4a16_format: str | None = None,
    max_shard_bytes: int | None = None,
) -> dict[str, str]:
    """Writes a .safetensors file, or else a folder with a config.json. Returns each layer's format.

    INT8 layers take ComfyUI's format, and SVDQuant layers Nunchaku's where it can hold them.
    `w4a16_format` is "compressed-tensors", "comfyui" or "gptq": by default the first that is exact.
    A folder is sharded at `max_shard_bytes`, by default 5 GB. Only with `overwrite` is anything
    replaced that archkiln did not write. However it ends, `path` loads as wholly old or wholly new.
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
    if not isinstance(overwrite, bool):
        raise mismatch("save", "overwrite", "True or False", repr(overwrite))
    folder, name = (path.parent, path.name) if is_file else (path, SINGLE)
    limit = inf if is_file else max_shard_bytes or 5 * 10**9

    with unwrapped(model) as model, torch.no_grad(), torch.device("cpu"):
        if isinstance(model, Quantized):
            raise ValueError("save: a stored layer needs a name; wrap it in torch.nn.Sequential")
        unfinished.check(model)
        packing = Packing(model, w4a16_format)
        stamp = {}
        if (generator := libraries.generator_in(model)) is not None:
            stamp[GENERATION_CONFIG] = libraries.generation_settings_of(generator)
        try:
            with folders.staging(folder) as staged:
                if is_file and not _goes_with_a_config(path):
                    overwriting.check_replaceable([path] * path.exists(), overwrite)
                    replaced = []
                else:
                    replaced = overwriting.replaced_in(folder, [CONFIG, *stamp])
                    overwriting.check_replaceable(replaced, overwrite)
                    stamp[CONFIG] = _config(model, packing, folder / CONFIG)
                    for file, document in stamp.items():
                        _write_json(staged / file, document)
                metadata = _metadata(model, packing, stamp)
                written = _write_shards(staged / name, packing.tensors(), metadata, limit)
                _check_readable(written, packing.formats)
                folders.publish(staged, replaced)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} could not be written: {error}") from error
    return packing.formats


def _goes_with_a_config(file: Path) -> bool:
    """from_pretrained would read such a file by that config, so the two must change together."""
    config = file.with_name(CONFIG)
    if file.name.lower() not in folders.ENTRY_POINTS or not config.is_file():
        return False
    return not {"model_type", "_class_name"}.isdisjoint(read_object(config))


def _config(model: nn.Module, packing: Packing, old: Path) -> Document:
    settings = libraries.settings_of(model)
    if not settings and old.is_file():
        settings = libraries.without_storage(read_object(old))
    config, formats = dict(packing.config), sorted(set(packing.formats.values()))
    if formats not in ([], [compressed_tensors.NAME], [gptq.NAME]) or (
        "model_type" in settings and not libraries.reads_back(model, packing.formats)
    ):
        # Other loaders stop at a config with no quant_method. An unknown one is only a warning.
        config.pop("quant_method", None)
        config["meta"] = {"formats": formats, "loader": "archkiln.checkpoints.load"}
    return settings | ({configs.KEY: config} if config else {})


def _metadata(model: nn.Module, packing: Packing, stamp: Document) -> dict[str, str]:
    metadata = {"format": "pt", STAMP: json.dumps(stamp)}
    if packing.config:
        metadata[configs.KEY] = json.dumps(packing.config)
    if nunchaku.NAME in packing.formats.values():
        settings = json.dumps(libraries.settings_of(model))
        metadata |= {"model_class": type(model).__name__, "config": settings}
    return metadata


def _write_json(file: Path, document: Document) -> None:
    file.write_text(json.dumps(document, indent=2) + "\n")


def _write_shards(single: Path, tensors: _Tensors, metadata: dict[str, str], limit: float) -> Path:
    """Writes that one file, or else shards and an index beside it. Returns what to open."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = held = 0
    shard_metadata = metadata | {SHARD_SET: uuid4().hex}

    def flush() -> None:
        save_file(pending, single.with_name(str(len(shards))), shard_metadata)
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
    if not shards:
        save_file(pending, single, metadata)
        return single
    flush()
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards):
        name = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        single.with_name(str(number)).rename(single.with_name(name))
        weight_map |= dict.fromkeys(keys, name)
    index = single.with_name(INDEX)
    _write_json(index, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return index


def _check_readable(written: Path, formats: dict[str, str]) -> None:
    with Checkpoint(written) as checkpoint:
        if odd := sorted(formats.keys() ^ checkpoint.keys()):
            raise CheckpointError(
                f"save: {odd[0]} would not load back. Its tensors are those of a quantized layer, "
                "but it is not one of archkiln's, or a wrapper hides it."
            )
