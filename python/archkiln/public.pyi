"""The names that load on first use. Type checkers and `archkiln.__getattr__` both read this."""

from archkiln.ops.adaln import adaln as adaln
from archkiln.ops.adaln import rms_adaln as rms_adaln
from archkiln.ops.int8_attention import PrequantizedInt8Attention as PrequantizedInt8Attention
from archkiln.ops.int8_attention import int8_attention as int8_attention
from archkiln.ops.int8_attention import (
    int8_attention_from_prequantized as int8_attention_from_prequantized,
)
from archkiln.ops.int8_attention import (
    int8_attention_is_available as int8_attention_is_available,
)
from archkiln.ops.int8_attention import prequantize_int8_attention as prequantize_int8_attention
from archkiln.ops.int8_attention_varlen import int8_attention_varlen as int8_attention_varlen
from archkiln.ops.int8_linear import int8_linear as int8_linear
from archkiln.ops.quantize_int8 import dequantize_int8_convrot as dequantize_int8_convrot
from archkiln.ops.quantize_int8 import dequantize_int8_simple as dequantize_int8_simple
from archkiln.ops.quantize_int8 import quantize_int8_convrot as quantize_int8_convrot
from archkiln.ops.quantize_int8 import quantize_int8_rowwise as quantize_int8_rowwise
from archkiln.ops.rope import apply_rope as apply_rope
from archkiln.ops.rope import apply_rope1 as apply_rope1
from archkiln.ops.rope import apply_rope1_ as apply_rope1_
from archkiln.ops.rope import apply_rope_ as apply_rope_
from archkiln.ops.rope import apply_rope_split_half as apply_rope_split_half
from archkiln.ops.rope import apply_rope_split_half1 as apply_rope_split_half1
from archkiln.ops.rope import apply_rope_split_half1_ as apply_rope_split_half1_
from archkiln.ops.rope import apply_rope_split_half_ as apply_rope_split_half_
from archkiln.ops.rope import rms_rope as rms_rope
from archkiln.ops.rope import rms_rope1 as rms_rope1
from archkiln.ops.rope import rms_rope1_ as rms_rope1_
from archkiln.ops.rope import rms_rope_ as rms_rope_
from archkiln.ops.rope import rms_rope_split_half as rms_rope_split_half
from archkiln.ops.rope import rms_rope_split_half1 as rms_rope_split_half1
from archkiln.ops.rope import rms_rope_split_half1_ as rms_rope_split_half1_
from archkiln.ops.rope import rms_rope_split_half_ as rms_rope_split_half_
from archkiln.ops.sol_attention import sol_attn as sol_attn
from archkiln.ops.sol_attention import sol_attn_is_available as sol_attn_is_available
from archkiln.ops.sol_chunked import sol_attn_chunked as sol_attn_chunked
from archkiln.ops.svdquant import quantize_svdquant_w4a4 as quantize_svdquant_w4a4
from archkiln.ops.svdquant import scaled_mm_svdquant_w4a4 as scaled_mm_svdquant_w4a4
from archkiln.ops.svdquant_linear import svdquant_linear as svdquant_linear
from archkiln.ops.w4a16_linear import gemv_awq_w4a16 as gemv_awq_w4a16
from archkiln.ops.w4a16_linear import w4a16_linear as w4a16_linear
from archkiln.runtime.support import supports as supports
