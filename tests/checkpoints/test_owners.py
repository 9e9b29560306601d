"""We read what each format's own package writes, and it reads what we write."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

import archkiln as ak
from support.checkpoints import chain, error, llama, load, marker, owners_module, quantized, write

N, K = 96, 256
TOKENS = torch.arange(24).view(2, 12)
GPTQ = {"quant_method": "gptq", "bits": 4}


def empty(dtype=torch.float16, bias=True):
    return chain(a=torch.nn.Linear(K, N, bias, "meta", dtype))


def parts(path, name="a"):
    return {k.removeprefix(f"{name}."): t for k, t in load_file(path).items()}


def on_a_grid(group_size, reordered=False, lowest_zero=1):
    """A float layer that 4 bits hold exactly, and its scales and zeros [N, groups] and g_idx."""
    width = K if group_size == -1 else group_size
    scales = 2.0 ** torch.randint(-9, -5, (N, K // width))
    zeros = torch.randint(lowest_zero, 16, scales.shape).float()
    g_idx = (torch.randperm(K) if reordered else torch.arange(K)).int() // width
    linear = torch.nn.Linear(K, N).requires_grad_(False)
    linear.weight.copy_((torch.randint(16, (N, K)) - zeros[:, g_idx]) * scales[:, g_idx])
    return linear.half(), scales, zeros, g_idx


def autogptq(group_size, bits=4):
    kind = owners_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    return kind(bits, group_size, K, N, True)


def assert_holds(model, linear):
    assert torch.equal(model.a.dequantize()[0], linear.weight.float())
    x = torch.randn(3, K).half()
    assert error(model(x), linear(x)) < 1e-3


@pytest.mark.parametrize(("group_size", "reordered"), [(32, False), (128, True), (-1, False)])
def test_autogptq(tmp_path, group_size, reordered):
    linear, *grid = on_a_grid(group_size, reordered)
    (theirs := autogptq(group_size)).pack(linear, *grid)
    write(tmp_path / "gptq_model-4bit.safetensors", {"a": theirs.state_dict()})
    config = {"bits": 4, "group_size": group_size, "desc_act": reordered}
    (tmp_path / "quantize_config.json").write_text(json.dumps(config))
    model = empty()
    assert load(model, tmp_path).quantized == {"a": "gptq"}
    assert_holds(model, linear)
    assert (model.a.g_idx is not None) == reordered

    ak.checkpoints.save(model, path := tmp_path / "ours.safetensors", w4a16_format="gptq")
    torch.testing.assert_close(parts(path), dict(theirs.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_with_zero_points_of_0(tmp_path, version):
    """AutoGPTQ cannot pack them. GPTQModel packs version 2, and subtracts from whole words."""
    linear, scales, zeros, g_idx = on_a_grid(64, True, lowest_zero=0)
    (theirs := autogptq(64)).pack(linear, scales, zeros, g_idx)
    words = (zeros.T.long().reshape(K // 64, -1, 8) << torch.arange(0, 32, 4)).sum(2)
    theirs.qzeros = (words - 0x11111111 * (version == "gptq")).int()
    config = GPTQ | {"checkpoint_format": version}
    load(
        model := empty(),
        write(tmp_path / "a.safetensors", {"a": theirs.state_dict()}, config=config),
    )
    assert_holds(model, linear)
    assert ak.checkpoints.save(model, tmp_path / "ours") == {"a": "gptq"}
    assert "gptq_v2" in (tmp_path / "ours/config.json").read_text()
    load(again := empty(), tmp_path / "ours")
    assert_holds(again, linear)


@pytest.mark.parametrize(
    ("bits", "config", "message"),
    [
        (8, GPTQ, "GPTQ with 8 bits"),
        (3, GPTQ, "GPTQ with 3 bits"),
        (4, None, "two versions .* no quantization_config"),
        (4, GPTQ | {"checkpoint_format": "marlin"}, "GPTQ's 'marlin'"),
    ],
)
def test_gptq_that_we_cannot_read(tmp_path, bits, config, message):
    path = write(tmp_path / "a.safetensors", {"a": autogptq(64, bits).state_dict()}, config=config)
    with pytest.raises(
        ak.checkpoints.CheckpointError, match=f"a.safetensors: layer a: .*{message}"
    ):
        load(empty(), path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("config", [None, {"quant_method": "awq", "version": "GEMM"}])
def test_autoawq(tmp_path, config):
    linear, scales, zeros, _ = on_a_grid(64, lowest_zero=0)
    kind = owners_module("awq.modules.linear.gemm").WQLinear_GEMM
    theirs = kind.from_linear(
        linear, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    path = write(tmp_path / "a.safetensors", {"a": theirs.state_dict()}, config=config)
    model = empty()
    assert load(model, path).quantized == {"a": "awq"}
    assert_holds(model, linear)
    write(path, {"a": theirs.state_dict()}, config={"quant_method": "awq", "version": "gemv"})
    with pytest.raises(ak.checkpoints.CheckpointError, match="AutoAWQ's 'gemv'"):
        load(empty(), path)


def compress(model, folder, **weights):
    """As llm-compressor does it. Returns the model with the weights that the file stands for."""
    from compressed_tensors import ModelCompressor, quantization

    group = {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}
    config = quantization.QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"])
    rounded = copy.deepcopy(model)
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            groups = layer.weight.data.unflatten(1, (layer.weight_scale.shape[1], -1))
            grid = quantization.utils.calculate_qparams(*groups.aminmax(dim=2), scheme.weights)
            layer.weight_scale.data, layer.weight_zero_point.data = grid
            weight = quantization.fake_quantize(layer.weight.data, *grid, scheme.weights)
            rounded.get_submodule(name).weight.data = weight
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="100KB")
    compressor.update_config(folder)
    return rounded


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    "grouping", [{"group_size": 64, "actorder": "weight"}, {"strategy": "channel"}]
)
@torch.no_grad()
def test_compressed_tensors_writes(tmp_path, grouping, symmetric):
    rounded = compress(llama(dtype=torch.float16), tmp_path, symmetric=symmetric, **grouping)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    report = load(model := llama("meta", torch.float16), tmp_path)
    assert list(report.quantized.values()) == ["compressed-tensors"] * 14
    assert error(model(TOKENS).logits, rounded(TOKENS).logits) < 0.003


def test_compressed_tensors_with_8_bits(tmp_path):
    compress(llama(), tmp_path, num_bits=8, group_size=64)
    with pytest.raises(ak.checkpoints.CheckpointError, match="pack-quantized with 8 bits"):
        load(llama("meta"), tmp_path)


@pytest.mark.parametrize("packed_zeros", [True, False])
def test_compressed_tensors_with_a_g_idx(tmp_path, packed_zeros):
    """Its current version no longer writes actorder="group", so this uses its packer alone."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    linear, scales, zeros, g_idx = on_a_grid(64, True, lowest_zero=0)
    codes = (linear.weight / scales[:, g_idx] + zeros[:, g_idx] - 8).to(torch.int8)
    signed = (zeros - 8).to(torch.int8)
    tensors = {
        "weight_packed": pack_to_int32(codes, 4),
        "weight_scale": scales.half(),
        "weight_shape": torch.tensor([N, K]),
        "weight_zero_point": pack_to_int32(signed, 4, packed_dim=0) if packed_zeros else signed,
        "weight_g_idx": g_idx,
        "bias": linear.bias,
    }
    load(model := empty(), write(tmp_path / "a.safetensors", {"a": tensors}))
    assert_holds(model, linear)


