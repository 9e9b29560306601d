"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it."""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from archkiln.checkpoints.configs import overrides
from archkiln.checkpoints.documents import Document, word
from archkiln.checkpoints.formats import groups
from archkiln.checkpoints.stored import Entry, Fetch, StoredLayer
from archkiln.nn import W4A16Linear

NAME = "gptq"
# Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so the borrow
# from a zero point of 0 reaches the next nibble, and adding to whole words undoes that too.
_ONES = 0x11111111
# Whether each of auto-round's packings is version 1.
_PACKINGS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), True),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), False),
}
_VERSION_KEYS = ("checkpoint_format", "format")


def describe(entry: Entry, config: Document) -> StoredLayer:
    version_1 = _is_version_1(entry, config)
    words, n = entry.claim("qweight", "K / 8", "N", types=groups.WORDS)
    k, (count, _) = 8 * words, entry.claim("scales", "K / G", n)
    if (columns := entry.header("qzeros").shape[-1:]) != (n // 8,) and columns and n % 32 == 0:
        raise entry.lacking(f"GPTQ with {32 * columns[0] / max(n, 1):g} bits")
    entry.claim("qzeros", count, -(-n // 8), types=groups.WORDS)
    if "g_idx" in entry:
        entry.claim("g_idx", k, types=groups.INDICES)
    elif config.get("desc_act") is True and count > 1:
        raise entry.error("its config has desc_act, but g_idx is missing")
    grouping = groups.grouping_of(entry, config, k, count, "g_idx" if "g_idx" in entry else None)

    def build(fetch: Fetch) -> W4A16Linear:
        if any(key in config for key in _VERSION_KEYS):
            points = groups.unpack_words(fetch("qzeros") + _ONES * version_1)[:, :n]
        else:  # AutoGPTQ names no version, and never borrows
            points = (groups.unpack_words(fetch("qzeros"))[:, :n] + version_1) % 16
        _check_symmetry(entry, config, points)
        qweight = groups.as_bytes(fetch("qweight").T)
        return groups.from_zero_points(entry, fetch, qweight, fetch("scales"), points, grouping)

    return StoredLayer(entry, NAME, "w4a16", n, k, {"group_size": grouping.size}, build)


def _is_version_1(entry: Entry, config: Document) -> bool:
    if not config and "auto_gptq_version" not in entry.files.metadata[entry.file]:
        raise entry.error(
            "GPTQ's two versions store zero points differently, and there is no "
            "quantization_config in a config.json, nor a quantize_config.json, to say which this is"
        )
    if config and "bits" not in config:
        raise entry.error("its tensors are GPTQ's, but its quantization config has no bits")
    groups.check_method(entry, config, "GPTQ", NAME)
    versions = sorted({word(config[key]) for key in _VERSION_KEYS if config.get(key)}) or [NAME]
    if len(versions) > 1:
        raise entry.error(f"its config says both {versions[0]!r} and {versions[1]!r}")
    if versions[0] not in (NAME, "gptq_v2"):
        raise entry.lacking(f"GPTQ's {versions[0]!r}")
    if word(config.get("quant_method")) != groups.AUTO_ROUND:
        return versions[0] == NAME
    if (packing := word(config.get("packing_format"))) not in _PACKINGS:
        raise entry.lacking(f"auto-round with the packing_format {packing!r}")
    return _PACKINGS[packing]


def _check_symmetry(entry: Entry, config: Document, points: Tensor) -> None:
    """Of the owners' kernels, some would read such zero points, and others assume 8."""
    lowest, highest = int(points.min()), int(points.max())
    if lowest == highest == groups.MIDDLE or not config.get("sym", True):
        return
    certain = "sym" in config and all(settings.get("sym", True) for settings in overrides(config))
    if certain or (lowest == highest and abs(lowest - groups.MIDDLE) == 1):
        found = lowest if lowest == highest else f"{lowest} to {highest}"
        raise entry.error(
            f"its config says that it is symmetric, so its zero points should be 8, but they read "
            f"as {found}. The config has the wrong sym, or the wrong version: a symmetric layer "
            'stores 7 in "gptq", and 8 in "gptq_v2".'
        )


def obstacle(layer: W4A16Linear) -> str:
    if layer.out_features % 8:
        return "its output channels are not a multiple of 8"
    return groups.FLOAT_ZEROS if groups.zero_points(layer) is None else ""


def config_of(layers: dict[str, W4A16Linear], float_layers: list[str]) -> dict[str, Any]:
    """Version 1, which more programs read, unless it would need a zero point of -1."""
    usual = Counter(layer.group_size for layer in layers.values()).most_common(1)[0][0]
    has_0 = any(not groups.required_points(layer).all() for layer in layers.values())
    dynamic: dict[str, Any] = {
        f"+:^{re.escape(name)}$": {"group_size": layer.group_size}
        for name, layer in layers.items()
        if layer.group_size != usual
    }
    dynamic |= {f"-:^{re.escape(name)}$": {} for name in float_layers if name != "lm_head"}
    config = {
        "quant_method": NAME,
        "bits": 4,
        "group_size": usual,
        "sym": all(layer.wzeros is None for layer in layers.values()),
        "desc_act": any(layer.g_idx is not None for layer in layers.values()),
        "lm_head": "lm_head" in layers,
        "checkpoint_format": "gptq_v2" if has_0 else NAME,
    }
    return config | ({"dynamic": dynamic} if dynamic else {})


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
