"""The timings of the integrations in docs/benchmarks.md. It needs a GPU, and is not a test."""

import argparse
from functools import cache, partial

import torch
from torch.nn.functional import linear, scaled_dot_product_attention

import archkiln as ak
from archkiln.bench.timers import abba, device_microseconds, host_microseconds
from archkiln.integrations.attention import is_faster

LENGTHS = (1536, 2304, 3072, 4096, 8192, 16384)
# Heads, KV heads, head size and mask; then the queries or the keys, if they are not the length.
VARIANTS = [
    *((heads, heads, 128, "none") for heads in (24, 8, 4, 1)),
    *((heads, heads, 64, "none") for heads in (24, 8)),
    *((16, 16, head_dim, "none") for head_dim in (256, 40, 80, 96, 160)),
    *((32, 8, head_dim, "causal") for head_dim in (128, 64)),
    (8, 2, 128, "causal"),
    (16, 8, 256, "causal"),
    *((24, 24, head_dim, mask) for mask in ("keys", "scores") for head_dim in (128, 64)),
    (24, 24, 128, "none", 1024, None),
    (24, 24, 128, "none", 2048, None),
    (24, 24, 128, "none", None, 2048),
    (24, 24, 128, "none", None, 512),
]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def stream_timer(call, count=4):
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    call()
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def attention_calls(length, heads, kv_heads, head_dim, masking, queries=None, keys=None):
    """Both from [B, L, H, D] to [B, L, H, D], as in a model."""
    q = randn(1, queries or length, heads, head_dim).transpose(1, 2)
    k, v = randn(2, 1, keys or length, kv_heads, head_dim).transpose(2, 3)
    options = {"is_causal": masking == "causal", "attn_mask": None}
    if masking in ("keys", "scores"):
        mask = torch.ones(1, 1, length if masking == "scores" else 1, length, device="cuda").bool()
        options["attn_mask"] = mask.tril() if masking == "scores" else mask.triu(9)
    sdpa = partial(scaled_dot_product_attention, enable_gqa=heads != kv_heads)

    def whole(function):
        return function(q, k, v, **options).transpose(1, 2).contiguous()

    calls = {
        "ours": partial(whole, partial(ak.int8_attention, token_major=True)),
        "sdpa": partial(whole, sdpa),
    }
    return calls, is_faster(q, k, options["attn_mask"], options["is_causal"])


def attention():
    print("SDPA's time over ours, with * where the default takes ours", LENGTHS)
    for variant in VARIANTS:
        cells = []
        for length in LENGTHS:
            calls, taken = attention_calls(length, *variant)
            times = abba({name: partial(stream_timer, call) for name, call in calls.items()}, 3)
            cells.append(f"{times['sdpa'] / times['ours']:.2f}{'*' * taken}")
        print(variant, *cells, sep=" | ")


@cache
def registry_calls():
    import comfy_kitchen as ck
    from comfy_kitchen import tensor as layouts

    def codes(*shape):
        return torch.randint(-128, 128, shape, dtype=torch.int8, device="cuda")

    x, bias, row = randn(4608, 3072), randn(9216), randn(1, 3072)
    int8 = layouts.QuantizedTensor.from_float(
        randn(9216, 3072), "TensorWiseINT8Layout", per_channel=True, convrot=True
    )
    plain = (int8._qdata, int8._params.scale, bias, x.dtype, True)
    nibbles, scales = codes(9216, 1536), randn(48, 9216) / 64
    params = layouts.TensorCoreSVDQuantW4A4Layout.Params(
        scale=scales, orig_dtype=x.dtype, orig_shape=(9216, 3072), proj_down=randn(3072, 32),
        proj_up=randn(9216, 32), smooth_factor=torch.ones_like(row[0]),
    )  # fmt: skip
    svdquant = layouts.QuantizedTensor(nibbles, "TensorCoreSVDQuantW4A4Layout", params)
    qkv, freqs = randn(3, 1, 24, 4608, 128), randn(1, 1, 4608, 64, 2, 2, dtype=torch.float32)
    return {
        "F.linear, INT8 ConvRot": lambda: linear(x, int8, bias),
        "int8_linear, 1 token": lambda: ck.int8_linear(row, *plain),
        "int8_linear_modulated": lambda: ck.int8_linear_modulated(x, row, *plain),
        "int8_linear_rms_modulated": lambda: ck.int8_linear_rms_modulated(
            x, row[0], 1e-6, row, *plain
        ),
        "dequantize, INT8 ConvRot": int8.dequantize,
        "F.linear, SVDQuant": lambda: linear(x, svdquant, bias),
        "gemv_awq_w4a16, 1 token": lambda: ck.gemv_awq_w4a16(row, nibbles, scales, scales),
        "gemv_awq_w4a16, 512 tokens": lambda: ck.gemv_awq_w4a16(x[:512], nibbles, scales, scales),
        "adaln": lambda: ck.adaln(x, row, row),
        "apply_rope": lambda: ck.apply_rope(qkv[0], qkv[1], freqs),
        "int8_attention": lambda: ck.int8_attention(*qkv),
    }


def registry():
    print("µs on the device without and with archkiln, and then on the host")
    for name, call in registry_calls().items():
        device, host = [], []
        for switch in (ak.integrations.comfy.disable, ak.integrations.comfy.enable):
            switch()
            device.append(device_microseconds({name: [call]}, rounds=2)[name])
            host.append(
                host_microseconds({name: call}, rounds=1)[name] if device[0] < 300 else None
            )
        print(name, *(f"{time:.1f}" if time else "" for time in device + host), sep=" | ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["attention", "registry"])
    with torch.no_grad():
        {"attention": attention, "registry": registry}[parser.parse_args().table]()
