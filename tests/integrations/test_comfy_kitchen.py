"""The backend inside the real comfy-kitchen, against its eager backend."""

import dataclasses
import os

import comfy_kitchen as ck
import pytest
import torch
from comfy_kitchen import tensor as layouts
from comfy_kitchen.tensor import QuantizedTensor
from torch.nn.functional import linear

import archkiln as ak
from archkiln.checks.attention import error
from archkiln.emulator.driver import StandInHip
from archkiln.integrations import comfy
from archkiln.integrations.comfy.selection import selection
from archkiln.runtime.driver import DeviceInfo
from archkiln.runtime.module import module_of
from integrations.comfy_calls import (
    CALLS,
    FALLING_THROUGH,
    codes,
    has,
    int8_layer,
    needs,
    svdquant_layer,
)
from support.machines import Machine, open_machine

DIRECT_CUDA = "COMFY_KITCHEN_SVDQUANT_DIRECT_CUDA"


@pytest.fixture(autouse=True)
def enabled():
    comfy.enable()
    yield
    comfy.disable()


def chosen(op, arguments):
    return ck.registry.get_capable_backend(op, arguments)


def tensors(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def copied(arguments):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}


def test_every_registered_op_has_a_call_here():
    ours = set(ck.list_backends()[comfy.NAME]["capabilities"])
    assert ours ^ set(filter(has, CALLS)) <= {"int8_linear_modulated"}  # HIP keeps its own
    assert ours <= set(ck.list_backends()["eager"]["capabilities"])


@pytest.mark.parametrize("op", list(filter(has, CALLS)))
def test_the_registry_gives_us_the_call_and_we_agree_with_eager(kernels, op):
    make, tolerance = CALLS[op]
    arguments = make(kernels)
    theirs = copied(arguments)
    expected = ck.registry.get_implementation(op, "eager")(**theirs)
    with kernels.launches() as names:
        found = ck.registry.get_implementation(op, kwargs=arguments)(**arguments)
    assert names
    for ours, wanted in zip(tensors(found), tensors(expected), strict=True):
        assert (ours.shape, ours.dtype) == (wanted.shape, wanted.dtype)
        assert error(codes(op, ours), codes(op, wanted)) <= tolerance
    for name, value in arguments.items():  # which were written, and which were not
        assert not torch.is_tensor(value) or error(value + 1, theirs[name] + 1) <= tolerance


@pytest.mark.parametrize("op", [op for op in CALLS if hasattr(torch.ops.comfy_kitchen, op)])
def test_results_match_comfy_kitchens_fakes(kernels, op):
    arguments = CALLS[op][0](kernels)
    if op == "int8_linear":
        arguments["output_dtype_code"] = ck.DTYPE_TO_CODE[arguments.pop("out_dtype")]
    operator = getattr(torch.ops.comfy_kitchen, op).default
    given = {argument.name for argument in operator._schema.arguments} & set(arguments)
    arguments = {name: arguments[name] for name in given}

    def on_meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    def layouts_of(result):
        return [x is None or (x.dtype, x.shape, x.stride()) for x in tensors(result)]

    fake = operator(**{n: on_meta(x) if torch.is_tensor(x) else x for n, x in arguments.items()})
    with kernels.launches() as names:
        assert layouts_of(operator(**arguments)) == layouts_of(fake)
    assert names


@pytest.mark.parametrize("case", list(filter(has, FALLING_THROUGH)))
def test_what_we_refuse_falls_through(kernels, case):
    op, change, reason = FALLING_THROUGH[case]
    arguments = CALLS[op][0](kernels)
    arguments |= change(kernels, arguments)
    verdict = ck.registry.validate_backend_for_call(comfy.NAME, op, arguments)
    assert reason in verdict.failure_reason
    assert chosen(op, arguments) != comfy.NAME
    ck.registry.get_implementation(op, "eager")(**arguments)  # so the call is a legal one


def against_eager(kernels, call, tolerance):
    with ck.use_backend("eager"), kernels.launches() as names:
        expected = call()
    assert not names
    with kernels.launches() as names:
        found = call()
    assert names
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert error(found, expected) <= tolerance
    return found


