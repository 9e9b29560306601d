"""GPTQ, as AutoGPTQ and GPTQModel write it."""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from archkiln.checkpoints.formats import groups
from archkiln.checkpoints.stored import Entry, Fetch, StoredLayer
from archkiln.nn import W4A16Linear

NAME = "gptq"
# Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so the borrow
# from a zero point of 0 reaches the next nibble, and adding to whole words undoes that too.
_ONES = 0x11111111


def describe(entry: Entry) -> StoredLayer:
    version_1 = _is_version_1(entry)
    words, n = entry.claim("qweight", "K / 8", "N", types=groups.WORDS)
    k, (count, _) = 8 * words, entry.claim("scales", "K / G", n)
    if (columns := entry.header("qzeros").shape[-1:]) != (n // 8,) and columns and n % 32 == 0:
        raise entry.lacking(f"GPTQ with {32 * columns[0] / n:g} bits")
    entry.claim("qzeros", count, -(-n // 8), types=groups.WORDS)
    if "g_idx" in entry:
        entry.claim("g_idx", k, types=groups.INDICES)
    elif entry.files.quantization_config.get("desc_act") is True and count > 1:
        raise entry.error("its config has desc_act, but g_idx is missing")

    def build(fetch: Fetch) -> W4A16Linear:
        points = groups.unpack_words(fetch("qzeros") + _ONES * version_1)[:, :n]
        qweight = groups.as_bytes(fetch("qweight").T)
        g_idx = fetch("g_idx") if "g_idx" in entry else None
        return groups.from_zero_points(entry, fetch, qweight, fetch("scales"), points, g_idx)

    settings = {"group_size": groups.group_size_of(entry, k, count)}
    return StoredLayer(entry, NAME, "w4a16", n, k, settings, build)


def _is_version_1(entry: Entry) -> bool:
    config = entry.files.quantization_config
    if not config and "auto_gptq_version" not in entry.files.metadata[entry.file]:
        raise entry.error(
            "GPTQ's two versions store zero points differently, and there is no "
            "quantization_config in a config.json, nor a quantize_config.json, to say which this is"
        )
    method = str(config.get("quant_method") or NAME).strip().lower()
    version = str(config.get("checkpoint_format") or config.get("format") or NAME).strip().lower()
    if config and "bits" not in config:
        raise entry.error("its tensors are GPTQ's, but its quantization config has no bits")
    if method not in (NAME, "auto-round"):
        raise entry.error(f"its tensors are GPTQ's, but its config's quant_method is {method!r}")
    if version not in (NAME, "gptq_v2"):
        raise entry.lacking(f"GPTQ's {version!r}")
    if method == "auto-round" and "gptq" not in str(config.get("packing_format")):
        raise entry.lacking("AutoRound's own packing")
    return version == NAME


def obstacle(layer: W4A16Linear) -> str:
    if layer.out_features % 8:
        return "its output channels are not a multiple of 8"
    return groups.FLOAT_ZEROS if groups.zero_points(layer) is None else ""


def config_of(layers: dict[str, W4A16Linear]) -> dict[str, Any]:
    """Version 1, which more programs read, unless it would need a zero point of -1."""
    sizes = Counter(layer.group_size for layer in layers.values())
    usual = sizes.most_common(1)[0][0]
    has_0 = any(not groups.required_points(layer).all() for layer in layers.values())
    config = {
        "quant_method": NAME,
        "bits": 4,
        "group_size": usual,
        "sym": all(layer.wzeros is None for layer in layers.values()),
        "desc_act": any(layer.g_idx is not None for layer in layers.values()),
        "checkpoint_format": "gptq_v2" if has_0 else NAME,
    }
    if len(sizes) > 1:
        config["dynamic"] = {
            f"+:^{re.escape(name)}$": {"group_size": layer.group_size}
            for name, layer in layers.items()
            if layer.group_size != usual
        }
    return config


def pack(layer: W4A16Linear, config: dict[str, Any]) -> dict[str, Tensor]:
    state, k = layer.state_dict(), layer.in_features
    version_1 = config["checkpoint_format"] == NAME
    in_order = torch.arange(k, dtype=torch.int32) // (k // len(layer.wscales))
    return {
        "qweight": groups.as_words(state["qweight"]).T,
        "qzeros": groups.pack_words(groups.required_points(layer)) - _ONES * version_1,
        "scales": layer.wscales,
        "g_idx": state.get("g_idx", in_order),
    }
