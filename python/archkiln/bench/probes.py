"""Every public function, with its options and with shapes that no schedule was chosen for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import archkiln
from archkiln.bench.suite import Shape, peer
from archkiln.bench.suites.int8 import group_for
from archkiln.bench.suites.norms import rotations
from archkiln.bench.suites.sol import video_like
from archkiln.nn import Int8Linear, SVDQuantLinear, W4A16Linear
from archkiln.ops.tensors import FLOAT_CODES
from archkiln.reference.int8 import GATED

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Options = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Source:
    """Random tensors of one type on one device."""

    dtype: torch.dtype
    device: str

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def codes(self, *shape: int) -> Tensor:
        return torch.randint(-127, 128, shape, dtype=torch.int8, device=self.device)

    def scales(self, *shape: int, around: float = 1.0) -> Tensor:
        return (torch.rand(shape, dtype=self.dtype, device=self.device) + 0.5) * around


@dataclass(frozen=True)
class Probe:
    """`shapes` run from the smallest to the largest. Options are tried at the second."""

    function: str
    draw: Callable[..., Inputs]
    shapes: Sequence[Shape]
    options: Options = field(default_factory=dict)
    # The layer that makes the same call, from all but its first argument.
    module: Callable[..., torch.nn.Module] | None = None
    theirs: Callable[[], Callable[..., Any] | None] | None = None

    def ours(self) -> Callable[..., Any]:
        return getattr(archkiln, self.function)  # type: ignore[no-any-return]

    def rival(self) -> Callable[..., Any] | None:
        return self.theirs() if self.theirs else getattr(peer(), self.function, None)


def _rows(make: Source, m: int, k: int, **options: Any) -> Inputs:
    return (make.normal(m, k),), options


def _rotated_rows(make: Source, m: int, k: int, group: int = 0, **options: Any) -> Inputs:
    return (make.normal(m, k), group or group_for(k)), options


def _codes(make: Source, m: int, k: int) -> Inputs:
    return (make.codes(m, k), make.scales(m, 1).float()), {}


def _rotated_codes(make: Source, m: int, k: int, group: int = 0) -> Inputs:
    return (*_codes(make, m, k)[0], group or group_for(k), make.dtype), {}


def _peer_kernel(name: str) -> Callable[..., Any] | None:
    """Those that comfy-kitchen offers only through its registry."""
    return getattr(peer("comfy_kitchen.backends.cuda"), name, None) if torch.version.cuda else None


def _peer_dequantize() -> Callable[..., Any] | None:
    kernel = _peer_kernel("dequantize_int8_convrot_weight_dtype")
    return kernel and (lambda *given: kernel(*given[:-1], FLOAT_CODES[given[-1]]))


def _int8_layer(
    make: Source, m: int, k: int, n: int, group: int = 0, residual: bool = False, **options: Any
) -> Inputs:
    act = options.get("input_act")
    x, scale = make.normal(m, 2 * k if act in GATED else k), make.scales(n, 1, around=2e-4).float()
    if act == "rms_norm":
        options |= {"input_act_weight": make.scales(k), "input_act_eps": 1e-6}
    if residual:
        options |= {"residual": make.normal(m, n), "residual_scale": make.normal(n)}
    usual = {"out_dtype": make.dtype, "convrot": True, "convrot_groupsize": group or group_for(k)}
    return (x, make.codes(n, k), scale, make.normal(n)), usual | options


def _int8_module(*tensors: Tensor, out_dtype: torch.dtype, **options: Any) -> torch.nn.Module:
    weight, scale, bias = tensors
    return Int8Linear.from_packed(weight, scale, bias, **options)


def _svdquant_input(
    make: Source, m: int, k: int, rank: int = 32, lora_x: bool = False, **options: Any
) -> Inputs:
    options |= {"lora_x": make.normal(m, k)} if lora_x else {}
    x = make.normal(m, k).abs_() if options.get("act_unsigned") else make.normal(m, k)
    return (x, make.scales(k), make.normal(k, rank) * k**-0.5), options


def _svdquant_layer(make: Source, m: int, k: int, n: int, rank: int = 32, **options: Any) -> Inputs:
    x, smooth, down = _svdquant_input(make, m, k, rank)[0]
    weights = make.codes(n, k // 2), make.scales(k // 64, n, around=k**-0.5 / 4)
    return (x, *weights, smooth, down, make.normal(n, rank) / rank, make.normal(n)), options


def _svdquant_product(make: Source, m: int, k: int, n: int, **options: Any) -> Inputs:
    rank = options.pop("rank", 32)
    x, wgt, wscales, smooth, down, up, bias = _svdquant_layer(make, m, k, n, rank)[0]
    act, ascales, lora_act = archkiln.quantize_svdquant_w4a4(x, smooth, down, **options)
    return (act, wgt, ascales, wscales, lora_act, up, bias), options


def _w4a16_layer(
    make: Source, m: int, k: int, n: int, group: int = 64, zeros: bool = True, order: bool = False
) -> Inputs:
    scales = make.scales(k // group if group > 0 else 1, n, around=k**-0.5 / 4)
    weights = make.codes(n, k // 2), scales, scales / 2 if zeros else None
    options = {"input_order": torch.randperm(k, device=make.device).int()} if order else {}
    return (make.normal(m, k), *weights, make.normal(n), group), options


def _packed(
    make: Source, heads: int, sequences: int, longest: int, head_dim: int, **options: Any
) -> Inputs:
    """Lengths fall evenly from the longest."""
    starts = [0, *accumulate(longest * (sequences - i) // sequences for i in range(sequences))]
    q, k, v = make.normal(starts[-1], 3, heads, head_dim).unbind(1)
    listed = torch.tensor(starts, dtype=torch.int32, device=make.device)
    return (q, k, v, listed, listed), options


def _attention(
    make: Source,
    heads: int,
    queries: int,
    keys: int,
    head_dim: int,
    *,
    batch: int = 1,
    sharing: int = 1,
    width: int = 0,
    mask: str = "",
    **options: Any,
) -> Inputs:
    sizes = ((queries, heads), (keys, heads // sharing), (keys, heads // sharing))
    qkv = tuple(make.normal(batch, *size, width or head_dim).transpose(1, 2) for size in sizes)
    if mask:
        values = make.normal(1 if mask == "keys" else queries, keys)
        options["attn_mask"] = values if mask == "added" else values < 1
    return qkv, options


def _sol(make: Source, heads: int, tokens: int, head_dim: int, **options: Any) -> Inputs:
    shape = (1, tokens, heads, options.pop("width", head_dim))
    q, k, v = (video_like(shape, make.dtype, make.device) for _ in range(3))
    lengths = (tokens - torch.arange(0, tokens, 64, device=make.device)).clamp(max=64).int()
    drawn: dict[str, Callable[[], Tensor]] = {
        "key_bias": lambda: make.normal(tokens).float(),
        "block_len": lambda: lengths,
        "coarse_gate": lambda: make.normal(*shape),
    }
    options |= {name: draw() for name, draw in drawn.items() if name in options}
    return (q[:, options.get("q_offset", 0) :], k, v), options


def _sol_chunks(make: Source, heads: int, tokens: int, head_dim: int, **options: Any) -> Inputs:
    qkv = video_like((1, tokens, 3 * heads, head_dim), make.dtype, make.device)[0].flatten(1)
    norms = make.scales(head_dim), make.scales(head_dim)
    freqs = rotations(tokens, head_dim * 3 // 4, make.device)[None, :, None]
    kmean = torch.zeros(heads, head_dim, device=make.device)
    return (list(qkv.split(4096)), tokens, heads, freqs, norms, kmean, kmean + 0.05), options


def _rope(
    form: str, make: Source, tokens: int, heads: int, head_dim: int, **options: Any
) -> Inputs:
    q, k, _ = make.normal(1, tokens, 3, heads, head_dim).unbind(2)
    k = k[:, :, : heads // options.pop("sharing", 1)]
    freqs = rotations(tokens, options.get("rot_dim", head_dim), make.device)[None, :, None]
    freqs = freqs.to(make.dtype) if options.pop("half_freqs", False) else freqs
    operands = (q,) if "1" in form else (q, k)
    norms = [make.scales(head_dim) for _ in operands] if "rms" in form else []
    return (*operands, freqs, *norms), options


def _adaln(make: Source, batch: int, tokens: int, width: int, each_token: bool = False) -> Inputs:
    modulation = make.normal(batch, tokens if each_token else 1, 2 * width)
    return (make.normal(batch, tokens, width), *modulation.chunk(2, -1)), {}


def _each(name: str, *values: Any) -> Options:
    return {f"{name}={value}": {name: value} for value in values}


def _flags(*names: str) -> Options:
    return {name: {name: True} for name in names}


# Qwen3's, Wan's, Anima's, Flux's and H3's widths, from one token to ten times a long video's.
_ROWS = [(1, 6144), (6889, 8960), (333, 2688), (4352, 15360), (148500, 5376)]
_LAYERS = [
    (3, 6144, 2048), (6889, 3072, 9216), (2, 256, 6144), (40, 4096, 4096), (256, 3072, 12288),
    (512, 1024, 2048), (1000, 7168, 5376), (9216, 8192, 2048), (148500, 5376, 7168),
]  # fmt: skip
# comfy-kitchen takes a second or more for the longest.
_INT4_LAYERS = [*_LAYERS[:-1], (40960, 3072, 3072)]
_HEADS = [
    (16, 77, 77, 128), (24, 4352, 4352, 128), (32, 1, 8192, 128), (12, 32760, 512, 128),
    (16, 9216, 9216, 128), (1, 327600, 327600, 128),
]  # fmt: skip
_SPARSE = [(4, 1000, 128), (12, 18900, 128), (40, 75600, 128), (1, 756000, 128)]
_ROPE = [(5, 16, 128), (7145, 24, 128), (327600, 12, 128)]
_ADALN = [(2, 77, 2048), (2, 6889, 3072), (1, 327600, 1536)]
_ROPE_FORMS = [
    f"{family}{half}{count}{in_place}"
    for family in ("apply_rope", "rms_rope")
    for half in ("", "_split_half")
    for count in ("", "1")
    for in_place in ("", "_")
]
_RANKS = {**_each("rank", 16, 128), **_flags("act_unsigned")}

PROBES = [
    Probe("quantize_int8_rowwise", _rows, _ROWS, _each("stochastic_rounding", 7)),
    Probe(
        "quantize_int8_convrot",
        _rotated_rows,
        _ROWS,
        {**_each("group", 16, 64), **_each("stochastic_rounding", 7)},
        theirs=partial(_peer_kernel, "quantize_int8_convrot_weight"),
    ),
    Probe("dequantize_int8_simple", _codes, _ROWS),
    Probe(
        "dequantize_int8_convrot",
        _rotated_codes,
        _ROWS,
        _each("group", 16, 64),
        theirs=_peer_dequantize,
    ),
    Probe(
        "int8_linear",
        _int8_layer,
        _LAYERS,
        {
            **_each("convrot", False),
            **_each("group", 16, 64),
            **_each("input_act", "gelu_tanh", "swiglu", "situ", "rms_norm"),
            **_each("out_dtype", torch.float32),
            **_flags("residual"),
        },
        _int8_module,
    ),
    Probe("quantize_svdquant_w4a4", _svdquant_input, _ROWS, {**_RANKS, **_flags("lora_x")}),
    Probe("scaled_mm_svdquant_w4a4", _svdquant_product, _INT4_LAYERS, _RANKS),
    Probe(
        "svdquant_linear",
        _svdquant_layer,
        _LAYERS,
        {**_RANKS, **_each("route", "w4a4")},
        SVDQuantLinear.from_packed,
    ),
    Probe("gemv_awq_w4a16", _w4a16_layer, _INT4_LAYERS, _each("group", 32, 128)),
    Probe(
        "w4a16_linear",
        _w4a16_layer,
        [(1, 6144, 2048), (5, 4096, 6144), (148500, 5376, 7168)],
        {**_each("group", 256, -1), **_each("zeros", False), **_flags("order")},
        W4A16Linear.from_packed,
    ),
    Probe(
        "int8_attention",
        _attention,
        _HEADS,
        {
            **_each("mask", "keys", "scores", "added"),
            **_each("width", 40, 64, 80, 256),
            **_each("batch", 2),
            **_each("sharing", 4),
            **_flags("is_causal", "token_major"),
        },
    ),
    Probe(
        "int8_attention_varlen",
        _packed,
        [(16, 3, 77, 128), (24, 4, 4608, 128), (16, 200, 1000, 80)],
        _flags("is_causal"),
    ),
    Probe(
        "sol_attn",
        _sol,
        _SPARSE,
        {
            **_each("token_aug", 64, 256),
            **_each("topk_ratio", 0.1),
            **_each("tail", False),
            **_each("width", 64),
            **_each("q_offset", 9600),
            **_flags("key_bias", "block_len", "coarse_gate"),
            "sinks": {"sink_blocks": [0, 8], "sink_q": [4, 8]},
        },
    ),
    Probe("sol_attn_chunked", _sol_chunks, _SPARSE[:3], _each("token_aug", 256)),
    *(
        Probe(
            form,
            partial(_rope, form),
            _ROPE if form in ("apply_rope", "rms_rope_split_half_") else _ROPE[:2],
            {**_each("sharing", 4), **_flags("half_freqs")} if form == "rms_rope" else {},
        )
        for form in _ROPE_FORMS
    ),
    *(Probe(form, _adaln, _ADALN, _flags("each_token")) for form in ("adaln", "rms_adaln")),
]
