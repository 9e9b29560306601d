import copy

import pytest
import torch
from safetensors.torch import load_file

import archkiln as ak
from archkiln.checks.svdquant import weights
from support.checkpoints import chain, error, load, marker, write
from support.machines import Machine
from support.nunchaku import packed_modulation, packed_w4a4

CPU = Machine("cpu", "cpu")


def random_layer(n, k, rank=32, unsigned=False):
    return ak.nn.SVDQuantLinear(**weights(CPU, n, k, rank), act_unsigned=unsigned)


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("old_names", [False, True])
@pytest.mark.parametrize("shape", [(128, 128, 16), (384, 256, 48)])
def test_every_tensor_is_unpermuted(tmp_path, shape, old_names):
    layer, path = random_layer(*shape), tmp_path / "a.safetensors"
    with ak.checkpoints.Checkpoint(write(path, {"a": packed_w4a4(layer, old_names)})) as checkpoint:
        assert_same(checkpoint["a"].load().state_dict(), layer.state_dict())
    assert ak.checkpoints.save(chain(a=layer), path, overwrite=True) == {"a": "nunchaku"}
    assert_same(load_file(path), {f"a.{part}": t for part, t in packed_w4a4(layer).items()})


@pytest.mark.parametrize(
    ("gate", "options", "config", "expected"),
    [
        (1, {}, None, True),
        (2, {}, None, False),
        (1, {}, {"quant_method": "nunchaku_lite"}, False),
        (2, {"unsigned": lambda name: True}, None, True),
    ],
)
def test_which_layers_are_unsigned(tmp_path, gate, options, config, expected):
    layers = {"ff.net.0.proj": random_layer(128 * gate, 128), "ff.net.2": random_layer(128, 128)}
    path = write(
        tmp_path / "a.safetensors", {k: packed_w4a4(v) for k, v in layers.items()}, config=config
    )
    with ak.checkpoints.Checkpoint(path, **options) as checkpoint:
        assert checkpoint["ff.net.2"].load().act_unsigned is expected


@pytest.mark.parametrize(
    ("name", "shape", "unsigned", "format"),
    [
        ("mlp_fc2", (128, 128, 16), True, "nunchaku"),
        ("mlp_fc2", (128, 128, 16), False, "comfyui"),
        ("a", (128, 128, 16), True, "comfyui"),
        ("a", (128, 576, 16), False, "comfyui"),
        ("a", (128, 128, 0), False, "comfyui"),
        ("a", (128, 128, 20), False, "comfyui"),
    ],
)
def test_what_nunchaku_cannot_hold_gets_natural_keys(tmp_path, name, shape, unsigned, format):
    layer, path = random_layer(*shape, unsigned), tmp_path / "a.safetensors"
    assert ak.checkpoints.save(chain(**{name: layer}), path) == {name: format}
    with ak.checkpoints.Checkpoint(path) as checkpoint:
        again = checkpoint[name].load()
    assert_same(again.state_dict(), layer.state_dict())
    assert again.act_unsigned is unsigned


def test_comfy_kitchens_tiles(tmp_path):
    layer = random_layer(256, 128, 16)
    tiles = {
        "weight": layer.weight.view(2, 128, 2, 32).transpose(1, 2).reshape(2, 2, 32, 128),
        "weight_scale": layer.weight_scale.view(2, 2, 128).transpose(0, 1),
        "proj_up": layer.weight_proj_up.view(2, 128, 16).transpose(1, 2),
        "proj_down": layer.weight_proj_down,
        "smooth_factor": layer.weight_smooth_factor,
        "bias": layer.bias,
        "comfy_quant": marker(format="svdquant_w4a4"),
    }
    with ak.checkpoints.Checkpoint(write(tmp_path / "a.safetensors", {"a": tiles})) as checkpoint:
        assert_same(checkpoint["a"].load().state_dict(), layer.state_dict())


def flux(device):
    from diffusers import FluxTransformer2DModel

    with torch.device(device):
        return FluxTransformer2DModel(
            in_channels=8, num_layers=1, num_single_layers=1, attention_head_dim=64,
            num_attention_heads=2, joint_attention_dim=16, pooled_projection_dim=16,
            axes_dims_rope=(16, 24, 24),
        ).eval().requires_grad_(False)  # fmt: skip


