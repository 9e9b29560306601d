"""The int8 linear layer as a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from archkiln.nn.quantized_linear import QuantizedLinear, accepted
from archkiln.ops.int8_linear import int8_linear
from archkiln.ops.quantize_int8 import (
    dequantize_int8_convrot,
    dequantize_int8_simple,
    quantize_int8_convrot,
    quantize_int8_rowwise,
)
from archkiln.ops.tensors import check_vector, mismatch


class Int8Linear(QuantizedLinear):
    """int8 weights with fp32 scales. Casting the module changes the type of the bias alone.

    With `full_precision` set, each call dequantizes the weights and leaves the input in float.
    """

    weight_scale: Tensor
    full_precision = False

    _format = "int8_tensorwise"
    _settings: ClassVar = {
        "convrot": ("convrot", False),
        "convrot_groupsize": ("convrot_groupsize", 256),
        "full_precision": ("full_precision_matrix_mult", False),
    }

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        convrot: bool = False,
        convrot_groupsize: int = 256,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if weight.dim() != 2 or weight.dtype is not torch.int8:
            raise mismatch(name, "weight", "int8 [N, K]", weight)
        self.out_features, self.in_features = weight.shape
        self._check_settings(convrot=convrot, convrot_groupsize=convrot_groupsize)
        scales = 1 if weight_scale.numel() == 1 else self.out_features
        check_vector(name, "weight_scale", weight_scale, scales, weight.device)
        if bias is not None:
            check_vector(name, "bias", bias, self.out_features, weight.device)
        self.convrot, self.convrot_groupsize = convrot, convrot_groupsize
        self.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
        self.register_buffer("weight_scale", weight_scale.detach().float())
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)

    @classmethod
    def from_packed(
        cls,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        convrot: bool = False,
        convrot_groupsize: int = 256,
    ) -> Int8Linear:
        """From a checkpoint's tensors, which the module shares."""
        return cls(weight, weight_scale, bias, convrot, convrot_groupsize)

    @classmethod
    def from_float(
        cls, linear: nn.Linear, convrot: bool = False, convrot_groupsize: int = 256
    ) -> Int8Linear:
        """Quantizes on the layer's device, and leaves the layer as it was."""
        weight = linear.weight.detach()
        codes, scales = (
            quantize_int8_convrot(weight, convrot_groupsize)
            if convrot
            else quantize_int8_rowwise(weight)
        )
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(codes, scales, bias, convrot, convrot_groupsize)

    def forward(
        self, x: Tensor | None = None, *, input: Tensor | None = None, **options: Any
    ) -> Tensor:
        """`options` go to int8_linear: out_dtype, input_act, residual and so on."""
        x = accepted(self, input if x is None else x)
        if self.full_precision:
            if options:
                raise TypeError(f"a full_precision Int8Linear takes no {next(iter(options))}")
            weight, bias = self.dequantize(x.dtype)
            return nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype))
        buffers: dict[str, Any] = self._buffers  # Module.__getattr__ is slow
        return int8_linear(
            x,
            self.weight,
            buffers["weight_scale"],
            self.bias,
            convrot=self.convrot,
            convrot_groupsize=self.convrot_groupsize,
            **options,
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor | None]:
        """The weight [N, K] and the bias of the float layer that this one stands for."""
        codes, scales = self.weight, self.weight_scale.reshape(-1, 1)
        if self.convrot:
            return dequantize_int8_convrot(codes, scales, self.convrot_groupsize, dtype), self.bias
        return dequantize_int8_simple(codes, scales, dtype), self.bias

    def take_rows(self, rows: slice | Tensor) -> Int8Linear:
        """A layer with copies of these output channels."""
        scales = self.weight_scale.reshape(-1, 1).expand(self.out_features, 1)[rows].clone()
        bias = None if self.bias is None else self.bias[rows].clone()
        part = Int8Linear(
            self.weight[rows].clone(), scales, bias, self.convrot, self.convrot_groupsize
        )
        part.full_precision = self.full_precision
        return part

    def extra_repr(self) -> str:
        rotation = f", convrot_groupsize={self.convrot_groupsize}" if self.convrot else ""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        precision = ", full_precision=True" if self.full_precision else ""
        return f"{sizes}, bias={self.bias is not None}{rotation}{precision}"

    def _check_settings(self, **settings: Any) -> None:
        size = settings["convrot_groupsize"]
        if settings["convrot"] and (size < 1 or self.in_features % size):
            expected = f"whole groups of {size} wide"
            raise mismatch(type(self).__name__, "weight", expected, f"{self.in_features} wide")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Int8Linear:
        # .half() and .to(dtype) pass over integers, so the scales travel as their bits.
        dtype = self.weight_scale.dtype
        self.weight_scale = self.weight_scale.view(torch.int32 if dtype is torch.float32 else dtype)
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self.weight_scale = self.weight_scale.view(dtype)
        return self
