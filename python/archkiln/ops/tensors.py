"""Checks and views that the wrappers share. They run on every call, so success is cheap."""

from typing import Any

import torch
from torch import Tensor

import archkiln.launch as launch
from archkiln.errors import UnsupportedError
from archkiln.expressions import DTYPE_CODES

FLOAT_CODES: dict[torch.dtype, int] = {getattr(torch, n): c for n, c in DTYPE_CODES.items()}


def mismatch(op: str, name: str, expected: str, found: Any) -> ValueError:
    if isinstance(found, Tensor):
        found = f"{found.dtype} {list(found.shape)} on {found.device}"
    return ValueError(f"{op}: {name} should be {expected}, but is {found}")


def float_code(op: str, name: str, dtype: torch.dtype) -> int:
    code = FLOAT_CODES.get(dtype)
    if code is None:
        raise UnsupportedError(
            f"{op}: {name} should be float32, float16 or bfloat16, but is {dtype}"
        )
    return code


def axis_codes(axis: str) -> dict[str, int]:
    """The words that an op file gives an axis, with their codes."""
    prefix = f"{axis.upper()}_"
    named = vars(launch).items()
    return {
        name.removeprefix(prefix).lower(): code for name, code in named if name.startswith(prefix)
    }


def axis_code(op: str, name: str, codes: dict[str, int], word: str) -> int:
    if word not in codes:
        raise UnsupportedError(f"{op}: {name} should be one of {', '.join(codes)}, but is {word!r}")
    return codes[word]


def row_shape(op: str, name: str, tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """The leading sizes, and the last."""
    shape = tuple(tensor.shape)
    if not shape:
        raise mismatch(op, name, "a tensor with at least one axis", tensor)
    return shape[:-1], shape[-1]


def check_vector(op: str, name: str, vector: Tensor, length: int, device: torch.device) -> int:
    """Returns the code of its type."""
    if vector.numel() != length or vector.device != device:
        raise mismatch(op, name, f"{length} floats on {device}", vector)
    code = FLOAT_CODES.get(vector.dtype)
    return float_code(op, name, vector.dtype) if code is None else code


def as_rows(tensor: Tensor, rows: int, width: int) -> tuple[Tensor, int]:
    """The tensor, or a copy if one stride cannot reach its rows; and that stride."""
    if tensor.is_contiguous():
        return tensor, width
    matrix = tensor.reshape(rows, width)
    if matrix.stride(1) != 1 or matrix.is_contiguous():
        return matrix.contiguous(), width
    return matrix, matrix.stride(0)


def as_fp32(scales: Tensor) -> Tensor:
    return (scales if scales.dtype is torch.float32 else scales.float()).contiguous()


def packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor, or a copy if it is not contiguous, of this type and aligned to 16 bytes."""
    if tensor.dtype is dtype and tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def aligned_rows(tensor: Tensor, rows: int, width: int) -> tuple[Tensor, int]:
    """As as_rows, with each row on a 16-byte boundary. Rows must be whole 16-byte pieces."""
    tensor, stride = as_rows(tensor, rows, width)
    if (tensor.data_ptr() | stride * tensor.element_size()) % 16:
        return tensor.clone(memory_format=torch.contiguous_format), width
    return tensor, stride


def check_matrix(
    op: str, name: str, tensor: Tensor, shape: tuple[int, int], device: torch.device
) -> int:
    """Returns the code of its float type."""
    if tensor.shape != shape or tensor.device != device:
        raise mismatch(op, name, f"floats {list(shape)} on {device}", tensor)
    code = FLOAT_CODES.get(tensor.dtype)
    return float_code(op, name, tensor.dtype) if code is None else code
