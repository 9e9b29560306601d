"""Group-wise 4-bit weights against 16-bit activations, in plain torch."""

import torch
from torch import Tensor

WHOLE_ROWS = -1  # as a group size


def group_width(group_size: int, k: int) -> int:
    return k if group_size == WHOLE_ROWS else group_size


def unpack(qweight: Tensor) -> Tensor:
    """uint8 [N, K] from bytes [N, K / 2], the low nibble first."""
    pairs = qweight.view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def pack(codes: Tensor) -> Tensor:
    pairs: Tensor = codes.to(torch.uint8).unflatten(-1, (-1, 2))
    return (pairs[..., 0] | pairs[..., 1] << 4).view(torch.int8)


def quantize(
    weight: Tensor, group_size: int, dtype: torch.dtype, symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Rounds to the nearest of 16 levels a group. Returns qweight, wscales and wzeros."""
    groups = weight.float().unflatten(1, (-1, group_width(group_size, weight.shape[1])))
    zeros = None
    if symmetric:
        scales = (groups.abs().amax(2, keepdim=True) / 7.5).to(dtype)
    else:
        least, most = groups.aminmax(dim=2, keepdim=True)
        scales = ((most - least) / 15).to(dtype)
        zeros = (least + 8 * scales.float()).to(dtype)
        groups = groups - zeros
    codes = (groups / scales).nan_to_num_(0).round_().clamp_(-8, 7).add_(8)
    return (
        pack(codes.flatten(1)),
        scales.squeeze(2).T.contiguous(),
        None if zeros is None else zeros.squeeze(2).T.contiguous(),
    )


def dequantize(
    qweight: Tensor, wscales: Tensor, wzeros: Tensor | None, dtype: torch.dtype = torch.float64
) -> Tensor:
    """[N, K]. The group size follows from the number of scales."""
    groups: Tensor = unpack(qweight).unflatten(1, (len(wscales), -1)).to(dtype).sub_(8)
    groups *= wscales.T.unsqueeze(2)
    if wzeros is not None:
        groups += wzeros.T.unsqueeze(2)
    return groups.flatten(1)


def product(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor | None = None,
    bias: Tensor | None = None,
    input_order: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """x[..., input_order] @ W.T + bias, computed and returned in `dtype`."""
    x = x.contiguous().to(dtype)
    if input_order is not None:
        inside = input_order.clamp(0, x.shape[-1] - 1)
        x = x[..., inside].masked_fill(inside != input_order, torch.nan)
    out = x @ dequantize(qweight.contiguous(), wscales, wzeros, dtype).T
    return out if bias is None else out + bias.flatten().to(dtype)


def row_peaks(x: Tensor) -> Tensor:
    """Each row's largest magnitude, held where it and its reciprocal are normal in fp32."""
    return x.abs().amax(-1, keepdim=True).clamp(2.0**-126, 2.0**126)


def narrowed_product(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor | None,
    bias: Tensor | None,
    input_order: Tensor | None,
) -> Tensor:
    """`product` for an fp32 x, through fp16 rows that are divided by their peaks."""
    peaks = row_peaks(x)
    out = product((x / peaks).half(), qweight, wscales, wzeros, None, input_order, torch.float32)
    out = out.half() * peaks
    return out if bias is None else out + bias.flatten()
