"""The launches of Sol attention, from floats to codes and from codes to the output.

Each function gives a program for some sizes, and is cached: a call makes a dozen launches.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

import archkiln.launch as launch
from archkiln.ops.program import At, Layout, Program
from archkiln.reference import sol as reference
from archkiln.reference.attention import BLOCK
from archkiln.reference.int8_attention import block_bytes
from archkiln.reference.sol import BINS, LOG2E, Settings

MOST_SLICES, _BLOCKS_TO_FILL_A_GPU = 16, 1024
_BLOCK_LEN = At("block_len")

_cached = lru_cache(maxsize=1024)


def blocks_of(count: int, size: int = BLOCK) -> int:
    return -(-count // size)


class Sizes(NamedTuple):
    queries: int
    keys: int
    head_dim: int

    @property
    def query_blocks(self) -> int:
        return blocks_of(self.queries)

    @property
    def key_blocks(self) -> int:
        return blocks_of(self.keys)

    @property
    def pairs(self) -> int:
        return blocks_of(self.query_blocks, 2)

    @property
    def row(self) -> int:
        """The padded length of a query block's pooled scores."""
        return blocks_of(self.key_blocks) * BLOCK


class View(NamedTuple):
    """A tensor with adjacent channels, by the kernels' names."""

    batch: int
    tokens: int
    heads: int
    head_dim: int
    batch_stride: int
    token_stride: int
    head_stride: int
    dtype: int


class Roping(NamedTuple):
    norm_eps: float
    rope_width: int
    split_half: bool
    norm_dtype: int


class Part(NamedTuple):
    """Some of the `kept_heads` heads that were prepared together."""

    kept_heads: int
    first: int
    heads: int
    given_statistics: bool  # the keys' centre and the values' scales are tensors of their own


@_cached
def kept_layout(sizes: Sizes, heads: int) -> Layout:
    """What is kept of Q, K and V. The first axis is the heads, counted through the batch."""
    layout, width = Layout("kept"), sizes.head_dim
    layout.add("q_codes", heads, sizes.query_blocks, BLOCK * width, dtype=torch.int8)
    layout.add("q_scales", heads, sizes.query_blocks, BLOCK)
    layout.add("q_means", heads, sizes.query_blocks, width)
    layout.add("blocks", heads, sizes.key_blocks, block_bytes(width), dtype=torch.int8)
    layout.add("counts", heads, sizes.key_blocks)
    for name in ("k_means", "v_means", "maxima"):
        layout.add(name, heads, sizes.key_blocks, width)
    for name in ("mean", "variance", "token_mean", "v_scales", "v_factors"):
        layout.add(name, heads, width)
    return layout


class _Builder(Program):
    def __init__(self, sizes: Sizes, part: Part) -> None:
        super().__init__()
        self.sizes, self.part, self._kept = sizes, part, kept_layout(sizes, part.kept_heads)
        given = part.given_statistics
        self.centre, self.v_scales = (
            At(name, 4 * sizes.head_dim * part.first) if given else self.kept(own)
            for name, own in (("centre", "mean"), ("v_scales", "v_scales"))
        )

    def kept(self, array: str) -> At:
        return self._kept.at(array, self.part.first)

    def prepare(self, x: At, view: View, blocks: int, **outputs: Any) -> None:
        outputs.setdefault("block_len", _BLOCK_LEN)
        self.launch("sol_prepare", x=x, **view._asdict(), head_blocks=blocks, **outputs)

    def prepare_queries(self, q: At, view: View, scale: float, **options: Any) -> None:
        outputs = {name: self.kept(f"q_{name}") for name in ("means", "codes", "scales")}
        self.prepare(q, view, self.sizes.query_blocks, **outputs, scale=scale, **options)

    def prepare_keys(self, k: At, view: View, pool: bool, quantize: bool, **options: Any) -> None:
        if pool:
            options |= {"means": self.kept("k_means"), "counts": self.kept("counts")}
        if quantize:
            options |= {"codes": self.kept("blocks"), "centre": self.centre}
        self.prepare(k, view, self.sizes.key_blocks, role=launch.ROLE_KEY_ROWS, **options)

    def prepare_values(self, v: At, view: View, quantize: bool, **options: Any) -> None:
        options |= {"means": self.kept("v_means"), "maxima": self.kept("maxima")}
        if quantize:
            options |= {"codes": self.kept("blocks"), "v_scales": self.v_scales}
            options["v_factors"] = self.kept("v_factors")
        self.prepare(v, view, self.sizes.key_blocks, role=launch.ROLE_VALUE_ROWS, **options)

    def summarize(self, token_mean: At, v_scales: At, margin: float, least_scale: float) -> None:
        self.launch(
            "sol_statistics", key_means=self.kept("k_means"), value_maxima=self.kept("maxima"),
            mean=self.kept("mean"), variance=self.kept("variance"), token_mean=token_mean,
            v_scales=v_scales, heads=self.part.heads, keys=self.sizes.keys,
            head_dim=self.sizes.head_dim, margin=margin, least_scale=least_scale,
            key_counts=self.kept("counts"),
        )  # fmt: skip


