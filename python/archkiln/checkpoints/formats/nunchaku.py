"""Nunchaku's INT4 layers. Their shapes look natural, but every tensor is in its kernels' order."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from archkiln.checkpoints.documents import Document
from archkiln.checkpoints.formats import groups
from archkiln.checkpoints.stored import Entry, Fetch, StoredLayer, fetch_bias
from archkiln.nn import SVDQuantLinear, W4A16Linear
from archkiln.reference.svdquant import GROUP

NAME = "nunchaku"
_TILE, _RANK_TILE = 128, 16
_SECOND_OF_AN_MLP = re.compile(r"(^|\.)(mlp_fc2|mlp_context_fc2|net\.2)$")
_MODULATION = re.compile(r"(^|\.)(norm(1|1_context)?\.linear|(img|txt)_mod\.1)$")


@dataclass(frozen=True)
class _Order:
    """The axes of a stored tensor, and the order in which the natural one has them."""

    sizes: tuple[int, ...]
    axes: tuple[int, ...]

    def natural(self, stored: Tensor) -> Tensor:
        return stored.reshape(self.sizes).permute(self.axes).reshape(stored.shape)

    def stored(self, natural: Tensor) -> Tensor:
        split = natural.reshape([self.sizes[axis] for axis in self.axes])
        return split.movedim(tuple(range(split.dim())), self.axes).reshape(natural.shape)


def _orders(n: int, k: int, rank: int) -> dict[str, _Order]:
    """qweight's is of 32-bit words."""
    fragment = (rank // _RANK_TILE, 8, 4, 2, 2, 2)

    def channels(rows: int, length: int) -> _Order:
        return _Order((length // _TILE, rows, 8, 4, 2, 2), (1, 0, 2, 4, 3, 5))

    return {
        "qweight": _Order((n // _TILE, k // GROUP, 8, 8, 4, 2, 2), (0, 2, 5, 3, 1, 6, 4)),
        "wscales": channels(k // GROUP, n),
        "smooth_factor": channels(1, k),
        "proj_down": _Order((k // 16, *fragment), (0, 5, 3, 6, 1, 4, 2)),
        "proj_up": _Order((n // 16, *fragment), (0, 4, 2, 1, 5, 3, 6)),
        "bias": channels(1, n),
    }


def _fits(n: int, k: int, rank: int) -> bool:
    return not (n % _TILE or k % _TILE or rank % _RANK_TILE)


def is_unsigned(name: str, k: int, rows_of: Callable[[str], int | None]) -> bool:
    """No key marks the layers that follow a GELU. After a gate, inputs can be far below zero."""
    gated = rows_of(name.removesuffix("2") + "0.proj") == 2 * k
    return bool(_SECOND_OF_AN_MLP.search(name)) and not gated


def describe(entry: Entry, config: Document, unsigned: Callable[[str], bool] | None) -> StoredLayer:
    # diffusers' variant fits its models as they are: nothing is unsigned or interleaved.
    is_lite = config.get("quant_method") == "nunchaku_lite"
    if "wzeros" in entry:
        return _w4a16(entry, is_lite)
    if entry.header("wscales").dtype.startswith("F8") or "wtscale" in entry:
        raise entry.lacking("Nunchaku's NVFP4")
    n, pairs = entry.claim("qweight", "N", "K / 2", types=("I8",))
    k, has_branch = 2 * pairs, "proj_down" in entry or "lora_down" in entry
    parts = {
        "smooth_factor": entry.spelling("smooth_factor", "smooth"),
        "proj_down": entry.spelling("proj_down", "lora_down"),
        "proj_up": entry.spelling("proj_up", "lora_up"),
    }
    entry.claim("wscales", k // GROUP, n)
    entry.claim(parts["smooth_factor"], k)
    entry.unclaimed -= {"smooth_factor_orig", "smooth_orig"}
    rank = entry.claim(parts["proj_down"], k, "R")[1] if has_branch else 0
    if has_branch:
        entry.claim(parts["proj_up"], n, rank)
    if not _fits(n, k, rank):
        raise entry.error(
            f"Nunchaku's N and K are multiples of {_TILE} and its rank of {_RANK_TILE}, "
            f"but these are {n}, {k} and {rank}"
        )

    def rows_of(layer: str) -> int | None:
        found = (entry.files.headers.get(f"{layer}.{part}") for part in ("qweight", "weight"))
        return next((header.shape[0] for header in found if header and header.shape), None)

    if unsigned is None:
        act_unsigned = is_unsigned(entry.name, k, rows_of) and not is_lite
    else:
        act_unsigned = bool(unsigned(entry.name))

    def build(fetch: Fetch) -> SVDQuantLinear:
        orders = _orders(n, k, rank)

        def natural(part: str) -> Tensor:
            return orders[part].natural(fetch(parts.get(part, part)))

        wgt = groups.as_bytes(orders["qweight"].natural(groups.as_words(fetch("qweight"))))
        scales, bias = natural("wscales"), fetch_bias(entry, natural)
        down = natural("proj_down") if rank else scales.new_empty(k, 0)
        up = natural("proj_up") if rank else scales.new_empty(n, 0)
        return SVDQuantLinear(wgt, scales, natural("smooth_factor"), down, up, bias, act_unsigned)

    settings = {"rank": rank, "act_unsigned": int(act_unsigned)}
    return StoredLayer(entry, NAME, "svdquant", n, k, settings, build)


def _w4a16(entry: Entry, is_lite: bool) -> StoredLayer:
    """A modulation layer comes back as diffusers has it: in whole chunks, and without the +1."""
    quads, pairs = entry.claim("qweight", "N / 4", "K / 2", types=groups.WORDS)
    n, k = 4 * quads, 2 * pairs
    count = k // GROUP
    padded = -(-count // 16) * 16  # TinyChat's packer adds empty groups
    rows = padded if entry.header("wscales").shape[:1] == (padded,) else count
    entry.claim("wscales", rows, n)
    entry.claim("wzeros", rows, n)
    chunks = 1
    if _MODULATION.search(entry.name) and not is_lite:
        if n not in (3 * k, 6 * k):
            raise entry.error(f"a modulation layer has 3 or 6 chunks of {k} rows, not {n} rows")
        chunks = n // k
        entry.claim("bias", n)

    def build(fetch: Fetch) -> W4A16Linear:
        # Nibble j of a 16-bit word holds column 8j + i of 32, where i is the word's place in 8.
        words = fetch("qweight").view(torch.int16).view(quads, count, 4, 2, 8)
        qweight = groups.paired(words).permute(1, 3, 2, 4, 6, 0, 5).reshape(n, pairs)
        scales = fetch("wscales")[:count]
        zeros = (fetch("wzeros")[:count].float() + groups.MIDDLE * scales.float()).to(scales.dtype)
        layer = W4A16Linear(qweight, scales, zeros, fetch_bias(entry, fetch), GROUP)
        if chunks > 1:
            layer = layer.take_rows(
                torch.arange(n, device=qweight.device).view(k, chunks).T.flatten()
            )
        if chunks > 1 and layer.bias is not None:
            layer.bias.view(chunks, k)[1::3] -= 1  # each three are a shift, a scale and a gate
        return layer

    return StoredLayer(entry, NAME, "w4a16", n, k, {"group_size": GROUP}, build)


def holds(name: str, layer: SVDQuantLinear, rows_of: Callable[[str], int | None]) -> bool:
    """A reader must be able to tell from the name whether the layer is unsigned."""
    if layer.act_unsigned:
        name_tells = is_unsigned(name, layer.in_features, rows_of)
    else:
        name_tells = not _SECOND_OF_AN_MLP.search(name)
    return (
        _fits(layer.out_features, layer.in_features, layer.rank)
        and layer.rank > 0
        and layer.weight_scale.itemsize == 2
        and layer.preferred_route == "fastest"
        and name_tells
    )


def config_of(layers: list[SVDQuantLinear]) -> dict[str, Any]:
    int4 = {"dtype": "int4", "group_size": GROUP}
    rank = max(layer.rank for layer in layers)
    return {"method": "svdquant", "rank": rank, "weight": int4, "activation": int4}


def pack(layer: SVDQuantLinear) -> dict[str, Tensor]:
    natural = {
        "qweight": groups.as_words(layer.weight),
        "wscales": layer.weight_scale,
        "smooth_factor": layer.weight_smooth_factor.flatten(),
        "proj_down": layer.weight_proj_down,
        "proj_up": layer.weight_proj_up,
    }
    if layer.bias is not None:
        natural["bias"] = layer.bias.flatten()
    orders = _orders(layer.out_features, layer.in_features, layer.rank)
    stored = {part: orders[part].stored(tensor) for part, tensor in natural.items()}
    qweight = groups.as_bytes(stored["qweight"])
    return stored | {"qweight": qweight, "smooth_factor_orig": stored["smooth_factor"]}
