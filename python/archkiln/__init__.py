"""Quantized inference kernels for NVIDIA and AMD GPUs, and the compiler that builds them.

Names load on first use, so that importing needs neither torch, the extension nor a GPU.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from archkiln.errors import ArchkilnError, DriverError, ImageError, UnsupportedError

if TYPE_CHECKING:
    from archkiln.ops.int8_attention import PrequantizedInt8Attention as PrequantizedInt8Attention
    from archkiln.ops.int8_attention import int8_attention as int8_attention
    from archkiln.ops.int8_attention import (
        int8_attention_from_prequantized as int8_attention_from_prequantized,
    )
    from archkiln.ops.int8_attention import (
        int8_attention_is_available as int8_attention_is_available,
    )
    from archkiln.ops.int8_attention import prequantize_int8_attention as prequantize_int8_attention
    from archkiln.ops.int8_linear import int8_linear as int8_linear
    from archkiln.ops.quantize_int8 import dequantize_int8_convrot as dequantize_int8_convrot
    from archkiln.ops.quantize_int8 import dequantize_int8_simple as dequantize_int8_simple
    from archkiln.ops.quantize_int8 import quantize_int8_convrot as quantize_int8_convrot
    from archkiln.ops.quantize_int8 import quantize_int8_rowwise as quantize_int8_rowwise
    from archkiln.ops.sol_attention import sol_attn as sol_attn
    from archkiln.ops.sol_attention import sol_attn_is_available as sol_attn_is_available
    from archkiln.ops.sol_chunked import sol_attn_chunked as sol_attn_chunked
    from archkiln.ops.svdquant import quantize_svdquant_w4a4 as quantize_svdquant_w4a4
    from archkiln.ops.svdquant import scaled_mm_svdquant_w4a4 as scaled_mm_svdquant_w4a4
    from archkiln.ops.svdquant_linear import svdquant_linear as svdquant_linear
    from archkiln.ops.w4a16_linear import gemv_awq_w4a16 as gemv_awq_w4a16
    from archkiln.ops.w4a16_linear import w4a16_linear as w4a16_linear
    from archkiln.runtime.support import supports as supports

__all__ = ["ArchkilnError", "DriverError", "ImageError", "UnsupportedError"]

_SUBMODULES = ("checkpoints", "emulator", "integrations", "launch", "nn", "ops", "reference")
_HOMES = {
    "supports": "runtime.support",
    "int8_attention": "ops.int8_attention",
    "int8_attention_is_available": "ops.int8_attention",
    "prequantize_int8_attention": "ops.int8_attention",
    "int8_attention_from_prequantized": "ops.int8_attention",
    "PrequantizedInt8Attention": "ops.int8_attention",
    "quantize_svdquant_w4a4": "ops.svdquant",
    "scaled_mm_svdquant_w4a4": "ops.svdquant",
    "svdquant_linear": "ops.svdquant_linear",
    "sol_attn": "ops.sol_attention",
    "sol_attn_chunked": "ops.sol_chunked",
    "sol_attn_is_available": "ops.sol_attention",
    "gemv_awq_w4a16": "ops.w4a16_linear",
    "w4a16_linear": "ops.w4a16_linear",
    "int8_linear": "ops.int8_linear",
    "quantize_int8_rowwise": "ops.quantize_int8",
    "quantize_int8_convrot": "ops.quantize_int8",
    "dequantize_int8_simple": "ops.quantize_int8",
    "dequantize_int8_convrot": "ops.quantize_int8",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES and name not in _SUBMODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        message = f"archkiln.{name} needs torch: install it, or archkiln's [torch] extra"
        raise ModuleNotFoundError(message, name="torch") from None
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})