@_cached
def preparing(sizes: Sizes, scale: float, q: View, k: View, v: View, bias_stride: int) -> Program:
    """From the tensors q, k, v and key_bias to `kept`."""
    heads = q.batch * q.heads
    program = _Builder(sizes, Part(heads, 0, heads, False))
    bias = {"key_bias": At("key_bias"), "key_bias_stride": bias_stride}
    program.prepare_keys(At("k"), k, pool=True, quantize=False, **bias)
    # A few tokens of each block show which channels stand out.
    program.prepare_values(At("v"), v, quantize=False, skipped=BLOCK - 8, **bias)
    program.summarize(program.kept("token_mean"), program.v_scales, 1.0, 0.0)
    program.prepare_values(At("v"), v, quantize=True, **bias)
    program.prepare_keys(At("k"), k, pool=False, quantize=True, **bias)
    program.prepare_queries(At("q"), q, scale)
    return program


@_cached
def preparing_chunk(
    sizes: Sizes, scale: float, view: View, first_block: int, roping: Roping, measuring: bool
) -> Program:
    """From a `chunk` whose rows hold Q, K and V, each as `view`. To measure is only to pool."""
    program = _Builder(sizes, Part(view.heads, 0, view.heads, True))
    element_bytes = 4 if view.dtype == launch.FLOAT32 else 2
    q, k, v = (At("chunk", element_bytes * i * view.heads * view.head_dim) for i in range(3))
    roped = {"first_block": first_block, "roped": 1, "rope": At("rope"), **roping._asdict()}
    if not measuring:
        program.prepare_queries(q, view, scale, norm_weight=At("q_norm"), **roped)
    program.prepare_keys(k, view, True, not measuring, norm_weight=At("k_norm"), **roped)
    program.prepare_values(v, view, not measuring, first_block=first_block)
    return program


@_cached
def summarizing(sizes: Sizes, heads: int) -> Program:
    """From pooled chunks to the statistics of the next step, `kmean` and `vscale`."""
    program = _Builder(sizes, Part(heads, 0, heads, True))
    margin, least = reference.VALUE_MARGIN, reference.LEAST_VALUE_SCALE
    program.summarize(At("kmean"), At("vscale"), margin, least)
    return program


