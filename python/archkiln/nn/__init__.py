"""Quantized stand-ins for torch.nn.Linear, and the call that puts them into a model."""

import archkiln.ops  # noqa: F401  Entering it by a submodule can deadlock with another thread.

# isort: split
from archkiln.nn.int8_linear import Int8Linear
from archkiln.nn.quantize_model import QuantizeReport, quantize
from archkiln.nn.quantized_linear import QuantizedLinear
from archkiln.nn.split_linear import SplitLinear
from archkiln.nn.svdquant_linear import SVDQuantLinear
from archkiln.nn.w4a16_linear import W4A16Linear

__all__ = [
    "Int8Linear",
    "QuantizeReport",
    "QuantizedLinear",
    "SVDQuantLinear",
    "SplitLinear",
    "W4A16Linear",
    "quantize",
]
