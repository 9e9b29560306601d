"""SVDQuant W4A4: its quantizer, its product, and the layer by each route."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from archkiln.reference import int8

GROUP = 64
GELU_SHIFT = 0.171875  # unsigned layers follow a GELU, whose minimum this lifts to zero


def pack(codes: Tensor) -> Tensor:
    """Two codes a byte, the even one in the low nibble."""
    nibbles = codes.to(torch.int8) & 0xF
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous()


def unpack(packed: Tensor, unsigned: bool = False) -> Tensor:
    signed = packed.view(torch.int8)
    codes = torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(1)
    return codes & 0xF if unsigned else codes


def smoothed(x: Tensor, smooth: Tensor, shift: float = 0.0) -> Tensor:
    """A factor of about zero marks a dead channel."""
    factors = smooth.float().flatten()
    return (x.float() + shift) * torch.where(factors.abs() <= 1e-10, 0.0, 1 / factors)


def quantize_groups(z: Tensor, dtype: torch.dtype, unsigned: bool = False) -> tuple[Tensor, Tensor]:
    """Packed codes [M, K / 2] and scales [K / 64, M]. Codes are rounded for the stored scale."""
    lowest, highest = (0, 15) if unsigned else (-7, 7)
    groups = z.float().reshape(len(z), z.shape[1] // GROUP, GROUP)
    scales = (groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / highest).to(dtype)
    steps = torch.where(scales > 0, groups / scales, 0.0).nan_to_num(0)
    return pack(steps.round().clamp(lowest, highest).flatten(1)), scales[..., 0].T.contiguous()


def dequantize_groups(packed: Tensor, scales: Tensor, unsigned: bool = False) -> Tensor:
    """In fp64, where it is exact."""
    return unpack(packed, unsigned) * scales.T.double().repeat_interleave(GROUP, 1)


def quantize(
    x: Tensor, smooth: Tensor, lora_down: Tensor, rows: int, unsigned: bool, lora_x: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    codes, scales = quantize_groups(smoothed(x, smooth), x.dtype, unsigned)
    lora_act = ((x if lora_x is None else lora_x).double() @ lora_down.double()).float()
    extra = rows - len(x)
    return pad(codes, (0, 0, 0, extra)), pad(scales, (0, extra)), pad(lora_act, (0, 0, 0, extra))


def product(
    act: Tensor,
    wgt: Tensor,
    ascales: Tensor,
    wscales: Tensor,
    lora_act: Tensor,
    lora_up: Tensor,
    bias: Tensor | None = None,
    unsigned: bool = False,
) -> Tensor:
    """In fp64."""
    main = dequantize_groups(act, ascales, unsigned) @ dequantize_groups(wgt, wscales).T
    return _finished(main, lora_act, lora_up, bias)


def layer(
    x: Tensor,
    wgt: Tensor,
    wscales: Tensor,
    smooth: Tensor,
    lora_down: Tensor,
    lora_up: Tensor,
    bias: Tensor | None = None,
    unsigned: bool = False,
    route: str = "w4a4",
) -> Tensor:
    """In fp64. The route "exact" leaves the activations unquantized: the others' yardstick."""
    z, weight = smoothed(x, smooth, GELU_SHIFT * unsigned), dequantize_groups(wgt, wscales)
    if route == "int8":
        group_size = 64 if x.shape[1] % 256 else 256
        main = int8.product(*int8.quantize(z, group_size), *int8.quantize(weight, group_size))
    elif route == "w4a4":
        dtype = torch.float32 if x.dtype is torch.float32 else torch.bfloat16
        main = dequantize_groups(*quantize_groups(z, dtype, unsigned), unsigned) @ weight.T
    elif route == "w4a16":
        main = _rounded(z, x.dtype) @ weight.T
    else:
        main = z.double() @ weight.T
    return _finished(main, x.double() @ lora_down.double(), lora_up, bias)


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """In fp64, with the precision of `dtype` and no limit to the range."""
    fractions, exponents = values.double().frexp()
    return fractions.to(dtype).double() * exponents.double().exp2()


def _finished(main: Tensor, lora_act: Tensor, lora_up: Tensor, bias: Tensor | None) -> Tensor:
    out = main + lora_act.double() @ lora_up.double().T
    return out if bias is None else out + bias.flatten()
