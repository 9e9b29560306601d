"""The W4A16 linear layer as a module."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from archkiln.nn.quantized_linear import QuantizedLinear, accepted
from archkiln.nn.rounding import InputStatistics, round_groups
from archkiln.ops.tensors import check_vector, float_code, mismatch
from archkiln.ops.w4a16_linear import check_supported, check_weights, w4a16_linear
from archkiln.reference import w4a16 as reference

_NAME = "W4A16Linear"


def input_dtype(*wanted: torch.dtype) -> torch.dtype:
    """The first of these that the kernels take, or else bfloat16."""
    return next((dtype for dtype in wanted if dtype.itemsize == 2), torch.bfloat16)


def added_zeros(zero_points: Tensor, scales: Tensor) -> Tensor:
    """`wzeros` for weights of (code - zero point) * scale."""
    return ((8 - zero_points.float()) * scales).to(scales.dtype)


class W4A16Linear(QuantizedLinear):
    """4-bit weights with a scale, and optionally a zero, for each group of columns.

    The kernels read the natural layout, so only a layer with `g_idx` is repacked: its columns are
    sorted by group, and `qweight` shows that by having the shape [N, groups, bytes of a group].
    The scales and zeros follow a cast to a 16-bit type, and keep theirs in any other cast.
    The result has the input's type.
    """

    wscales: Tensor
    wzeros: Tensor | None
    g_idx: Tensor | None
    input_order: Tensor | None  # where each sorted column came from

    _codes = "qweight"
    _in_order = False  # whether sorting moved no column

    def __init__(
        self,
        qweight: Tensor,
        wscales: Tensor,
        wzeros: Tensor | None,
        bias: Tensor | None = None,
        group_size: int = 64,
        g_idx: Tensor | None = None,
    ) -> None:
        super().__init__()
        k = 2 * qweight.shape[-1] if qweight.dim() else 0
        n = check_weights(_NAME, k, qweight, wscales, wzeros, group_size)
        check_supported(_NAME, wscales.dtype, n=n, k=k, group_size=group_size)
        if bias is not None:
            check_vector(_NAME, "bias", bias, n, qweight.device)
        self.in_features, self.out_features, self.group_size = k, n, group_size
        self.qweight = nn.Parameter(qweight.contiguous().view(torch.int8), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
        self.register_buffer("wscales", wscales.detach().contiguous())
        self.register_buffer("wzeros", None if wzeros is None else wzeros.detach().contiguous())
        self.register_buffer("g_idx", None if g_idx is None else self._checked(g_idx))
        # Not yet a buffer: accelerate's offloading fails on a non-persistent one that is None.
        self.input_order = None
        self._sort_columns()

    @classmethod
    def from_packed(
        cls,
        qweight: Tensor,
        wscales: Tensor,
        wzeros: Tensor | None,
        bias: Tensor | None = None,
        group_size: int = 64,
        g_idx: Tensor | None = None,
    ) -> W4A16Linear:
        """From a checkpoint's tensors, which the module shares unless it must reorder them.

        `wzeros` is None for a symmetric layer. `g_idx` gives the group of each column.
        """
        return cls(qweight, wscales, wzeros, bias, group_size, g_idx)

    @classmethod
    @torch.no_grad()
    def from_float(
        cls,
        linear: nn.Linear,
        group_size: int = 64,
        symmetric: bool = True,
        dtype: torch.dtype | None = None,
        calibration: Tensor | Iterable[Tensor] | None = None,
    ) -> W4A16Linear:
        """Quantizes on the layer's device, and leaves the layer as it was.

        `dtype` is the type of the inputs to come: by default the layer's, or bfloat16 for float32.
        `calibration` is sample inputs, whole or in batches, whose products the codes then fit.
        """
        weight, op = linear.weight.detach(), f"{_NAME}.from_float"
        dtype = dtype or input_dtype(weight.dtype)
        check_supported(_NAME, dtype, k=weight.shape[1], group_size=group_size)
        width = reference.group_width(group_size, weight.shape[1])
        with (
            torch.autocast(weight.device.type, enabled=False)
            if not weight.is_meta
            else nullcontext()
        ):
            gram = None if calibration is None else InputStatistics(op, weight, calibration).gram
            codes, scales, points = round_groups(weight, width, dtype, symmetric, gram)
        zeros = None if symmetric else added_zeros(points, scales)
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(reference.pack(codes), scales, zeros, bias, group_size)

    @property
    def weight(self) -> Tensor:
        """For models that ask a layer's weight for its device, or whether it is int8."""
        return self.qweight

    def forward(self, x: Tensor | None = None, *, input: Tensor | None = None) -> Tensor:
        x = accepted(self, input if x is None else x)
        # Module.__getattr__ takes longer than all the rest of this method.
        buffers: dict[str, Any] = self._buffers
        qweight: Tensor = self.qweight
        scales, zeros, order = buffers["wscales"], buffers["wzeros"], None
        if buffers["g_idx"] is not None:
            qweight, order = self._sorted_operands(qweight)
        product = w4a16_linear if x.dtype is scales.dtype else _mixed_product
        return product(x, qweight, scales, zeros, self.bias, self.group_size, order)

    def dequantize(self) -> tuple[Tensor, Tensor | None]:
        """The weight [N, K] in fp32 and the bias of the float layer that this one stands for."""
        scales, zeros = self.wscales, self.wzeros
        if self.g_idx is not None:
            scales, zeros = scales[self.g_idx], None if zeros is None else zeros[self.g_idx]
        return reference.dequantize(
            self._natural_qweight(), scales, zeros, torch.float32
        ), self.bias

    def take_rows(self, rows: slice | Tensor) -> W4A16Linear:
        """A layer with copies of these output channels."""
        zeros = None if self.wzeros is None else self.wzeros[:, rows].clone()
        bias = None if self.bias is None else self.bias[rows].clone()
        qweight, scales = self._natural_qweight()[rows].clone(), self.wscales[:, rows].clone()
        return W4A16Linear(qweight, scales, zeros, bias, self.group_size, self.g_idx)

    def __setattr__(self, name: str, value: Any) -> None:
        # accelerate hooks a layer once it has offloaded it, and refuses to put state_dict()'s
        # natural tensor in the place of one with another shape.
        if name == "_hf_hook" and self.qweight.is_meta:
            self.qweight.data = self.qweight.data.flatten(1)
        super().__setattr__(name, value)

    def _sorted_operands(self, qweight: Tensor) -> tuple[Tensor, Tensor | None]:
        if qweight.dim() == 2:
            # An offloader has put in the natural tensor, without load_state_dict.
            return _sorted_by_group(qweight, cast(Tensor, self.g_idx))
        # A graph must also serve the weights that are loaded later, whatever their order.
        skip = self._in_order and not (
            torch.compiler.is_compiling()
            or (qweight.is_cuda and torch.cuda.is_current_stream_capturing())
        )
        return qweight.flatten(1), None if skip else self.input_order

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, group_size={self.group_size}, "
            f"symmetric={self.wzeros is None}, g_idx={self.g_idx is not None}"
        )

    def _checked(self, g_idx: Tensor) -> Tensor:
        k, groups = self.in_features, len(self.wscales)
        if g_idx.shape != (k,) or g_idx.dtype not in (torch.int32, torch.int64):
            raise mismatch(_NAME, "g_idx", f"int32 or int64 [{k}]", g_idx)
        even = torch.arange(k, device=g_idx.device) // (k // groups)
        if not g_idx.is_meta and not bool((g_idx.sort().values == even).all()):
            raise ValueError(
                f"{_NAME}: g_idx should name each group from 0 to {groups - 1} for exactly "
                f"{k // groups} columns, but does not"
            )
        return g_idx.to(self.qweight.device, torch.int32, copy=True)

    def _sort_columns(self, storage: Tensor | None = None) -> None:
        """With `storage`, the codes go there and their order stays where it is."""
        if self.g_idx is None or self.g_idx.is_meta:
            return
        self._in_order = bool((self.g_idx.diff() >= 0).all())
        qweight, order = _sorted_by_group(self.qweight.data, self.g_idx)
        shape = (self.out_features, len(self.wscales), self.in_features // len(self.wscales) // 2)
        if storage is None:
            # A new parameter, since the old one may also be another layer's.
            codes = self.qweight.data if self._in_order else qweight
            self.qweight = nn.Parameter(codes.reshape(shape), requires_grad=False)
        else:
            self.qweight.data = storage.view(shape).copy_(qweight.view(shape))
        if storage is not None and self.input_order is not None:
            self.input_order.copy_(order)
        else:
            del self.input_order
            self.register_buffer("input_order", order, persistent=False)

    def _natural_qweight(self) -> Tensor:
        qweight = self.qweight.detach()
        if qweight.dim() == 2 or self._in_order or self.input_order is None:
            return qweight.flatten(1)
        return _take_columns(qweight.flatten(1), self.input_order.argsort().to(qweight.device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> W4A16Linear:
        terms = (self.wscales, self.wzeros)

        def within_16_bits(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            widened = result.itemsize > 2 and any(tensor is term for term in terms)
            return result.to(tensor.dtype) if widened else result

        super()._apply(within_16_bits, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.qweight.dim() == 3:
            destination[f"{prefix}qweight"] = self._natural_qweight()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if self.g_idx is None:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        if f"{prefix}g_idx" in state_dict:
            self._checked(state_dict[f"{prefix}g_idx"])
        # A captured graph holds the addresses of the codes and of their order.
        storage, assign = self.qweight.data, rest[0].get("assign_to_params_buffers")
        self.qweight.data = self._natural_qweight()
        try:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            self._sort_columns(None if assign else storage)


def _mixed_product(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    *rest: Any,
) -> Tensor:
    """w4a16_linear for an x that is not of the scales' type."""
    float_code(_NAME, "x", x.dtype)
    if x.dtype is torch.float32 and scales.dtype is torch.float16:
        return w4a16_linear(x, qweight, scales, zeros, bias, *rest)
    if scales.dtype is not torch.bfloat16:
        scales, zeros = scales.bfloat16(), None if zeros is None else zeros.bfloat16()
    return w4a16_linear(x.bfloat16(), qweight, scales, zeros, bias, *rest).to(x.dtype)


def _sorted_by_group(qweight: Tensor, g_idx: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and where each of their columns came from."""
    order = g_idx.argsort(stable=True).int()
    return _take_columns(qweight, order), order


def _take_columns(qweight: Tensor, columns: Tensor) -> Tensor:
    return reference.pack(reference.unpack(qweight)[:, columns])
