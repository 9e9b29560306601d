"""ComfyUI's layers: comfy-kitchen's tensors, and a JSON object that names their format."""

import json
import re
import reprlib
from collections import defaultdict
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from archkiln.checkpoints.documents import Document, as_object, check_size, json_object, word
from archkiln.checkpoints.files import Files
from archkiln.checkpoints.formats import groups
from archkiln.checkpoints.stored import Entry, Fetch, Quantized, StoredLayer, fetch_bias
from archkiln.nn import Int8Linear, SVDQuantLinear, W4A16Linear
from archkiln.ops.svdquant_linear import route_code
from archkiln.reference.svdquant import GROUP

NAME = "comfyui"
MARKER = "comfy_quant"
_INT8, _AWQ, _SVDQUANT = "int8_tensorwise", "awq_w4a16", "svdquant_w4a4"
_FULL_PRECISION = "full_precision_matrix_mult"
BYTES = ("I8", "U8")
_TILE = 128
_LONGEST_MARKER = 2**16
_DECISIVE = ("format", "convrot", "convrot_groupsize", "act_unsigned", _FULL_PRECISION)


def settings_in_headers(files: Files) -> dict[str, Any]:
    """By layer. Converters often name the layers without the prefix that the tensors have."""
    found: dict[str, Any] = {}
    for file, metadata in files.metadata.items():
        if text := metadata.get("_quantization_metadata"):
            what = f"{file}: _quantization_metadata"
            found |= as_object(json_object(text.encode(), what).get("layers"), f"{what}'s layers")
    longer = defaultdict(list)
    for key in files.headers:
        if (name := key.removesuffix(".weight_scale")) != key:
            for dot in re.finditer(r"\.", name):
                if (short := name[dot.end() :]) in found and f"{short}.weight" not in files.headers:
                    longer[short].append(name)
    for short, names in longer.items():
        if len(names) == 1:
            found.setdefault(names[0], found.pop(short))
    return found


def is_blank(files: Files, key: str) -> bool:
    header = files.headers[key]
    readable = header.dtype == "U8" and prod(header.shape) <= _LONGEST_MARKER
    return 0 in header.shape or (readable and not _text(files.read(key).flatten()))


def _text(marker: Tensor) -> bytes:
    return bytes(marker.tolist()).strip(b"\0 \t\r\n")


def _settings_of(entry: Entry, in_header: Any) -> Document:
    what, sources = f"{entry.file}: layer {entry.name}: {MARKER}", []
    if in_header is not None:
        sources.append({"format": in_header} if isinstance(in_header, str) else in_header)
    if MARKER in entry:
        check_size(entry.claim(MARKER, "length", types=("U8",))[0], _LONGEST_MARKER, what)
        if not (text := _text(entry.read(MARKER))):
            raise entry.error(f"its {MARKER} is empty, so how to read its codes is lost")
        sources.append(json_object(text, what))
    settings: Document = {}
    for source in sources or [{"format": natural_format(entry)}]:
        source = as_object(as_object(source, what).get("params") or {}, f"{what}'s params") | source
        # ComfyUI would follow the header, and diffusers the marker.
        for key in _DECISIVE:
            if key in settings and source.get(key, settings[key]) != settings[key]:
                raise entry.error(f"its {MARKER} and the file's header disagree on {key}")
        settings |= source
    return settings


def describe(entry: Entry, in_header: Any, unsigned: Callable[[str], bool] | None) -> StoredLayer:
    """Like ComfyUI and diffusers, this passes over the notes that converters add to settings."""
    settings = _settings_of(entry, in_header)
    format = settings.get("format")
    if "num_experts" in settings:
        raise entry.lacking(f"a bank of experts in {format}")
    if format == _INT8:
        return _int8(entry, settings)
    if format == _AWQ:
        return _awq(entry, settings)
    if format == _SVDQUANT:
        default = unsigned is not None and unsigned(entry.name)
        return _svdquant(entry, settings, _setting(entry, settings, "act_unsigned", default))
    raise entry.lacking(format) if format else entry.error(f"its {MARKER} names no format")


def natural_format(entry: Entry) -> str | None:
    """comfy-kitchen saves no marker, but the keys of these two layouts leave no doubt."""
    if "weight_proj_down" in entry:
        return _SVDQUANT
    return _AWQ if "weight_zeros" in entry else None


def _setting(entry: Entry, settings: dict[str, Any], name: str, default: Any) -> Any:
    value = default if settings.get(name) is None else settings[name]
    allowed = (
        value in (0, 1)
        if isinstance(default, bool)
        else isinstance(value, int | float) and abs(value) < 2**31 and value % 1 == 0
    )
    if not allowed:
        wanted = "true or false" if isinstance(default, bool) else "a whole number"
        raise entry.error(f"{name} should be {wanted}, but is {reprlib.repr(value)}")
    return type(default)(value)