@_cached
def work_layout(sizes: Sizes, heads: int, budget: int, coarse: bool, biased: bool) -> Layout:
    """What routing and attending need beside `kept`."""
    layout, width, rows = Layout("work"), sizes.head_dim, (heads, sizes.query_blocks)
    layout.add("scores", *rows, sizes.row)
    layout.add("routes", *rows, blocks_of(sizes.key_blocks, 32), dtype=torch.int32)
    layout.add("tails", *rows, 2)
    layout.add("tail_sums", *rows, width)
    layout.add("tasks_taken", 1, dtype=torch.int32)
    if coarse:
        layout.add("coarse_weights", *rows, sizes.row)
        layout.add("coarse", *rows, width)
    if not budget:
        return layout
    pairs, padded, slices = (heads, sizes.pairs), _padded_pairs(sizes), _slices(sizes, heads)
    layout.add("centroids", *pairs, width, dtype=torch.bfloat16)
    layout.add("centroid_codes", heads, padded, width, dtype=torch.int8)
    layout.add("centroid_scales", heads, padded)
    layout.add("best_scores", *pairs)
    layout.add("histograms", *pairs, BINS, dtype=torch.int32)
    layout.add("chosen", heads, sizes.key_blocks, padded, dtype=torch.int64)
    layout.add("slice_tails", *pairs, slices, 2)
    layout.add("slice_means", *pairs, slices, width)
    layout.add("token_blocks", *pairs, budget // BLOCK, block_bytes(width), dtype=torch.int8)
    layout.add("token_counts", *pairs, dtype=torch.int32)
    if biased:
        layout.add("token_bias", *pairs, budget)
    return layout


def _padded_pairs(sizes: Sizes) -> int:
    return blocks_of(sizes.pairs) * BLOCK


def _slices(sizes: Sizes, heads: int) -> int:
    wanted = _BLOCKS_TO_FILL_A_GPU // max(1, heads * blocks_of(sizes.pairs))
    return max(1, min(wanted, MOST_SLICES, sizes.key_blocks // 4))


def _named(layout: Layout, *arrays: str) -> dict[str, At]:
    return {array: layout.at(array) for array in arrays}


@_cached
def routing(sizes: Sizes, settings: Settings, part: Part, work: Layout, coarse: bool) -> Program:
    """From `kept` to each query block's route and tail."""
    program, factor = _Builder(sizes, part), settings.scale * LOG2E
    shared = {"heads": part.heads, "m": sizes.query_blocks}
    program.launch(
        "sol_pooled_product", **shared, a=program.kept("q_means"), b=program.kept("k_means"),
        out=work.at("scores"), n=sizes.key_blocks, k=sizes.head_dim, factor=factor, scoring=1,
        centre=program.centre,
    )  # fmt: skip
    results = ["scores", "routes", "tails", "tasks_taken", *(["coarse_weights"] if coarse else [])]
    results += ["centroids", "best_scores", "histograms"] if settings.token_aug else []
    first_sink, end_sink = (min(end, sizes.key_blocks) for end in settings.sink_blocks)
    first_query, end_query = (min(end, sizes.query_blocks) for end in settings.sink_q)
    program.launch(
        "sol_route", **_named(work, *results), **sizes._asdict(), heads=part.heads, factor=factor,
        query_means=program.kept("q_means"), centre=program.centre, mean=program.kept("mean"),
        variance=program.kept("variance"), tau=settings.tau, by_rank=settings.topk_ratio > 0,
        top=settings.top(sizes.key_blocks), first_sink=first_sink, end_sink=end_sink,
        first_sink_query=first_query, end_sink_query=end_query, q_offset=settings.q_offset,
        tail=settings.tail, key_counts=program.kept("counts"),
    )  # fmt: skip
    products = (("scores", "tail_sums", settings.tail), ("coarse_weights", "coarse", coarse))
    for weights, sums, wanted in products:
        if wanted:
            program.launch(
                "sol_pooled_product", **shared, a=work.at(weights), b=program.kept("v_means"),
                out=work.at(sums), n=sizes.head_dim, k=sizes.key_blocks, factor=1.0,
            )  # fmt: skip
    return program


@_cached
def attending(
    sizes: Sizes,
    settings: Settings,
    part: Part,
    work: Layout,
    coarse: bool,
    out: View,
    bias_stride: int | None,
) -> Program:
    """From the routes to `out`, with `key_bias` and `coarse_gate`."""
    program, budget = _Builder(sizes, part), settings.token_aug
    keys, factors = {"blocks": program.kept("blocks"), **sizes._asdict()}, program.kept("v_factors")
    shared = {
        **keys, "batch": out.batch, "heads": out.heads, "budget": budget,
        "key_bias": At("key_bias"), "key_bias_stride": bias_stride,
        **(_named(work, "tails", "tail_sums") if settings.tail else {}),
    }  # fmt: skip
    if budget:
        width, heads = sizes.head_dim, part.heads
        centroids = View(
            heads, sizes.pairs, 1, width, sizes.pairs * width, width, 0, launch.BFLOAT16
        )
        codes, scales = work.at("centroid_codes"), work.at("centroid_scales")
        program.prepare(
            work.at("centroids"), centroids, blocks_of(sizes.pairs), codes=codes, scales=scales,
            scale=settings.scale, block_len=None,
        )  # fmt: skip
        scored = _named(work, "chosen", "slice_tails", "slice_means")
        slices = _slices(sizes, heads)
        for selecting in (0, 1):
            program.launch(
                "sol_score_tokens", **scored, **keys, slices=slices,
                **_named(work, "routes", "best_scores", "histograms"), q_codes=codes,
                q_scales=scales, v_factors=factors, heads=heads, budget=budget,
                selecting=selecting,
            )  # fmt: skip
        shared |= _named(work, "token_blocks", "token_counts")
        shared |= {} if bias_stride is None else _named(work, "token_bias")
        program.launch("sol_gather_tokens", **shared, **scored, slices=slices)
    program.launch(
        "sol_attn", **shared, q_codes=program.kept("q_codes"), q_scales=program.kept("q_scales"),
        v_factors=factors, routes=work.at("routes"), out=At("out"), dtype=out.dtype,
        out_batch_stride=out.batch_stride, out_token_stride=out.token_stride,
        biased=bias_stride is not None, coarse_gate=At("coarse_gate"),
        coarse=work.at("coarse") if coarse else None, tasks_taken=work.at("tasks_taken"),
    )  # fmt: skip
    return program