# Nunchaku's name, and the layers whose rows it holds.
DOUBLE = {
    "qkv_proj": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "qkv_proj_context": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "out_proj": ["attn.to_out.0"],
    "out_proj_context": ["attn.to_add_out"],
    "mlp_fc1": ["ff.net.0.proj"],
    "mlp_fc2": ["ff.net.2"],
    "mlp_context_fc1": ["ff_context.net.0.proj"],
    "mlp_context_fc2": ["ff_context.net.2"],
}
SINGLE = {"qkv_proj": DOUBLE["qkv_proj"], "mlp_fc1": ["proj_mlp"]}


def export(model):
    """A Flux file's layers, as Nunchaku lays them out."""
    rest, stored = {name: m.state_dict() for name, m in model.named_modules() if m._parameters}, {}

    def add(name, weight, bias):
        linear = torch.nn.Linear(1, 1)
        linear.weight.data, linear.bias.data = weight, bias
        layer = ak.nn.SVDQuantLinear.from_float(linear, 96, act_unsigned=name.endswith("fc2"))
        stored[name] = packed_w4a4(layer, old_names=True)

    for block, table in (("transformer_blocks.0", DOUBLE), ("single_transformer_blocks.0", SINGLE)):
        for name, sources in table.items():
            rows = [rest.pop(f"{block}.{source}") for source in sources]
            add(
                f"{block}.{name}",
                *(torch.cat([row[p] for row in rows]) for p in ("weight", "bias")),
            )
    weight, bias = rest.pop(f"{block}.proj_out").values()
    add(f"{block}.out_proj", weight[:, :128], 0 * bias)
    add(f"{block}.mlp_fc2", weight[:, 128:], bias)
    for name, tensors in rest.items():
        if "blocks" in name and name.endswith(".linear"):
            layer = ak.nn.W4A16Linear.from_float(model.get_submodule(name), dtype=torch.float16)
            tensors = packed_modulation(layer, layer.out_features // 128)
        stored[name.replace("attn.norm", "norm")] = tensors
    return stored


def test_a_flux_file_runs_in_diffusers_model(tmp_path):
    exact, model = flux("cpu"), flux("meta")
    for name, parameter in exact.named_parameters():
        if "attn.norm" in name:
            parameter.uniform_(0.5, 2)
    report = load(model, write(tmp_path / "flux.safetensors", export(exact)))
    assert (len(report.quantized), report.dequantized, report.unused) == (20, {}, [])
    for name in report.quantized:
        x = torch.nn.functional.gelu(torch.randn(16, exact.get_submodule(name).in_features))
        assert error(model.get_submodule(name)(x), exact.get_submodule(name)(x)) < 0.1, name

    inputs = (
        *(torch.randn(1, *s) for s in ((12, 8), (4, 16), (16,), ())),
        torch.rand(12, 3),
        torch.rand(4, 3),
    )
    out = model(*inputs).sample
    assert error(out, exact(*inputs).sample) < 0.05
    ak.checkpoints.save(copy.deepcopy(model), tmp_path / "saved")
    load(again := flux("meta"), tmp_path / "saved")
    assert torch.equal(again(*inputs).sample, out)


def test_a_fused_layer_stays_fused_or_says_what_does_not_match(tmp_path):
    fused, x = random_layer(384, 128), CPU.randn(3, 128)
    path = write(tmp_path / "a.safetensors", {"to_qkv": packed_w4a4(fused)})

    def model(**rows):
        return chain(**{name: torch.nn.Linear(128, n).bfloat16() for name, n in rows.items()})

    load(same := model(to_qkv=384), path)
    load(split := model(to_q=256, to_k=64, to_v=64), path)
    assert torch.equal(same(x), fused(x))
    assert torch.equal(torch.cat([layer(x) for layer in split], 1), fused(x))
    with pytest.raises(
        ak.checkpoints.CheckpointError, match=r"\[384, 128\], but .* to_v is \[64, 128\]"
    ):
        load(model(to_q=128, to_k=64, to_v=64), path)
    with pytest.raises(
        ak.checkpoints.CheckpointError, match=r"no place for to_qkv; .* query.weight"
    ):
        load(model(query=128, key=128, value=128), path)
