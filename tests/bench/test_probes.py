"""The sweep's calls are legal and complete, which needs no GPU."""

import inspect

import pytest
import torch

import archkiln as ak
from archkiln.bench.probes import PROBES, Source
from archkiln.bench.suites.everything import cases, raw_launches


def test_every_function_that_launches_is_probed():
    functions = {name for name in dir(ak) if name[0].islower() and callable(getattr(ak, name))}
    functions = {
        name for name in functions if ".ops." in inspect.getmodule(getattr(ak, name)).__name__
    }
    assert functions - {probe.function for probe in PROBES} == {
        "int8_attention_is_available", "sol_attn_is_available",
        "prequantize_int8_attention", "int8_attention_from_prequantized",
    }  # fmt: skip


# sol_attn_chunked streams its input, and so has no meta form.
@pytest.mark.parametrize(
    "probe", [p for p in PROBES if "chunked" not in p.function], ids=lambda probe: probe.function
)
def test_each_case_fits_its_function(probe):
    for _, draw in cases(probe, Source(torch.float16, "meta")):
        arguments, options = draw()
        first = torch.utils._pytree.tree_leaves(probe.ours()(*arguments, **options))[0]
        assert first.numel() > 0


def test_recorded_launches_repeat_a_call():
    x = torch.randn(3, 64)
    with ak.emulator.device("gfx1201") as gpu:
        (again,) = raw_launches(lambda: ak.quantize_int8_rowwise(x))
        again()
    assert [launch.name for launch in gpu.launches] == [gpu.launches[0].name] * 2
