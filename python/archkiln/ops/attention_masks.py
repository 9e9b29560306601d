"""Dense attention's masks: what is accepted, and how the kernels read them."""

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.ops.placement import Placement
from archkiln.ops.tensors import float_code, mismatch

_TYPES = {
    torch.bool: launch.MASK_TYPE_BOOL_MASK,
    torch.float16: launch.MASK_TYPE_FP16_MASK,
    torch.bfloat16: launch.MASK_TYPE_BF16_MASK,
    torch.float32: launch.MASK_TYPE_FP32_MASK,
}
_RUN = 8  # keys that the kernels read at once
NO_MASK = 0, launch.MASK_TYPE_NO_MASK, 0, 0, 0


def check(op: str, mask: Tensor | None, shape: tuple[int, ...], device: torch.device) -> None:
    if mask is None:
        return
    fits = mask.ndim <= 4 and all(
        size == 1 or size == full
        for size, full in zip(mask.shape, shape[4 - mask.ndim :], strict=True)
    )
    if not fits or mask.device != device:
        expected = f"a tensor that broadcasts to {list(shape)} on {device}"
        raise mismatch(op, "attn_mask", expected, mask)
    if mask.dtype is not torch.bool:
        float_code(op, "attn_mask, unless it is bool,", mask.dtype)


def readable(mask: Tensor | None, keys: int) -> Tensor | None:
    """Four axes, with rows of whole, aligned runs. What was broadcast is not copied out."""
    if mask is None or not mask.numel():
        return None
    mask = mask[(None,) * (4 - mask.ndim)]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])]
    outer = zip(mask.shape[:3], mask.stride(), strict=False)
    ragged = keys % _RUN or any(size > 1 and stride % _RUN for size, stride in outer)
    if ragged or mask.data_ptr() % 16 or mask.shape[3] != keys or mask.stride(3) != 1:
        copy = mask.new_zeros((*mask.shape[:3], keys + -keys % _RUN))
        copy[..., :keys] = mask
        return copy
    return mask


def arguments(place: Placement, mask: Tensor | None) -> tuple[int, int, int, int, int]:
    if mask is None:
        return NO_MASK
    batch, head, query = (mask.stride(axis) * (mask.shape[axis] > 1) for axis in range(3))
    return place.address(mask), _TYPES[mask.dtype], batch, head, query
