"""Sol sparse attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from archkiln.bench.suite import OURS, PEER, Case, Shape, Suite, measured, peer, relative_error
from archkiln.bench.timers import Call
from archkiln.ops.placement import host_placement
from archkiln.ops.program import Program
from archkiln.ops.sol_attention import sol_attn
from archkiln.ops.sol_pipeline import Pipeline, Prepared, Work
from archkiln.reference.attention import BLOCK
from archkiln.reference.sol import Head, Settings
from archkiln.runtime.module import module_of

_SHAPES = [(56, tokens, 128) for tokens in (15000, 24576, 38987, 49152, 76596, 110000)]
# comfy-kitchen routes by int8 scores, so it differs from the reference by whole blocks.
_TOLERANCE = 0.2


def video_like(shape: Shape, dtype: torch.dtype, device: str, likeness: float = 0.9) -> Tensor:
    """[batch, tokens, heads, head_dim]: noise around a base that drifts from block to block."""
    batch, tokens, heads, head_dim = shape
    index = torch.arange(-(-tokens // BLOCK), device=device)
    memory = (likeness ** (index[:, None] - index).clamp(min=0)).tril()
    memory[:, 1:] *= (1 - likeness**2) ** 0.5
    bases = memory @ torch.randn(batch, len(index), heads * head_dim, device=device)
    bases = bases.to(dtype).repeat_interleave(BLOCK, 1)[:, :tokens].unflatten(2, (heads, head_dim))
    return torch.randn(shape, dtype=dtype, device=device).mul_(0.8).add_(bases, alpha=0.6)


def _independent(shape: Shape, dtype: torch.dtype, device: str) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def _operations(heads: int, tokens: int, head_dim: int) -> float:
    """Those of dense attention."""
    return 4 * heads * tokens**2 * head_dim / 1e6


def _unpaired(call: Callable[[], Any]) -> Any:
    """Runs a call with one query block a thread block."""
    module, emulated = module_of(), host_placement.get() is not None
    features = [] if emulated else module.open(torch.cuda.current_device()).target["features"]
    family = "wgmma_" if "wgmma" in features else "mma_" if "mma_sync" in features else ""
    with module.pinned(f"sol_attn.{family}unpaired"):
        return call()


class _Rehearsal(Pipeline):
    """An estimate runs only the first workgroups, so these get the routes of a typical pair."""

    def route(self, program: Program, prepared: Prepared, work: Work) -> None:
        super().route(program, prepared, work)
        shape = (1, self.sizes.keys, 1, self.sizes.head_dim)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            q, k = (video_like(shape, torch.float32, "cpu")[0, :, 0] for _ in range(2))
        head = Head(q, k, k, self.settings)
        pairs = torch.stack(
            [
                torch.stack([head.route(i) for i in head.pair_of(block)])
                for block in range(0, len(head.q), 2)
            ]
        )
        counts = torch.cat([pairs.sum(2), pairs.any(1).sum(1, keepdim=True)], 1).float()
        typical = pairs[(counts - counts.mean(0)).abs().sum(1).argmin()]
        bits = pad(typical, (0, -typical.shape[1] % 32)).view(2, -1, 32)
        rows = work.arrays()["routes"][0, :2]
        rows.copy_((bits.long() << torch.arange(32)).sum(2)[: len(rows)])


def _rehearse(shape: Shape, dtype: torch.dtype) -> float:
    heads, tokens, head_dim = shape
    x, place = torch.empty(1, tokens, heads, head_dim, dtype=dtype), host_placement.get()
    assert place is not None
    x[:, :BLOCK].normal_()  # zeros would take the path for outliers
    pipeline = _Rehearsal(place, -1, (tokens, tokens, head_dim), Settings(head_dim**-0.5), None)
    pipeline.attend(pipeline.prepare_whole(x, x, x, None), torch.empty_like(x), None, None)
    return _operations(*shape)


def _suite(title: str, draw: Callable[..., Tensor], pairing: bool = False, **options: Any) -> Suite:
    def case(heads: int, tokens: int, head_dim: int, dtype: torch.dtype) -> Case:
        rival, whole_blocks = peer(), tokens // BLOCK

        def make() -> tuple[dict[str, Call], Callable[[Any], float]]:
            q, k, v = (draw((1, tokens, heads, head_dim), dtype, "cuda") for _ in range(3))
            calls: dict[str, Call] = {OURS: partial(sol_attn, q, k, v, **options)}
            if pairing:
                calls["unpaired"] = partial(_unpaired, calls[OURS])
            elif rival:
                calls[PEER] = partial(rival.sol_attn, q, k, v, **options)

            def error(out: Tensor) -> float:
                head = Head(
                    q[0, :, -1], k[0, :, -1], v[0, :, -1], Settings(head_dim**-0.5, **options)
                )
                blocks = range(0, max(1, whole_blocks), max(1, whole_blocks // 16))
                found = torch.cat([out[0, BLOCK * block :, -1][:BLOCK] for block in blocks])
                return relative_error(
                    found, torch.cat([head.attend(b) for b in blocks])[: len(found)]
                )

            return calls, error

        return Case(
            make, _TOLERANCE, 6 * heads * tokens * head_dim, _operations(heads, tokens, head_dim)
        )

    return Suite(title, "HxTxD", _SHAPES, measured(case), "dense TOPS")


SUITES = {
    "sol": replace(_suite("sol_attn, tau 1.0", video_like, tau=1.0), rehearse=_rehearse),
    "sol-unpaired": replace(
        _suite("sol_attn, tau 1.0, without pairing", video_like, pairing=True, tau=1.0),
        shapes=_SHAPES[::3],
        rehearse=lambda shape, dtype: _unpaired(partial(_rehearse, shape, dtype)),
    ),
    "sol-tokens": _suite("sol_attn, tau 1.3 and token_aug 256", video_like, tau=1.3, token_aug=256),
    "sol-topk": _suite("sol_attn, top-k 0.1", video_like, topk_ratio=0.1),
    "sol-gaussian": _suite("sol_attn, tau 1.0, independent tokens", _independent, tau=1.0),
}
