"""Each layer where an nn.Linear stood."""

import copy
import json
from pathlib import Path

import accelerate
import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn

import archkiln as ak
from archkiln.checks import w4a16
from support.checkpoints import error, marker

Int8, SVDQuant, W4A16 = ak.nn.Int8Linear, ak.nn.SVDQuantLinear, ak.nn.W4A16Linear
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def having(layer, **attributes):
    vars(layer).update(attributes)
    return layer


def reordered(linear):
    plain = W4A16.from_float(linear, 64, False)
    g_idx = torch.randperm(128) // 64
    return W4A16(plain.qweight, plain.wscales, plain.wzeros, plain.bias, 64, g_idx)


def split(linear):
    halves = [nn.Linear(64, 24).to(linear.weight) for _ in range(2)]
    return ak.nn.SplitLinear(map(W4A16.from_float, halves))


MAKERS = {
    "int8": Int8.from_float,
    "convrot": lambda linear: Int8.from_float(linear, True, 64),
    "full precision": lambda linear: having(Int8.from_float(linear, True, 16), full_precision=True),
    "svdquant": lambda linear: SVDQuant.from_float(linear, 8),
    "unsigned": lambda linear: SVDQuant.from_float(linear, 8, act_unsigned=True),
    "routed": lambda linear: having(SVDQuant.from_float(linear, 8), preferred_route="w4a4"),
    "w4a16": W4A16.from_float,
    "g_idx": reordered,
    "split": split,
}
FUSED = ["convrot", "svdquant", "w4a16", "g_idx", "split"]
KINDS = [*FUSED, "full precision"]  # whose last bits are torch's, and change with the shape


def made(kind, dtype=torch.bfloat16, device="cpu"):
    return MAKERS[kind](nn.Linear(128, 24, dtype=dtype)).to(device)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "family", [("int8", "convrot", "full precision"), ("svdquant", "unsigned", "routed")]
)
def test_a_state_dict_carries_the_settings_through_safetensors(family, assign):
    x = torch.randn(5, 128).bfloat16()
    for source in (nn.Sequential(made(kind)) for kind in family):
        state = load(save(source.state_dict()))
        for target in (nn.Sequential(made(kind)) for kind in family):
            before = target(x)
            assert torch.equal(torch.func.functional_call(target, state, x), source(x))
            assert torch.equal(target(x), before)
            target.load_state_dict(state, assign=assign)
            assert torch.equal(target(x), source(x))
            assert repr(target) == repr(source)
            assert vars(target[0]).get("preferred_route") == vars(source[0]).get("preferred_route")


@pytest.mark.parametrize("kind", MAKERS)
def test_state_dicts_without_settings_still_load(kind):
    """Commit 5ba1fb8 wrote this file, with what its layers gave for x."""
    stored = load_file(Path(__file__).with_name("state_dicts_5ba1fb8.safetensors"))
    x, expected = stored["x"], stored[f"out.{kind}"]
    model = nn.ModuleDict({kind: made(kind)})
    model.load_state_dict({key: t for key, t in stored.items() if key.startswith(f"{kind}.")})
    torch.testing.assert_close(model[kind](x), expected)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("int8", {"weight": torch.randn(24, 128)}, "weight should be codes"),
        ("w4a16", {"qweight": torch.randn(24, 64)}, "qweight should be codes"),
        ("g_idx", {"qweight": torch.randn(24, 64)}, "qweight should be codes"),
        ("int8", {"comfy_quant": marker(format="nvfp4")}, "int8_tensorwise, but is nvfp4"),
        ("int8", {"comfy_quant": marker(format="int8_tensorwise", turn=1)}, "setting 'turn'"),
        ("int8", {"comfy_quant": marker(format="int8_tensorwise", convrot="no")}, "be bool"),
        ("int8", {"comfy_quant": marker(format="int8_tensorwise", convrot=True)}, "groups of 256"),
        ("int8", {"comfy_quant": torch.full((10**5,), ord("["), dtype=torch.uint8)}, "short JSON"),
        ("int8", {"comfy_quant": torch.zeros(2, 2)}, "short JSON"),
        ("routed", {"comfy_quant": marker(format="svdquant_w4a4", preferred_route="a")}, "one of"),
    ],
)
def test_a_bad_state_dict_is_refused_and_changes_nothing(kind, changes, message):
    layer = made(kind)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((ValueError, ak.UnsupportedError), match=message):
        layer.load_state_dict(made(kind).state_dict() | changes, strict=False)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_settings_wait_for_tensors_that_fit():
    layer = made("int8")
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(Int8.from_float(nn.Linear(64, 8), True, 64).state_dict())
    assert json.loads(bytes(layer.comfy_quant.tolist())) == {"format": "int8_tensorwise"}


