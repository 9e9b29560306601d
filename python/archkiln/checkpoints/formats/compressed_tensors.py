"""compressed-tensors' pack-quantized, as llm-compressor writes it."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from archkiln.checkpoints.files import as_object
from archkiln.checkpoints.formats import groups
from archkiln.checkpoints.stored import Entry, Fetch, StoredLayer
from archkiln.nn import W4A16Linear
from archkiln.reference.w4a16 import WHOLE_ROWS

NAME = "compressed-tensors"
_PACKED = "pack-quantized"
_ZEROS = "weight_zero_point"


def describe(entry: Entry) -> StoredLayer:
    if entry.header("weight_packed").dtype == "U8":
        raise entry.lacking("NVFP4" if "weight_global_scale" in entry else "MXFP4")
    _check_config(entry)
    n, words = entry.claim("weight_packed", "N", "K / 8", types=groups.WORDS)
    entry.claim("weight_shape", 2, types=groups.INDICES)
    rows, k = entry.read("weight_shape").tolist()
    if rows == n and k > 0 and -(-k // 8) != words and 32 * words % k == 0:
        raise entry.lacking(f"{_PACKED} with {32 * words // k} bits")
    entry.claim("weight_packed", rows, -(-k // 8), types=groups.WORDS)
    _, count = entry.claim("weight_scale", n, "K / G")
    # Early versions left the zero points unpacked, and signed.
    unpacked = _ZEROS in entry and entry.header(_ZEROS).dtype == "I8"
    if _ZEROS in entry:
        entry.claim(_ZEROS, n if unpacked else -(-n // 8), count, types=("I32", "I8"))
    if "weight_g_idx" in entry:
        entry.claim("weight_g_idx", k, types=groups.INDICES)

    def build(fetch: Fetch) -> W4A16Linear:
        points = g_idx = None
        if _ZEROS in entry:
            stored = fetch(_ZEROS).T
            points = stored + groups.MIDDLE if unpacked else groups.unpack_words(stored)[:, :n]
        if "weight_g_idx" in entry and ((g_idx := fetch("weight_g_idx")) == -1).all():
            g_idx = None  # allocated, and never filled in
        qweight, scales = groups.as_bytes(fetch("weight_packed")), fetch("weight_scale").T
        return groups.from_zero_points(entry, fetch, qweight, scales, points, g_idx)

    settings = {"group_size": groups.group_size_of(entry, k, count)}
    return StoredLayer(entry, NAME, "w4a16", n, k, settings, build)


def _check_config(entry: Entry) -> None:
    """The tensors give the layout. The config can ask for more than they show."""
    config, where = entry.files.quantization_config, f"{entry.files.path}: in its config,"
    if config.get("transform_config"):
        raise entry.lacking(f"{_PACKED} with a transform_config")
    symmetries = []
    for name, group in as_object(
        config.get("config_groups") or {}, f"{where} config_groups"
    ).items():
        if not isinstance(group, dict):  # a preset, with its targets
            if name.upper().startswith("W4A") and not name.upper().startswith("W4A16"):
                raise entry.lacking(name)
            symmetries.append(True)
            continue
        weights = as_object(group.get("weights") or {}, f"{where} {name}.weights")
        if str(weights.get("num_bits")) != "4":
            continue
        if str(weights.get("type", "int")).strip().lower() == "int" and group.get(
            "input_activations"
        ):
            raise entry.lacking(f"{_PACKED} with quantized activations")
        symmetries.append(weights.get("symmetric") is not False)
    if symmetries and not any(symmetries) and _ZEROS not in entry:
        raise entry.error(f"its config says that it is asymmetric, but {_ZEROS} is missing")


def obstacle(layer: W4A16Linear) -> str:
    if layer.g_idx is not None:
        return "it has a g_idx, which compressed-tensors no longer reads"
    return groups.FLOAT_ZEROS if groups.zero_points(layer) is None else ""


def config_of(layers: dict[str, W4A16Linear], float_layers: list[str]) -> dict[str, Any]:
    kinds = defaultdict(list)
    for name, layer in layers.items():
        kinds[layer.group_size, layer.wzeros is None].append(name)
    config_groups = {
        f"group_{number}": {
            "targets": names if len(kinds) > 1 else ["Linear"],
            "format": _PACKED,
            "weights": {
                "num_bits": 4,
                "type": "int",
                "symmetric": symmetric,
                "strategy": "channel" if size == WHOLE_ROWS else "group",
                "group_size": None if size == WHOLE_ROWS else size,
            },
        }
        for number, ((size, symmetric), names) in enumerate(kinds.items())
    }
    return {
        "quant_method": NAME,
        "format": _PACKED,
        "quantization_status": "compressed",
        "config_groups": config_groups,
        "ignore": float_layers,
    }


def pack(layer: W4A16Linear) -> dict[str, Tensor]:
    tensors = {
        "weight_packed": groups.as_words(layer.qweight.detach()),
        "weight_scale": layer.wscales.T,
        "weight_shape": torch.tensor([layer.out_features, layer.in_features]),
    }
    if layer.wzeros is not None:
        tensors[_ZEROS] = groups.pack_words(groups.required_points(layer)).T
    return tensors
