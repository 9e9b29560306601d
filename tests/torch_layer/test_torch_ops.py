"""Every public op under torch's own machinery."""

import subprocess
import sys

import pytest
import torch

import archkiln as ak
from archkiln.checks import norm as norm_checks
from archkiln.checks import svdquant as svdquant_checks
from archkiln.checks.int8 import layer
from support.machines import Machine, open_machine


def calls(machine, m):
    """Each op's name, and the arguments of its public function."""
    x, codes = machine.randn(m, 256), machine.codes(m, 256)
    scales = torch.rand(m, 1, device=machine.device)
    svdquant = svdquant_checks.weights(machine, 24, 256, 16)
    fused = (
        None,
        True,
        64,
        "rms_norm",
        machine.randn(256),
        1e-5,
        machine.randn(m, 24),
        machine.randn(24),
    )
    heads, freqs = x.view(m, 8, 32), norm_checks.freqs(machine, m, 1, rot_dim=32)
    return {
        "adaln": (x, machine.randn(256), machine.randn(m, 256)),
        "rms_adaln": (x, machine.randn(1, 256), machine.randn(256), 1e-5),
        "apply_rope1": (heads, freqs),
        "rms_rope_split_half": (heads[:, :6], heads[:, 6:], freqs, machine.randn(32)),
        "quantize_int8_rowwise": (x,),
        "quantize_int8_convrot": (x, 64),
        "dequantize_int8_simple": (codes, scales),
        "dequantize_int8_convrot": (codes, scales, 16, torch.float16),
        "int8_linear": (x, *layer(machine, 24, 256).values(), *fused),
        "quantize_svdquant_w4a4": (x, svdquant["smooth"], svdquant["lora_down"], 4),
        "scaled_mm_svdquant_w4a4": svdquant_checks.product_inputs(machine, m, 256, 24, 16),
        "svdquant_linear": (x, *svdquant.values()),
    }


OPS = list(calls(Machine("cpu", "cpu"), 1))
# The RoPE functions share their torch ops.
TORCH_NAMES = {"apply_rope1": "rope1", "rms_rope_split_half": "rope"}


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "gfx1201"])
def kernels(request):
    torch.compiler.reset()
    with open_machine(request.param) as opened:
        yield opened


class Spy(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen = (op, args)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", OPS)
def test_opcheck(kernels, name):
    arguments = calls(kernels, 5)[name]
    with Spy() as spy:
        getattr(ak, name)(*arguments)
    assert spy.seen[0] is getattr(torch.ops.archkiln, TORCH_NAMES.get(name, name)).default
    assert set(torch.library.opcheck(*spy.seen).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPS)
def test_compile_whole_at_two_sizes(kernels, name):
    function = getattr(ak, name)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for m in (70, 9, 1):
        arguments = calls(kernels, m)[name]
        with kernels.launches() as eager_kernels:
            expected = function(*arguments)
        with kernels.launches() as compiled_kernels:
            torch.testing.assert_close(compiled(*arguments), expected, rtol=0, atol=0)
        assert compiled_kernels == eager_kernels != set()


def rope_on_a_projection(name, x, freqs, scale):
    qkv = x * 2
    q, k, _ = qkv.split([4, 2, 2], 1)
    results = getattr(ak, name)(*norm_checks.rope_arguments(name, q, k, freqs, scale, None))
    return qkv, results


def rope_inputs(machine, m):
    return machine.randn(m, 8, 32), norm_checks.freqs(machine, m, 1, rot_dim=32), machine.randn(32)


@pytest.mark.parametrize("name", ["apply_rope1_", "rms_rope_split_half_"])
def test_opcheck_in_place(kernels, name):
    x, freqs, scale = rope_inputs(kernels, 5)
    with Spy() as spy:
        getattr(ak, name)(*norm_checks.rope_arguments(name, x, x + 1, freqs, scale, None))
    assert set(torch.library.opcheck(*spy.seen).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", norm_checks.ROPES)
def test_every_rope_compiles_on_views(kernels, name):
    backend = "inductor" if name == "rms_rope_split_half_" else "aot_eager"
    compiled = torch.compile(rope_on_a_projection, fullgraph=True, backend=backend)
    for m in (5, 9):
        inputs = rope_inputs(kernels, m)
        expected = rope_on_a_projection(name, *inputs)
        torch.testing.assert_close(compiled(name, *inputs), expected, rtol=0, atol=0)


def test_inductor_leaves_the_choice_of_kernel_to_the_call(kernels):
    first = ak.nn.SVDQuantLinear.from_packed(**svdquant_checks.weights(kernels, 64, 64, 16))
    model = torch.nn.Sequential(first, ak.nn.Int8Linear.from_packed(**layer(kernels, 32, 64)))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for m in (70, 2, 1):
        x = kernels.randn(m, 64)
        with kernels.launches() as ran:
            out = compiled(x)
        assert any("decode" in name for name in ran) == (m <= 2)
        assert torch.equal(out, model(x))


def test_the_first_use_can_be_inside_a_compiled_function():
    code = """
import torch, archkiln as ak
run = torch.compile(lambda x: ak.quantize_int8_rowwise(x)[1], fullgraph=True, backend="eager")
assert run(torch.full((1, 8), 127.0)).item() == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", OPS)
def test_meta_tensors_give_shapes(name):
    arguments = calls(Machine("cpu", "cpu"), 3)[name]
    on_meta = getattr(ak, name)(*(a.to("meta") if torch.is_tensor(a) else a for a in arguments))
    torch.testing.assert_close(on_meta, getattr(ak, name)(*arguments), check_device=False)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_is_refused_rather_than_wrong(kernels, compiled):
    x, weights = kernels.randn(3, 64).requires_grad_(), layer(kernels, 8, 64)
    function = (
        torch.compile(ak.int8_linear, fullgraph=True, backend="aot_eager")
        if compiled
        else ak.int8_linear
    )
    out = function(x, **weights)
    assert torch.equal(out, ak.int8_linear(x.detach(), **weights))
    with pytest.raises(NotImplementedError, match="int8_linear is for inference"):
        out.sum().backward()


def test_no_result_is_a_cached_buffer(kernels):
    for name, arguments in calls(kernels, 3).items():
        first, second = (
            torch.utils._pytree.tree_leaves(getattr(ak, name)(*arguments)) for _ in range(2)
        )
        assert not {t.data_ptr() for t in first} & {t.data_ptr() for t in second}