@pytest.mark.parametrize("convrot", [False, True])
def test_int8_tensors(kernels, convrot):
    floats, x, bias = kernels.randn(48, 256), kernels.randn(2, 3, 256), kernels.randn(48)
    with kernels.launches() as names:
        weight = QuantizedTensor.from_float(
            floats, "TensorWiseINT8Layout", per_channel=True, convrot=convrot, stochastic_rounding=7
        )
    assert names
    assert error(against_eager(kernels, weight.dequantize, 0.004), floats) < 0.02
    against_eager(kernels, lambda: linear(x, weight, bias), 0.015)
    against_eager(kernels, lambda: torch.addmm(bias, x[0], weight.t()), 0.015)

    if has("int8_linear_rms_modulated"):
        row, norm = kernels.randn(1, 1, 256), kernels.randn(256)
        fused = layouts.TensorWiseINT8Layout.fused_rms_modulated
        against_eager(kernels, lambda: fused(x, weight, bias, norm, 1e-6, row), 0.015)


@pytest.mark.parametrize("unsigned", [False, True])
def test_svdquant_tensors_natural_and_tile_packed(kernels, unsigned):
    layer, x, bias = svdquant_layer(kernels), kernels.randn(1, 5, 128), kernels.randn(256)
    natural = layouts.TensorCoreSVDQuantW4A4Layout.Params(
        scale=layer["wscales"], orig_dtype=x.dtype, orig_shape=(256, 128), act_unsigned=unsigned,
        proj_down=layer["lora_down"], proj_up=layer["lora_up"], smooth_factor=layer["smooth"],
    )  # fmt: skip
    tiled = dataclasses.replace(
        natural,
        scale=natural.scale.view(2, 2, 128).transpose(0, 1).contiguous(),
        proj_up=natural.proj_up.view(2, 128, -1).transpose(1, 2).contiguous(),
    )
    tiles = layer["wgt"].view(2, 32, 4, 2, 32).permute(0, 3, 1, 2, 4).reshape(2, 2, 32, 128)

    def run(data, params):
        weight = QuantizedTensor(data, "TensorCoreSVDQuantW4A4Layout", params)
        return against_eager(kernels, lambda: linear(x, weight, bias), 0.04)

    assert torch.equal(run(tiles, tiled), run(layer["wgt"], natural))


def test_awq_tensors(kernels):
    layer = CALLS["gemv_awq_w4a16"][0](kernels)
    params = layouts.TensorCoreAWQW4A16Layout.Params(
        scale=layer["wscales"], zeros=layer["wzeros"], group_size=64, orig_dtype=torch.bfloat16,
        orig_shape=(32, 128),
    )  # fmt: skip
    weight = QuantizedTensor(layer["qweight"], "TensorCoreAWQW4A16Layout", params)
    against_eager(kernels, lambda: linear(layer["x"], weight, layer["bias"]), 0.01)


def test_comfy_kitchens_defaults_hold(kernels):
    layer = int8_layer(kernels)
    run = ck.registry.get_implementation("int8_linear", comfy.NAME)
    assert run(layer["x"].half(), layer["weight"], layer["weight_scale"]).dtype == torch.bfloat16


def test_compile(kernels):
    layer = int8_layer(kernels)
    operands = (layer["x"], layer["weight"], layer["weight_scale"])

    def through_the_operator(*operands):
        return torch.ops.comfy_kitchen.int8_linear(*operands, None, 2)

    whole = torch.compile(through_the_operator, fullgraph=True, backend="aot_eager")
    for function in (whole, torch.compile(ck.int8_linear, backend="eager")):
        with kernels.launches() as names:
            found = function(*operands)
        assert names
        assert torch.equal(found, ak.int8_linear(*operands))


def test_cpu_tensors_and_gradients_are_not_ours():
    layer = int8_layer(Machine("cpu", "cpu"))
    assert chosen("int8_linear", layer) == "eager"
    with open_machine("gfx1201"):
        layer["x"].requires_grad_()
        assert chosen("int8_linear", layer) == comfy.NAME
        with torch.enable_grad():
            assert chosen("int8_linear", layer) == "eager"