def _int8(entry: Entry, settings: dict[str, Any]) -> StoredLayer:
    n, k = entry.claim("weight", "N", "K", types=("I8",))
    shape = entry.header("weight_scale").shape
    entry.claim("weight_scale", *(shape if prod(shape) == 1 or shape == (n,) else (n, 1)))
    entry.unclaimed.discard("input_scale")  # left by calibration; each row is scaled as it comes
    convrot = _setting(entry, settings, "convrot", False)
    group_size = _setting(entry, settings, "convrot_groupsize", 256)
    full_precision = _setting(entry, settings, _FULL_PRECISION, False)

    def build(fetch: Fetch) -> Int8Linear:
        bias = fetch_bias(entry, fetch)
        layer = Int8Linear(
            fetch("weight"), fetch("weight_scale"), bias, convrot and group_size != 1, group_size
        )
        layer.full_precision = full_precision
        return layer

    return StoredLayer(
        entry, NAME, "int8", n, k, {"group_size": group_size if convrot else 1}, build
    )


def _awq(entry: Entry, settings: dict[str, Any]) -> StoredLayer:
    """The kernels already leave the activations in float, as full_precision_matrix_mult asks."""
    n, pairs = entry.claim("weight", "N", "K / 2", types=BYTES)
    k, (count, _) = 2 * pairs, entry.claim("weight_scale", "K / G", n)
    entry.claim(zeros_part := entry.spelling("weight_zeros", "weight_zero"), count, n)
    group_size = groups.group_size_of(entry, k, count)
    if (stated := _setting(entry, settings, "group_size", group_size)) not in (
        group_size,
        k // count,
    ):
        raise entry.error(f"its group_size is {stated}, but its scales are for {k // count}")

    def build(fetch: Fetch) -> W4A16Linear:
        scales, zeros = fetch("weight_scale"), fetch(zeros_part)
        added = zeros.to(scales.dtype) if zeros.any() else None
        return W4A16Linear(fetch("weight"), scales, added, fetch_bias(entry, fetch), group_size)

    return StoredLayer(entry, NAME, "w4a16", n, k, {"group_size": group_size}, build)


def _svdquant(entry: Entry, settings: dict[str, Any], unsigned: bool) -> StoredLayer:
    if (basis := settings.get("lowrank_branch_input_basis", "raw")) != "raw":
        raise entry.lacking(f"{_SVDQUANT} with a low-rank branch on {basis} inputs")
    if _setting(entry, settings, _FULL_PRECISION, False):
        raise entry.lacking(f"{_SVDQUANT} with {_FULL_PRECISION}")
    sides = [
        entry.spelling(f"weight_{part}", part) for part in ("smooth_factor", "proj_down", "proj_up")
    ]
    k, rank = entry.claim(sides[1], "K", "R")
    entry.claim(sides[0], k)
    if len(entry.header("weight").shape) == 4:
        tiles, *_ = entry.claim("weight", "N / 128", k // GROUP, GROUP // 2, _TILE, types=BYTES)
        entry.claim("weight_scale", tiles, k // GROUP, _TILE)
        entry.claim(sides[2], tiles, rank, _TILE)
        n = tiles * _TILE
    else:
        n, _k = entry.claim("weight", "N", k // 2, types=BYTES)
        entry.claim("weight_scale", k // GROUP, n)
        entry.claim(sides[2], n, rank)

    def build(fetch: Fetch) -> SVDQuantLinear:
        wgt, wscales, smooth, down, up = map(fetch, ("weight", "weight_scale", *sides))
        layer = SVDQuantLinear(wgt, wscales, smooth, down, up, fetch_bias(entry, fetch), unsigned)
        if (route := settings.get("preferred_route")) is not None:
            layer.preferred_route = word(route)
            route_code(layer.preferred_route)
        return layer

    return StoredLayer(
        entry, NAME, "svdquant", n, k, {"rank": rank, "act_unsigned": int(unsigned)}, build
    )


def obstacle(layer: W4A16Linear) -> str:
    return "" if layer.g_idx is None else "it has a g_idx"


def pack(layer: Quantized) -> dict[str, Tensor]:
    tensors = dict(layer.state_dict())
    settings: dict[str, Any]
    if isinstance(layer, Int8Linear):
        settings, scales = {"format": _INT8}, layer.weight_scale.reshape(-1, 1)
        if layer.convrot:
            settings |= {"convrot": True, "convrot_groupsize": layer.convrot_groupsize}
            scales = scales.expand(layer.out_features, 1)
        if layer.full_precision:
            settings[_FULL_PRECISION] = True
        tensors["weight_scale"] = scales if len(scales) == layer.out_features else scales[0, 0]
    elif isinstance(layer, SVDQuantLinear):
        settings = {"format": _SVDQUANT, "act_unsigned": bool(layer.act_unsigned)}
        if layer.preferred_route != "fastest":
            settings["preferred_route"] = layer.preferred_route
        tensors["weight_smooth_factor"] = layer.weight_smooth_factor.flatten()
    else:
        settings = {"format": _AWQ, "group_size": layer.in_features // len(layer.wscales)}
        zeros = tensors.get("wzeros", torch.zeros_like(layer.wscales))
        tensors = {"weight": layer.qweight, "weight_scale": layer.wscales, "weight_zeros": zeros}
    return tensors | {MARKER: torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)}