def test_take_rows_keeps_the_route_and_the_loras():
    layer, x = made("routed"), torch.randn(5, 128).bfloat16()
    expected = layer(x)[:, :8]
    layer.add_lora(torch.randn(4, 128), torch.randn(24, 4))
    part = layer.take_rows(slice(8))
    part.remove_lora()
    assert part.preferred_route == "w4a4"
    assert torch.equal(part(x), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_float_input_gives_its_own_type_or_autocasts(device, kind, dtype):
    layer, x = made(kind, dtype, device), torch.randn(2, 3, 128, device=device).bfloat16()
    exact = layer(x.float())
    for given in FLOATS:
        out = layer(x.to(given))
        assert out.dtype is given
        assert error(out, exact) < (0.2 if kind == "svdquant" else 0.01)  # it has several routes
        for wanted in FLOATS[1:]:
            with torch.autocast(device, wanted):
                out = layer(x.to(given))
            assert out.dtype is wanted
            assert torch.equal(out, layer(x.to(given).to(wanted)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_layer_follows_autocast_too(device, kind):
    torch.compiler.reset()
    layer, x = made(kind, torch.float16, device), torch.randn(3, 128, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for enabled in (False, True):
        with torch.autocast(device, torch.bfloat16, enabled):
            torch.testing.assert_close(compiled(x), layer(x), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["convrot", "full precision", "svdquant", "w4a16", "g_idx"])
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_float32_inputs_keep_their_range(anywhere, kind, dtype):
    layer = made(kind, dtype, anywhere.device)
    layer.bias = None
    x = anywhere.randn(1, 128, dtype=torch.float32)
    sizes = torch.tensor([[2.0**17], [2.0**60], [2.0**-24], [1]], device=anywhere.device)
    *rows, zero = layer(torch.cat([x * sizes, 0 * x]))
    assert not zero.any()
    assert error(rows[-1], x @ layer.dequantize()[0].T) < 0.15
    for row, size in zip(rows, sizes, strict=True):
        assert error(row / size, rows[-1]) < 1e-4


@pytest.mark.parametrize("kind", ["convrot", "full precision", "svdquant", "w4a16", "g_idx"])
def test_a_float16_layer_keeps_the_range_of_bfloat16_inputs(anywhere, kind):
    layer, x = made(kind, torch.float16, anywhere.device), anywhere.randn(3, 128)
    layer.bias = None
    assert error(layer(x * 2.0**20) / 2.0**20, layer(x)) < 1e-4


def test_a_float16_layer_keeps_its_precision_on_float32_inputs(anywhere):
    layer = made("g_idx", torch.float16, anywhere.device)
    for size in (1, 1e5):
        x = size * anywhere.randn(3, 128, dtype=torch.float32)
        exact = nn.functional.linear(x.double(), *(t.double() for t in layer.dequantize()))
        assert error(layer(x), exact) < w4a16.TOLERANCE[torch.float16]


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_runs_after_a_cast_to_float32(kind):
    layer, x = made(kind, torch.float16), torch.randn(3, 128)
    expected = layer(x)
    assert torch.equal(layer.float()(x), expected)


@pytest.mark.parametrize("kind", FUSED)
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_shapes_and_the_keyword_of_linear(device, kind, dtype):
    layer, x = made(kind, torch.float16, device), torch.randn(6, 128, device=device).to(dtype)
    expected = layer(x)
    for same in (layer(input=x), layer(x=x), layer(x.T.contiguous().T)):
        torch.testing.assert_close(same, expected)
    assert torch.equal(layer(x.view(1, 2, 3, 128)), expected.view(1, 2, 3, 24))
    assert torch.equal(layer(x[0]), layer(x[:1])[0])
    assert layer(x[:0].view(2, 0, 128)).shape == (2, 0, 24)


@pytest.mark.filterwarnings("ignore:.*(performance drop|batching rule)")
@pytest.mark.parametrize("kind", FUSED)
def test_vmap(device, kind):
    layer, x = made(kind, device=device), torch.randn(2, 3, 128, device=device).bfloat16()
    torch.testing.assert_close(torch.vmap(layer)(x), torch.stack([layer(part) for part in x]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("kind", KINDS)
def test_what_a_layer_cannot_take_is_named(kind):
    layer, x = made(kind), torch.randn(3, 128).bfloat16()
    refused = [
        (x.double(), "float64"),
        (x.long(), "int64"),
        (x.to_sparse(), "sparse_coo; pass x.to_dense"),
        (torch.nested.nested_tensor([x, x[:1]]), "nested"),
        (torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged), "nested"),
        (x.tolist(), "should be a tensor, but is list"),
    ]
    for given, message in refused:
        with pytest.raises((ak.UnsupportedError, TypeError), match=message):
            layer(given)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("buffers", [False, True])
def test_offloading(tmp_path, kind, buffers):
    model, x = nn.Sequential(made(kind)), torch.randn(3, 128).bfloat16()
    expected = model(x)
    forms = [
        accelerate.cpu_offload(copy.deepcopy(model), "cpu", buffers),
        accelerate.disk_offload(copy.deepcopy(model), tmp_path, "cpu", buffers),
    ]
    for form in forms:
        assert torch.equal(form(x), expected)


def addresses(layer):
    return [tensor.data_ptr() for tensor in (*layer.parameters(), *layer.buffers())]


def in_order(device="cpu"):
    plain = made("w4a16", device=device)
    zeros, g_idx = torch.zeros_like(plain.wscales), torch.arange(128) // 64
    return W4A16(plain.qweight, plain.wscales, zeros, plain.bias, 64, g_idx)


def pairs(device):
    """A layer, and another whose weights it will be given."""
    yield from ((made(kind, device=device), made(kind, device=device)) for kind in KINDS)
    yield in_order(device), made("g_idx", device=device)
    yield made("g_idx", device=device), in_order(device)


def test_loading_keeps_every_address():
    x = torch.randn(3, 128).bfloat16()
    for layer, other in pairs("cpu"):
        held, before = [t.data for t in (*layer.parameters(), *layer.buffers())], addresses(layer)
        for key, tensor in other.state_dict().items():  # as shards would bring them
            layer.load_state_dict({key: tensor}, strict=False)
            assert addresses(layer) == before
        assert torch.equal(layer(x), other(x))
        assert all(map(torch.equal, held, (*other.parameters(), *other.buffers())))


@pytest.mark.gpu
def test_a_captured_graph_follows_a_load(gpu):
    x = gpu.randn(3, 128)
    for layer, other in pairs("cuda"):
        layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(x)
        layer.load_state_dict(other.state_dict())
        graph.replay()
        assert torch.equal(out, other(x))


def test_assigning_another_layers_parameters_leaves_it_alone():
    source, x = in_order(), torch.randn(3, 128).bfloat16()
    expected, state = source(x), source.state_dict()
    state["qweight"] = natural = nn.Parameter(state["qweight"], requires_grad=False)
    (layer := made("g_idx")).load_state_dict(state, assign=True)
    assert natural.shape == (24, 64)
    assert torch.equal(layer(x), expected)