@pytest.mark.parametrize("op", [op for op in CALLS if op.endswith("_")])
def test_an_in_place_op_refuses_a_tensor_that_requires_grad(kernels, op):
    arguments = CALLS[op][0](kernels)
    before = copied(arguments)
    for name in [name for name, value in arguments.items() if torch.is_tensor(value)]:
        with torch.enable_grad(), pytest.raises(RuntimeError, match="inference-only"):
            getattr(ck, op)(**arguments | {name: arguments[name].clone().requires_grad_() * 1})
    torch.testing.assert_close(arguments, before, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_weight_on_another_device_is_not_ours(gpu):
    layer = int8_layer(gpu)
    layer["weight"] = layer["weight"].cpu()
    verdict = ck.registry.validate_backend_for_call(comfy.NAME, "int8_linear", layer)
    assert verdict.failed_param == "weight"


def test_an_unserved_device_falls_through_with_a_warning():
    unserved = StandInHip([DeviceInfo("Radeon VII", "gfx906", 30)], None)
    with open_machine("gfx1201") as machine:
        layer = int8_layer(machine)
        assert chosen("int8_linear", layer) == comfy.NAME
        with module_of().using(unserved, for_host=True):
            with pytest.warns(UserWarning, match="no code for gfx906"):
                assert ck.int8_linear(**layer).isfinite().all()
            assert not ck.int8_attention_is_available(torch.device("cpu"))
            assert not has("sol_attn_chunked") or not ck.sol_attn_is_available(torch.device("cpu"))
        assert not machine.emulator.launches


def test_enabling_twice_and_disabling_twice(kernels):
    layer = int8_layer(kernels)
    comfy.disable()
    before = (tuple(selection().priority), dict(vars(ck)), dict(os.environ))
    for _ in range(2):
        comfy.enable()
        assert tuple(selection().priority) == (comfy.NAME, *before[0])
        assert vars(ck).keys() == before[1].keys()
        assert (chosen("int8_linear", layer), os.environ[DIRECT_CUDA]) == (comfy.NAME, "0")
    for _ in range(2):
        comfy.disable()
        assert (tuple(selection().priority), vars(ck), os.environ) == before
        assert chosen("int8_linear", layer) != comfy.NAME
    with pytest.raises(ck.BackendNotFoundError), ck.use_backend(comfy.NAME):
        pass


def test_the_users_own_choice_of_direct_cuda_stays(monkeypatch):
    comfy.disable()
    monkeypatch.setenv(DIRECT_CUDA, "1")
    comfy.enable()
    assert os.environ[DIRECT_CUDA] == "1"
    comfy.disable()
    assert os.environ[DIRECT_CUDA] == "1"


def test_dense_attention_which_bypasses_the_registry(kernels):
    q, k, v = kernels.randn(3, 1, 2, 20, 64)
    options = {"scale": 0.2, "attn_mask": kernels.randn(20, 20)}
    expected = ak.int8_attention(q, k, v, **options)
    assert ck.int8_attention_is_available(q.device)
    assert torch.equal(ck.int8_attention(q, k, v, **options), expected)
    quantized = ck.prequantize_int8_attention(q, k, v, **options)
    assert torch.equal(ck.int8_attention_from_prequantized(quantized), expected)


@needs("sol_attn_chunked")
def test_chunked_sol_attention_which_bypasses_the_registry(kernels):
    chunks, rope = kernels.randn(70, 3 * 64).split(64), kernels.randn(70, 8, 2, 2).float()
    rest = (70, 1, rope, list(kernels.randn(2, 64)))
    assert ck.sol_attn_is_available(rope.device, *[64] * has("head_dim"))
    found = ck.sol_attn_chunked(iter(chunks), *rest, tau=1.3)
    assert all(map(torch.equal, found, ak.sol_attn_chunked(chunks, *rest, tau=1.3)))


def test_the_bypasses_obey_the_registrys_switches(monkeypatch):
    comfy.disable()
    monkeypatch.setattr(comfy.bypasses, "_originals", {})
    for name in ("sol_attn_chunked", "int8_attention"):
        monkeypatch.setattr(ck, name, lambda *arguments, **options: "theirs", raising=False)
    comfy.enable()
    q = torch.randn(1, 1, 4, 64)
    chunked = (None, 70, 1, q, [q[0, 0, 0]] * 2)
    assert ck.int8_attention(q, q, q) == "theirs"
    with open_machine("gfx1201"):
        assert ck.sol_attn_chunked(*chunked, key_order_from=64) == "theirs"
        assert ck.sol_attn_chunked(*chunked, *[None] * 14, 64) == "theirs"
        with ck.use_backend("eager"):
            assert ck.int8_attention(q, q, q) == "theirs"
        with ck.use_backend(comfy.NAME):
            assert torch.is_tensor(ck.int8_attention(q, q, q))
        ck.disable_backend(comfy.NAME)
        assert ck.int8_attention(q, q, q) == "theirs"
    comfy.disable()
