"""One call of Sol attention: it allocates, and runs the programs on tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from archkiln.ops import sol_programs as programs
from archkiln.ops.attention_operands import readable
from archkiln.ops.placement import Placement
from archkiln.ops.program import Layout, Program
from archkiln.ops.sol_programs import MOST_SLICES, Part, Sizes, View, blocks_of
from archkiln.ops.tensors import FLOAT_CODES
from archkiln.reference.attention import BLOCK
from archkiln.reference.sol import Settings


class Prepared(NamedTuple):
    """Q, K and V as codes. Without a `centre` and `v_scales`, they are in `kept` too."""

    kept: Tensor
    heads: int
    centre: Tensor | None = None
    v_scales: Tensor | None = None


class Work(NamedTuple):
    layout: Layout
    allocation: Tensor

    def arrays(self) -> dict[str, Tensor]:
        """Among them what was chosen: `routes`, and with token_aug the `chosen` tokens."""
        return self.layout.views(self.allocation)


class Pipeline:
    """One call's sizes and settings. It never reads a result, so it can be captured in a graph."""

    def __init__(
        self,
        place: Placement,
        device: int,
        sizes: tuple[int, int, int],
        settings: Settings,
        block_len: Tensor | None,
    ) -> None:
        self.place, self.device, self.settings, self.block_len = place, device, settings, block_len
        self.sizes = Sizes(*sizes)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.place.empty(shape, dtype, self.device)

    def run(self, program: Program, prepared: Prepared, **tensors: Tensor | None) -> None:
        program.run(
            self.place, self.device, kept=prepared.kept, centre=prepared.centre,
            v_scales=prepared.v_scales, block_len=self.block_len, **tensors,
        )  # fmt: skip

    def prepared_bytes(self) -> int:
        """For one head, about."""
        sizes = self.sizes
        return (sizes.query_blocks + 2 * sizes.key_blocks) * (BLOCK + 12) * sizes.head_dim

    def attending_bytes(self, coarse: bool) -> int:
        """For one head, about."""
        sizes = self.sizes
        total = sizes.query_blocks * 4 * (sizes.row + sizes.head_dim) * (1 + coarse)
        if budget := self.settings.token_aug:
            for_a_pair = 8 * sizes.key_blocks + (2 * budget + 4 * MOST_SLICES) * sizes.head_dim
            total += sizes.pairs * for_a_pair
        return total

    def allocate(self, heads: int) -> Prepared:
        size = programs.kept_layout(self.sizes, heads).bytes
        return Prepared(self.empty(size, dtype=torch.int8), heads)

    def prepare_whole(self, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None) -> Prepared:
        (q, q_view), (k, k_view), (v, v_view) = viewed(q), viewed(k), viewed(v)
        prepared = self.allocate(q_view.batch * q_view.heads)
        stride = 0 if key_bias is None else key_bias.stride(0)
        program = programs.preparing(
            self.sizes, self.settings.scale, q_view, k_view, v_view, stride
        )
        self.run(program, prepared, q=q, k=k, v=v, key_bias=key_bias)
        return prepared

    def attend(
        self,
        prepared: Prepared,
        out: Tensor,
        key_bias: Tensor | None,
        coarse_gate: Tensor | None,
        first_head: int = 0,
    ) -> Work:
        view = View._make((*out.shape, *out.stride()[:3], FLOAT_CODES[out.dtype]))
        heads, coarse = view.batch * view.heads, coarse_gate is not None
        part = Part(prepared.heads, first_head, heads, prepared.centre is not None)
        stride = None if key_bias is None else key_bias.stride(0) * (view.batch > 1)
        layout = programs.work_layout(
            self.sizes, heads, self.settings.token_aug, coarse, stride is not None
        )
        work = Work(layout, self.empty(layout.bytes, dtype=torch.int8))
        case = (self.sizes, self.settings, part, layout, coarse)
        self.route(programs.routing(*case), prepared, work)
        self.run(
            programs.attending(*case, view, stride), prepared, work=work.allocation, out=out,
            key_bias=key_bias, coarse_gate=coarse_gate,
        )  # fmt: skip
        return work

    def route(self, program: Program, prepared: Prepared, work: Work) -> None:
        self.run(program, prepared, work=work.allocation)


def viewed(x: Tensor) -> tuple[Tensor, View]:
    """x [batch, tokens, heads, head_dim], or an aligned copy; and its description."""
    x, strides = readable(x)
    if x.data_ptr() % 16 or (strides[0] | strides[1] | strides[2]) % 8:
        x, strides = readable(x.clone(memory_format=torch.contiguous_format))
    return x, View._make((*x.shape, *strides, FLOAT_CODES[x.dtype]))


def even_parts(count: int, most: int) -> list[slice]:
    """As few slices of range(count) as keep each to `most`, and at least to one."""
    parts = blocks_of(count, max(1, most))
    return [slice(i * count // parts, (i + 1) * count // parts) for i in range(parts)]
