"""Sol attention on a QKV projection that arrives in chunks, and never exists whole as floats."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from archkiln.ops import sol_arguments as arguments
from archkiln.ops import sol_programs as programs
from archkiln.ops.placement import GPU, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.sol_pipeline import Pipeline, Prepared, even_parts, viewed
from archkiln.ops.tensors import FLOAT_CODES, check_vector, float_code, mismatch, packed
from archkiln.reference import sol as reference
from archkiln.reference.attention import BLOCK

_OP = "sol_attn_chunked"
# All heads' codes are live here, so less is spent on routing some at once than in sol_attn.
ATTENDING_BYTES = 2**27

Chunks = Iterable[Tensor] | Callable[[], Iterable[Tensor]]
Results = tuple[Tensor, Tensor, Tensor]


@dataclass
class _Source:
    """The projection, and what turns it into Q and K."""

    chunks: Chunks
    shape: tuple[int, int, int]  # tokens, heads, head_dim
    norm_weights: list[Tensor]
    eps: float
    rope: Tensor
    split_half: bool
    dtype: torch.dtype = torch.bfloat16  # of the chunks, once one has come

    def visit(self, use: Callable[[int, Tensor], object]) -> None:
        """Calls use(first block, chunk [1, rows, 3 * heads, head_dim])."""
        tokens, heads, head_dim = self.shape
        width, where, start = 3 * heads * head_dim, self.rope.device, 0
        for chunk in self.chunks() if callable(self.chunks) else self.chunks:
            if (
                chunk.shape[:-2] not in ((), (1,))
                or chunk.shape[-2:][1:] != (width,)
                or chunk.device != where
            ):
                raise mismatch(_OP, "each of qkv_chunks", f"[rows, {width}] on {where}", chunk)
            float_code(_OP, "qkv_chunks", chunk.dtype)
            rows, self.dtype = chunk.shape[-2], chunk.dtype
            if rows and (start % BLOCK or start + rows > tokens):
                expected = f"chunks that start at multiples of {BLOCK} and cover {tokens} rows"
                raise mismatch(_OP, "qkv_chunks", expected, f"one of {rows} rows at {start}")
            if rows:
                use(start // BLOCK, chunk.reshape(1, rows, 3 * heads, head_dim))
            start += rows
            del chunk  # before the next is made
        if start != tokens:
            raise mismatch(_OP, "qkv_chunks", f"{tokens} rows in all", start)


def sol_attn_chunked(
    qkv_chunks: Chunks,
    t: int,
    h: int,
    rope_freqs: Tensor,
    qk_norm_weights: Sequence[Tensor],
    kmean: Tensor | None = None,
    vscale: Tensor | None = None,
    tau: float = 1.0,
    topk_ratio: float = 0.0,
    scale: float | None = None,
    sink_blocks: Sequence[int] | None = None,
    sink_q: Sequence[int] | None = None,
    rope_eps: float = 1e-6,
    tail: bool = True,
    block_len: Tensor | None = None,
    coarse_gate: Tensor | None = None,
    token_aug: int = 0,
    rope_split_half: bool = True,
    order: Tensor | None = None,
    key_order_from: int | None = None,
) -> Results:
    """`sol_attn` on chunks [rows, 3 * h * D] of Q, K and V, after RMSNorm and RoPE of Q and K.

    Returns the output [1, t, h, D], and the `kmean` and `vscale` for the next step. Without both,
    the chunks are read twice; pass a function that yields them, or they are all kept meanwhile.
    """
    arguments.refuse_row_orders(_OP, order=order, key_order_from=key_order_from)
    rest = (
        t, h, qk_norm_weights, kmean, vscale, tau, topk_ratio, scale, sink_blocks, sink_q, rope_eps,
        tail, block_len, coarse_gate, token_aug, rope_split_half,
    )  # fmt: skip
    # torch 2.7 cannot trace `list | tuple`.
    if torch.compiler.is_compiling() and isinstance(qkv_chunks, (list, tuple)):
        with torch.no_grad():
            return _on_listed_chunks(rope_freqs, qkv_chunks, *rest)
    # A graph would make all the chunks before using the first, so a stream of them breaks it.
    return _outside_graphs(rope_freqs, qkv_chunks, *rest)


def _fake(
    rope: Tensor, chunks: list[Tensor], t: int, h: int, weights: list[Tensor], *_: Any
) -> Results:
    head_dim = weights[0].numel()
    kmean = rope.new_empty((h, head_dim), dtype=torch.float32)
    return chunks[-1].new_empty((1, t, h, head_dim)), kmean, torch.empty_like(kmean)


def _chunked(
    rope_freqs: Tensor,
    qkv_chunks: Sequence[Tensor],
    t: int,
    h: int,
    qk_norm_weights: Sequence[Tensor],
    kmean: Tensor | None,
    vscale: Tensor | None,
    tau: float,
    topk_ratio: float,
    scale: float | None,
    sink_blocks: Sequence[int] | None,
    sink_q: Sequence[int] | None,
    rope_eps: float,
    tail: bool,
    block_len: Tensor | None,
    coarse_gate: Tensor | None,
    token_aug: int,
    rope_split_half: bool,
) -> Results:
    """The annotations are the op's schema. Called directly, it takes any Chunks."""
    source = _checked_source(
        qkv_chunks, t, h, rope_freqs, qk_norm_weights, rope_eps, rope_split_half
    )
    head_dim, where = source.shape[2], rope_freqs.device
    settings = arguments.checked_settings(
        _OP, (t, t, head_dim), scale, tau, topk_ratio, sink_blocks, sink_q, tail, token_aug
    )
    block_len = arguments.checked_block_len(_OP, block_len, t, where)
    arguments.check_gate(_OP, coarse_gate, (1, t, h, head_dim), where)
    for name, given in (("kmean", kmean), ("vscale", vscale)):
        if given is not None and (given.shape, given.dtype, given.device) != (
            (h, head_dim),
            torch.float32,
            where,
        ):
            raise mismatch(_OP, name, f"float32 [{h}, {head_dim}] on {where}", given)
    place = GPU if rope_freqs.is_cuda else off_gpu("sol_attn", rope_freqs)
    if place is None:
        return _on_cpu(source, settings, block_len, coarse_gate, kmean, vscale)

    pipeline = Pipeline(place, rope_freqs.get_device(), (t, t, head_dim), settings, block_len)
    kept, kmean, vscale = _produce(pipeline, source, kmean, vscale)
    out = pipeline.empty(1, t, h, head_dim, dtype=source.dtype)
    gate = arguments.packed_gate(coarse_gate, source.dtype)
    allowed = ATTENDING_BYTES * (3 if token_aug else 1)
    for heads in even_parts(h, allowed // pipeline.attending_bytes(gate is not None)):
        part = (slice(None), slice(None), heads)
        some = out if heads.stop - heads.start == h else out[part]
        pipeline.attend(kept, some, None, None if gate is None else gate[part], heads.start)
    return out, kmean, vscale


torch_op(_OP, _fake)(_chunked)
_on_listed_chunks: Callable[..., Results] = torch.ops.archkiln.sol_attn_chunked.default
# torch.compiler.disable would load Dynamo at import, which takes a second.
_outside_graphs: Callable[..., Results] = _disable_dynamo(torch.no_grad()(_chunked))


def _checked_source(
    chunks: Chunks,
    t: int,
    h: int,
    rope: Tensor,
    weights: Sequence[Tensor],
    eps: float,
    split_half: bool,
) -> _Source:
    if len(weights) != 2:
        raise mismatch(_OP, "qk_norm_weights", "two tensors", len(weights))
    head_dim = weights[0].numel()
    for weight in weights:
        check_vector(_OP, "each of qk_norm_weights", weight, head_dim, rope.device)
    pairs = rope.shape[-3] if rope.ndim >= 3 else 0
    if rope.shape[-2:] != (2, 2) or not 0 < 2 * pairs <= head_dim or rope.numel() != 4 * pairs * t:
        expected = f"[..., pairs, 2, 2] for {t} tokens, with at most {head_dim // 2} pairs"
        raise mismatch(_OP, "rope_freqs", expected, rope)
    if h < 1:
        raise mismatch(_OP, "h", "at least 1", h)
    if not eps >= 0:
        raise mismatch(_OP, "rope_eps", "at least 0", eps)
    dtype = weights[0].dtype if weights[0].dtype is weights[1].dtype else torch.float32
    vectors, rope = [packed(weight, dtype) for weight in weights], packed(rope, torch.float32)
    return _Source(chunks, (t, h, head_dim), vectors, eps, rope, split_half)


def _produce(
    pipeline: Pipeline, source: _Source, kmean: Tensor | None, vscale: Tensor | None
) -> tuple[Prepared, Tensor, Tensor]:
    (_, heads, head_dim), sizes = source.shape, pipeline.sizes
    kept, (q_norm, k_norm) = pipeline.allocate(heads), source.norm_weights
    rope_width, norm_dtype = 2 * source.rope.shape[-3], FLOAT_CODES[q_norm.dtype]
    roping = programs.Roping(source.eps, rope_width, source.split_half, norm_dtype)

    def prepare(measuring: bool, first_block: int, chunk: Tensor) -> None:
        chunk, view = viewed(chunk)
        if view.head_stride != head_dim:
            chunk, view = viewed(chunk.contiguous())
        program = programs.preparing_chunk(
            sizes, pipeline.settings.scale, view._replace(heads=heads), first_block, roping,
            measuring,
        )  # fmt: skip
        pipeline.run(program, kept, chunk=chunk, rope=source.rope, q_norm=q_norm, k_norm=k_norm)

    def summarize() -> tuple[Tensor, Tensor]:
        means, scales = pipeline.empty(heads, head_dim), pipeline.empty(heads, head_dim)
        pipeline.run(programs.summarizing(sizes, heads), kept, kmean=means, vscale=scales)
        return means, scales

    if kmean is None or vscale is None:
        if not callable(source.chunks):
            source.chunks = list(source.chunks)
        source.visit(partial(prepare, True))
        kmean, vscale = summarize()
    v_scales = vscale.clamp(min=reference.LEAST_VALUE_SCALE).contiguous()
    kept = Prepared(kept.kept, heads, packed(kmean, torch.float32), v_scales)
    source.visit(partial(prepare, False))
    return kept, *summarize()


def _on_cpu(
    source: _Source,
    settings: reference.Settings,
    block_len: Tensor | None,
    gate: Tensor | None,
    kmean: Tensor | None,
    vscale: Tensor | None,
) -> Results:
    parts: list[Tensor] = []
    source.visit(lambda first, chunk: parts.append(chunk[0].clone()))
    *q_and_k, v = torch.cat(parts).chunk(3, 1)
    rope = source.rope.view(len(v), -1, 2, 2)
    q, k = (
        reference.norm_and_rope(x, weight.flatten(), source.eps, rope, source.split_half)
        for x, weight in zip(q_and_k, source.norm_weights, strict=True)
    )
    statistics = reference.next_statistics(k, v, block_len)
    centre = statistics[0] if kmean is None or vscale is None else kmean
    out = reference.sol_attention(
        q[None], k[None], v[None], settings, None, block_len, gate, centre
    )
    return out.to(source.dtype), *statistics
