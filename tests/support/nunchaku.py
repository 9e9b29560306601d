"""Nunchaku's packing, from the flat offset of each element. Nunchaku is not on PyPI."""

import torch

from archkiln.reference import svdquant, w4a16


def _grid(tensor):
    return torch.meshgrid(*map(torch.arange, tensor.shape), indexing="ij")


def _placed(tensor, offsets):
    stored = torch.empty(tensor.numel(), dtype=tensor.dtype)
    stored[offsets.flatten()] = tensor.detach().flatten()
    return stored.view(tensor.shape)


def _channel(n):
    return 16 * (n % 128 // 16) + 4 * (n % 8 // 2) + 2 * (n % 16 // 8) + n % 2


def _fragment(a, b):
    return 32 * (a % 8) + 8 * (b % 8 // 2) + 4 * (a % 16 // 8) + 2 * (b % 16 // 8) + b % 2


def _vector(vector):
    (i,) = _grid(vector)
    return _placed(vector, i // 128 * 128 + _channel(i))


def packed_w4a4(layer, old_names=False):
    groups, tiles = layer.in_features // 64, layer.rank // 16
    codes = svdquant.unpack(layer.weight)
    n, k = _grid(codes)
    word = 1024 * (n // 128 * groups + k // 64) + 128 * (n % 128 // 16) + 16 * (n % 8)
    word += 4 * (k % 32 // 8) + 2 * (n % 16 // 8) + k % 64 // 32
    stored = {"qweight": svdquant.pack(_placed(codes, 8 * word + k % 8))}
    g, n = _grid(layer.weight_scale)
    stored["wscales"] = _placed(layer.weight_scale, 128 * (n // 128 * groups + g) + _channel(n))
    smooth, factor = ("smooth", "lora") if old_names else ("smooth_factor", "proj")
    stored[smooth] = stored[f"{smooth}_orig"] = _vector(layer.weight_smooth_factor)
    n, r = _grid(layer.weight_proj_up)
    offsets = 256 * (n // 16 * tiles + r // 16) + _fragment(n, r)
    stored[f"{factor}_up"] = _placed(layer.weight_proj_up, offsets)
    k, r = _grid(layer.weight_proj_down)
    offsets = 256 * (k // 16 * tiles + r // 16) + _fragment(r, k)
    stored[f"{factor}_down"] = _placed(layer.weight_proj_down, offsets)
    return stored if layer.bias is None else stored | {"bias": _vector(layer.bias)}


def packed_modulation(layer, chunks):
    """From a symmetric W4A16 layer: interleaved, with the +1, and with TinyChat's empty groups."""
    width = layer.in_features
    bias = layer.bias.detach().clone().view(chunks, -1)
    if chunks > 1:
        bias[[1, chunks - 2]] += 1
    rows = torch.arange(layer.out_features).view(chunks, -1).T.flatten()
    codes = w4a16.unpack(layer.qweight)[rows]
    n, k = _grid(codes)
    word = n // 4 * width + k // 64 * 64 + 16 * (n % 4) + 8 * (k % 64 // 32) + k % 8
    qweight = w4a16.pack(_placed(codes, 4 * word + k % 32 // 8)).view(torch.int32)
    scales = torch.nn.functional.pad(layer.wscales[:, rows], (0, 0, 0, -(width // 64) % 16))
    return {
        "qweight": qweight.view(-1, width // 2),
        "wscales": scales,
        "wzeros": -8 * scales,
        "bias": bias.flatten()[rows],
    }
