"""The SVDQuant layer as a module."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from archkiln.errors import UnsupportedError
from archkiln.nn.quantized_linear import QuantizedLinear, accepted
from archkiln.nn.svdquant_fit import fit
from archkiln.ops.svdquant import check_input_side, check_weights, natural_layout
from archkiln.ops.svdquant_linear import route_code, route_taken, svdquant_linear
from archkiln.ops.tensors import check_matrix, check_vector, mismatch
from archkiln.reference.svdquant import GELU_SHIFT, GROUP, dequantize_groups, smoothed
from archkiln.runtime.module import module_of

_NAME = "SVDQuantLinear"


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().contiguous(), requires_grad=False)


class SVDQuantLinear(QuantizedLinear):
    """int4 weights beside a float low-rank branch. The keys are comfy-kitchen's natural ones.

    Set `preferred_route` to "w4a4", "int8" or "w4a16" to give every batch size the same numerics.
    """

    _format = "svdquant_w4a4"
    _settings: ClassVar = {
        "act_unsigned": ("act_unsigned", False),
        "preferred_route": ("preferred_route", "fastest"),
    }

    def __init__(
        self,
        wgt: Tensor,
        wscales: Tensor,
        smooth: Tensor,
        lora_down: Tensor,
        lora_up: Tensor,
        bias: Tensor | None = None,
        act_unsigned: bool = False,
    ) -> None:
        super().__init__()
        wgt, wscales, lora_up = natural_layout(wgt, wscales, lora_up)
        if wgt.dim() != 2 or 2 * wgt.shape[1] % GROUP:
            raise mismatch(_NAME, "wgt", f"int8 [N, K / 2], with K a multiple of {GROUP}", wgt)
        self.in_features = k = 2 * wgt.shape[1]
        rank = check_input_side(_NAME, smooth, lora_down, k, wgt.device)
        self.out_features = check_weights(_NAME, wgt, wscales, lora_up, k, rank, wgt.device)
        if bias is not None:
            check_vector(_NAME, "bias", bias, self.out_features, wgt.device)
        self.weight, self.weight_scale = _frozen(wgt), _frozen(wscales)
        self.weight_smooth_factor = _frozen(smooth)
        self.weight_proj_down, self.weight_proj_up = _frozen(lora_down), _frozen(lora_up)
        self.bias = None if bias is None else _frozen(bias)
        self.act_unsigned, self.preferred_route = act_unsigned, "fastest"
        self.lora_ranks: dict[str, int] = {}  # in the order of their columns, after the layer's own

    @classmethod
    def from_packed(
        cls,
        wgt: Tensor,
        wscales: Tensor,
        smooth: Tensor,
        lora_down: Tensor,
        lora_up: Tensor,
        bias: Tensor | None = None,
        act_unsigned: bool = False,
    ) -> SVDQuantLinear:
        """From tensors in the natural or the tile-packed layout."""
        return cls(wgt, wscales, smooth, lora_down, lora_up, bias, act_unsigned)

    @classmethod
    @torch.no_grad()
    def from_float(
        cls,
        linear: nn.Linear,
        rank: int = 32,
        calibration: Tensor | Iterable[Tensor] | None = None,
        alpha: float = 0.5,
        act_unsigned: bool = False,
    ) -> SVDQuantLinear:
        """`calibration` is sample inputs, whole or in batches. Without it nothing is smoothed."""
        with torch.autocast(linear.weight.device.type, enabled=False):
            return cls(**fit(linear.weight, linear.bias, rank, calibration, alpha, act_unsigned))

    @property
    def rank(self) -> int:
        return self.weight_proj_down.shape[1]

    def route(self, rows: int, dtype: torch.dtype | None = None) -> str:
        """Which route this many tokens take on the layer's device: "w4a4", "int8" or "w4a16".

        `dtype` is their type, by default that of the scales.
        """
        return route_taken(
            self.weight, rows, self.preferred_route, dtype or self.weight_scale.dtype
        )

    def add_lora(self, down: Tensor, up: Tensor, scale: float = 1.0, name: str = "default") -> None:
        """Add scale * up @ down to the weights by widening the rank. down is [r, K], up [N, r]."""
        if name in self.lora_ranks:
            raise ValueError(
                f"{_NAME} already has a LoRA called {name!r}; remove it or rename this one"
            )
        rank = len(down) if down.dim() else 0
        check_matrix(_NAME, "down", down, (rank, self.in_features), down.device)
        check_matrix(_NAME, "up", up, (self.out_features, rank), up.device)
        if reason := module_of().manifest.objection(
            "svdquant_linear", None, {"rank": self.rank + rank}
        ):
            raise UnsupportedError(f"{_NAME} cannot take this LoRA: {reason}")
        own_down, own_up = self.weight_proj_down, self.weight_proj_up
        self._set_factors(
            [own_down, down.T.to(own_down)], [own_up, (up.float() * scale).to(own_up)]
        )
        self.lora_ranks[name] = rank

    def remove_lora(self, name: str = "default") -> None:
        """The layer is then exactly what it would have been without it."""
        names = list(self.lora_ranks)
        if name not in names:
            raise ValueError(f"{_NAME} has no LoRA called {name!r}; it has {names}")
        start = self.rank - sum(self.lora_ranks[later] for later in names[names.index(name) :])
        end = start + self.lora_ranks[name]
        down, up = self.weight_proj_down, self.weight_proj_up
        self._set_factors([down[:, :start], down[:, end:]], [up[:, :start], up[:, end:]])
        del self.lora_ranks[name]

    def forward(self, x: Tensor | None = None, *, input: Tensor | None = None) -> Tensor:
        return svdquant_linear(
            accepted(self, input if x is None else x),
            self.weight,
            self.weight_scale,
            self.weight_smooth_factor,
            self.weight_proj_down,
            self.weight_proj_up,
            self.bias,
            self.act_unsigned,
            self.preferred_route,
        )

    def dequantize(self) -> tuple[Tensor, Tensor | None]:
        """The weight [N, K] in fp32 and the bias of the float layer that this one stands for."""
        codes = dequantize_groups(self.weight, self.weight_scale)
        main = smoothed(codes, self.weight_smooth_factor)
        bias: Tensor | None = self.bias
        if self.act_unsigned:
            bias = GELU_SHIFT * main.sum(1) + (0 if bias is None else bias.flatten())
        return main.addmm_(self.weight_proj_up.float(), self.weight_proj_down.float().T), bias

    def take_rows(self, rows: slice | Tensor) -> SVDQuantLinear:
        """A layer with copies of these output channels, and of the input side."""
        part = SVDQuantLinear(
            self.weight[rows].clone(),
            self.weight_scale[:, rows].clone(),
            self.weight_smooth_factor.clone(),
            self.weight_proj_down.clone(),
            self.weight_proj_up[rows].clone(),
            None if self.bias is None else self.bias[rows].clone(),
            self.act_unsigned,
        )
        part.preferred_route, part.lora_ranks = self.preferred_route, dict(self.lora_ranks)
        return part

    def extra_repr(self) -> str:
        sizes = (
            f"in_features={self.in_features}, out_features={self.out_features}, rank={self.rank}"
        )
        return f"{sizes}, bias={self.bias is not None}, act_unsigned={self.act_unsigned}"

    def _check_settings(self, **settings: Any) -> None:
        route_code(settings["preferred_route"])

    def _set_factors(self, downs: list[Tensor], ups: list[Tensor]) -> None:
        down, up = _frozen(torch.cat(downs, 1)), _frozen(torch.cat(ups, 1))
        self.weight_proj_down, self.weight_proj_up = down, up