@pytest.mark.parametrize("options", [{}, {"symmetric": True, "group_size": 64}, {"group_size": -1}])
@torch.no_grad()
def test_transformers_reads_our_compressed_tensors(tmp_path, options):
    from transformers import AutoModelForCausalLM

    model = quantized(llama(dtype=torch.float16), "w4a16", **options)
    assert set(ak.checkpoints.save(model, tmp_path).values()) == {"compressed-tensors"}
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error(theirs(TOKENS).logits, model(TOKENS).logits) < 0.003


def kitchen_tensor(layout, qdata, **fields):
    from comfy_kitchen import tensor

    params = getattr(tensor, layout).Params(orig_dtype=torch.float16, orig_shape=(N, K), **fields)
    return tensor.QuantizedTensor(qdata, layout, params)


@pytest.mark.parametrize("form", ["marker", "params", "header"])
@pytest.mark.parametrize(
    "options",
    [{}, {"per_channel": True}, {"per_channel": True, "convrot": True, "convrot_groupsize": 64}],
)
def test_comfy_kitchen_int8(tmp_path, options, form):
    from comfy_kitchen.tensor import QuantizedTensor

    theirs = QuantizedTensor.from_float(torch.randn(N, K).half(), "TensorWiseINT8Layout", **options)
    rotation = {key: value for key, value in options.items() if key != "per_channel"}
    settings = {"format": "int8_tensorwise"} | (
        {"params": rotation} if form == "params" else rotation
    )
    tensors, metadata = theirs.state_dict("weight"), None
    if form == "header":
        metadata = {"_quantization_metadata": {"format_version": "1.0", "layers": {"a": settings}}}
    else:
        tensors["comfy_quant"] = marker(**settings)
    path = write(tmp_path / "a.safetensors", {"model.diffusion_model.a": tensors}, metadata)
    load(model := empty(bias=False), path)
    x = torch.randn(5, K).half()
    assert error(model.a.dequantize()[0], theirs.dequantize()) < 1e-3
    assert error(model(x), x @ theirs.dequantize().T) < 0.01

    ak.checkpoints.save(model, path, overwrite=True)
    ours = parts(path)
    assert (
        json.loads(bytes(ours.pop("comfy_quant").tolist()))
        == {"format": "int8_tensorwise"} | rotation
    )
    torch.testing.assert_close(ours, theirs.state_dict("weight"), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", ["w4a16", "svdquant"])
def test_comfy_kitchen_runs_our_4_bit_layers_and_saves_them_back(tmp_path, scheme):
    x, path = torch.randn(64, K).half(), tmp_path / "a.safetensors"
    model = quantized(chain(a=torch.nn.Linear(K, N, False).half()), scheme, x)
    assert ak.checkpoints.save(model, path, w4a16_format="comfyui") == {"a": "comfyui"}
    ours = parts(path)
    settings = json.loads(bytes(ours.pop("comfy_quant").tolist()))
    del settings["format"]
    layout = {"w4a16": "TensorCoreAWQW4A16Layout", "svdquant": "TensorCoreSVDQuantW4A4Layout"}[
        scheme
    ]
    qdata = ours.pop("weight")
    fields = {part.removeprefix("weight_"): tensor for part, tensor in ours.items()}
    theirs = kitchen_tensor(layout, qdata, **fields, **settings)
    # Its SVDQuant rounds the activations' quotients to fp16, which moves some codes.
    assert error(torch.nn.functional.linear(x, theirs), model(x)) < (
        0.002 if scheme == "w4a16" else 0.03
    )
    load(again := empty(bias=False), write(path, {"a": theirs.state_dict("weight")}))
    assert torch.equal(again(x), model(x))
