"""RoPE, alone or after an RMSNorm, by comfy-kitchen's names.

`freqs_cis` is real, [..., D / 2, 2, 2], and broadcasts against the leading axes. Its matrix i turns
channels (2i, 2i + 1), or (i, i + D / 2) in the `split_half` forms. A `1` form takes one tensor, and
a trailing underscore works in place.
"""

from torch import Tensor

from archkiln.ops.rope_call import rotate_one, rotate_one_in_place, rotate_two, rotate_two_in_place

Pair = tuple[Tensor, Tensor]


def _weights(first: Tensor, second: Tensor | None = None) -> Pair:
    """The ops take None to mean no norm, which is not what a caller of these names asked for."""
    if first is None:
        raise TypeError("rms_rope: the norm's scale should be a tensor, but is None")
    return first, first if second is None else second


def apply_rope(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Pair:
    """Interleaved RoPE, of queries and keys."""
    return rotate_two(xq, xk, freqs_cis, None, None, 0.0, 0, False)


def apply_rope_(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Pair:
    """apply_rope, in place."""
    rotate_two_in_place(xq, xk, freqs_cis, None, None, 0.0, 0, False)
    return xq, xk


def apply_rope1(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Interleaved RoPE, of one tensor."""
    return rotate_one(x, freqs_cis, None, 0.0, 0, False)


def apply_rope1_(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """apply_rope1, in place."""
    rotate_one_in_place(x, freqs_cis, None, 0.0, 0, False)
    return x


def apply_rope_split_half(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Pair:
    """Split-half RoPE, of queries and keys."""
    return rotate_two(xq, xk, freqs_cis, None, None, 0.0, 0, True)


def apply_rope_split_half_(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Pair:
    """apply_rope_split_half, in place."""
    rotate_two_in_place(xq, xk, freqs_cis, None, None, 0.0, 0, True)
    return xq, xk


def apply_rope_split_half1(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Split-half RoPE, of one tensor."""
    return rotate_one(x, freqs_cis, None, 0.0, 0, True)


def apply_rope_split_half1_(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """apply_rope_split_half1, in place."""
    rotate_one_in_place(x, freqs_cis, None, 0.0, 0, True)
    return x


def rms_rope(
    q: Tensor, k: Tensor, freqs_cis: Tensor, q_scale: Tensor, k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
) -> Pair:  # fmt: skip
    """RMSNorm times a weight, then interleaved RoPE, of queries and keys."""
    return rotate_two(q, k, freqs_cis, *_weights(q_scale, k_scale), epsilon, 0, False)


def rms_rope_(
    q: Tensor, k: Tensor, freqs_cis: Tensor, q_scale: Tensor, k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
) -> Pair:  # fmt: skip
    """rms_rope, in place."""
    rotate_two_in_place(q, k, freqs_cis, *_weights(q_scale, k_scale), epsilon, 0, False)
    return q, k


def rms_rope1(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> Tensor:
    """RMSNorm times a weight, then interleaved RoPE, of one tensor."""
    return rotate_one(x, freqs_cis, _weights(scale)[0], epsilon, 0, False)


def rms_rope1_(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> Tensor:
    """rms_rope1, in place."""
    rotate_one_in_place(x, freqs_cis, _weights(scale)[0], epsilon, 0, False)
    return x


def rms_rope_split_half(
    q: Tensor, k: Tensor, freqs_cis: Tensor, q_scale: Tensor, k_scale: Tensor | None = None,
    epsilon: float = 1e-6, rot_dim: int = 0,
) -> Pair:  # fmt: skip
    """RMSNorm times a weight, then split-half RoPE, of queries and keys.

    Only the first `rot_dim` channels turn, as pairs (i, i + rot_dim / 2); 0 means all.
    """
    return rotate_two(q, k, freqs_cis, *_weights(q_scale, k_scale), epsilon, rot_dim, True)


def rms_rope_split_half_(
    q: Tensor, k: Tensor, freqs_cis: Tensor, q_scale: Tensor, k_scale: Tensor | None = None,
    epsilon: float = 1e-6, rot_dim: int = 0,
) -> Pair:  # fmt: skip
    """rms_rope_split_half, in place."""
    rotate_two_in_place(q, k, freqs_cis, *_weights(q_scale, k_scale), epsilon, rot_dim, True)
    return q, k


def rms_rope_split_half1(
    x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6
) -> Tensor:
    """RMSNorm times a weight, then split-half RoPE, of one tensor."""
    return rotate_one(x, freqs_cis, _weights(scale)[0], epsilon, 0, True)


def rms_rope_split_half1_(
    x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6
) -> Tensor:
    """rms_rope_split_half1, in place."""
    rotate_one_in_place(x, freqs_cis, _weights(scale)[0], epsilon, 0, True)
    return x
