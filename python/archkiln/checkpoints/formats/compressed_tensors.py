"""compressed-tensors' pack-quantized, as llm-compressor writes it."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from archkiln.checkpoints.documents import Document, as_object, word
from archkiln.checkpoints.formats import groups
from archkiln.checkpoints.stored import Entry, Fetch, StoredLayer
from archkiln.nn import W4A16Linear
from archkiln.reference.w4a16 import WHOLE_ROWS

NAME = "compressed-tensors"
_PACKED = "pack-quantized"
_ZEROS, _G_IDX = "weight_zero_point", "weight_g_idx"
_REORDERED = ("group", "dynamic", "true")


def describe(entry: Entry, config: Document) -> StoredLayer:
    if entry.header("weight_packed").dtype == "U8":
        raise entry.lacking("NVFP4" if "weight_global_scale" in entry else "MXFP4")
    schemes = _schemes(entry, config)
    symmetries = {scheme.get("symmetric") is not False for scheme in schemes}
    if symmetries == {False} and _ZEROS not in entry:
        raise entry.error(f"its config says that it is asymmetric, but {_ZEROS} is missing")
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
    g_idx = None
    if _G_IDX in entry:
        entry.claim(_G_IDX, k, types=groups.INDICES)
        g_idx = None if (entry.read(_G_IDX) == -1).all() else _G_IDX  # -1 was never filled in
    elif schemes and all(word(scheme.get("actorder")) in _REORDERED for scheme in schemes):
        raise entry.error(f"its config reorders its columns, but {_G_IDX} is missing")
    grouping = groups.grouping_of(entry, config, k, count, g_idx)

    def build(fetch: Fetch) -> W4A16Linear:
        points = None
        if _ZEROS in entry:
            stored = fetch(_ZEROS).T
            points = stored + groups.MIDDLE if unpacked else groups.unpack_words(stored)[:, :n]
            if symmetries == {True} and (points != groups.MIDDLE).any():
                raise entry.error(f"its config says that it is symmetric, but {_ZEROS} is not 0")
        qweight, scales = groups.as_bytes(fetch("weight_packed")), fetch("weight_scale").T
        return groups.from_zero_points(entry, fetch, qweight, scales, points, grouping)

    return StoredLayer(entry, NAME, "w4a16", n, k, {"group_size": grouping.size}, build)


def _schemes(entry: Entry, config: Document) -> list[Document]:
    """What each 4-bit group of the config says of its weights."""
    where, schemes = f"{entry.files.path}: in its config,", []
    config_groups = as_object(config.get("config_groups") or {}, f"{where} config_groups")
    for name, group in config_groups.items():
        if not isinstance(group, dict):  # a preset, with its targets
            if word(name) in ("w4a16", "w4a16_asym"):
                schemes.append({"symmetric": word(name) == "w4a16"})
            continue
        weights = as_object(group.get("weights") or {}, f"{where} {name:.60}.weights")
        if word(weights.get("num_bits")) == "4":
            schemes.append(weights)
    if schemes and all(word(scheme.get("type", "int")) != "int" for scheme in schemes):
        raise entry.lacking(f"{_PACKED} with codes that are not integers")
    return schemes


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
