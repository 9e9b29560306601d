"""Checkpoints against the models that people have."""

import copy
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import archkiln as ak
from archkiln.checkpoints import CheckpointError
from support.checkpoints import chain, error, llama, load, marker, mlp, quantized, unchanged, write

SCHEMES = ["int8", "w4a16", "svdquant"]
TOKENS = torch.arange(24).view(2, 12)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def saved(model, folder):
    ak.checkpoints.save(model, path := folder / "a.safetensors")
    return path


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("start", ["meta", "cpu", "accelerate", "quantized"])
def test_a_language_model_runs_after_one_call(tmp_path, scheme, start):
    model = quantized(llama(), scheme, TOKENS)
    if start == "accelerate":
        from accelerate import init_empty_weights

        with init_empty_weights():
            other = llama()
    else:
        other = quantized(llama(), "int8") if start == "quantized" else llama(start)
    state = torch.get_rng_state()
    report = load(other, saved(model, tmp_path))
    assert torch.equal(torch.get_rng_state(), state)
    assert str(report) == "14 layers swapped, 0 dequantized"
    assert other.lm_head.weight is other.model.embed_tokens.weight
    assert torch.equal(other(TOKENS).logits, model(TOKENS).logits)


def test_gpt2s_conv1d_from_a_file_of_its_body(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=96, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config).eval()
    exact = model(TOKENS).logits
    assert len(ak.nn.quantize(model, "int8", progress=False).quantized) == 4
    assert error(model(TOKENS).logits, exact) < 0.01
    with torch.device("meta"):
        other = GPT2LMHeadModel(config).eval()
    load(other, saved(model.transformer, tmp_path))
    assert torch.equal(other(TOKENS).logits, model(TOKENS).logits)


def test_tensors_that_diffusers_keeps_as_attributes(tmp_path):
    from diffusers import QwenImageTransformer2DModel

    def build():
        return QwenImageTransformer2DModel(
            num_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=16,
            axes_dims_rope=(4, 6, 6),
        )

    model = quantized(build(), "int8")
    with torch.device("meta"):
        load(other := build(), saved(model, tmp_path))
    assert torch.equal(other.pos_embed.pos_freqs, model.pos_embed.pos_freqs)


def test_a_buffer_that_nobody_can_recompute(tmp_path):
    path, model = saved(quantized(mlp(), "int8"), tmp_path), mlp("meta")
    model.norm.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    with unchanged(model), pytest.raises(CheckpointError, match=r"no file holds norm.table"):
        load(model, path)
    assert load(model, path, strict=False).missing == ["norm.table"]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_model_keeps_its_float_type(tmp_path, scheme, dtype):
    model, x = quantized(mlp(), scheme), torch.randn(4, 128).bfloat16()
    load(other := mlp("meta", dtype), saved(model, tmp_path))
    assert other(x.to(dtype)).dtype is dtype
    assert error(other.up(x.to(dtype)), model.up(x)) < 0.02


def test_one_part_of_an_all_in_one_file(tmp_path):
    model = quantized(mlp(), "int8")
    tensors = {
        f"model.diffusion_model.{k}": t for k, t in load_file(saved(model, tmp_path)).items()
    }
    tensors |= {"vae.norm.weight": torch.ones(3), "text.up.comfy_quant": marker(format="nvfp4")}
    save_file(tensors, path := tmp_path / "all.safetensors")
    for prefix in (None, "model.diffusion_model", "model.diffusion_model."):
        other = mlp("meta")
        assert load(other, path, prefix=prefix).unused == [
            "text.up",
            "vae.norm.weight",
        ]
        assert torch.equal(other.down.weight, model.down.weight)
    with pytest.raises(CheckpointError, match=r"no key starts with 'unet.'"):
        load(mlp(), path, prefix="unet")
    with pytest.raises(CheckpointError, match=r"prefixes 'a.' and 'b.' fit equally well"):
        load(mlp(), saved(chain(a=mlp(), b=mlp()), tmp_path))


def test_strictness(tmp_path):
    path, model = saved(quantized(mlp(), "int8"), tmp_path), mlp()
    model.last = model.down
    del model.down
    with (
        unchanged(model),
        pytest.raises(CheckpointError, match=r"no place for down; .* nothing for last.w") as caught,
    ):
        load(model, path)
    assert "strict=" not in str(caught.value)
    renamed = load(copy.deepcopy(model), path, rename=lambda name: name.replace("down", "last"))
    assert sorted(renamed.quantized) == ["last", "up"]
    report = load(model, path, strict=False)
    assert (list(report.quantized), report.missing, report.unused) == (
        ["up"],
        ["last.weight"],
        ["down"],
    )


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_layers_that_cannot_be_swapped_are_dequantized(tmp_path, scheme):
    source = chain(out_proj=torch.nn.Linear(128, 128))
    if scheme == "svdquant":
        layer = ak.nn.SVDQuantLinear.from_float(source[0], act_unsigned=True)
    else:
        layer = quantized(chain(a=source[0]), scheme).a
    path, x = saved(chain(out_proj=layer), tmp_path), torch.randn(8, 128)
    attention, scaled = torch.nn.MultiheadAttention(128, 2), chain(out_proj=Scaled(128, 128))
    assert "MultiheadAttention reads its weight" in str(load(attention, path, strict=False))
    assert "Scaled has its own forward" in str(load(scaled, path))
    assert attention(x, x, x)[0].shape == x.shape
    assert error(attention.out_proj(x), source(x)) < 0.08
    assert torch.equal(scaled(x), 2 * attention.out_proj(x))
    assert list(load(scaled, path, linear_types=[Scaled]).quantized) == ["out_proj"]


def test_an_int8_embedding_table_and_full_precision(tmp_path):
    table, x = torch.randn(10, 64), torch.randn(3, 64)
    codes, scales = ak.quantize_int8_convrot(table, 64)
    settings = marker(
        format="int8_tensorwise",
        convrot=True,
        convrot_groupsize=64,
        full_precision_matrix_mult=True,
    )
    tensors = {"weight": codes, "weight_scale": scales, "comfy_quant": settings}
    with torch.device("meta"):
        model = chain(a=torch.nn.Embedding(10, 64), b=torch.nn.Linear(64, 10, False))
    load(model, write(tmp_path / "a.safetensors", {"a": tensors, "b": tensors}))
    assert error(model.a.weight, table) < 0.01
    assert torch.equal(model.b(x), x @ model.a.weight.T)
    with ak.checkpoints.Checkpoint(saved(model, tmp_path / "ours")) as checkpoint:
        assert checkpoint["b"].load().full_precision


@pytest.mark.parametrize("length", [0, 29])
def test_a_blank_marker_on_a_float_layer(tmp_path, length):
    source = quantized(mlp(), "int8", filter=lambda name, _: name == "up")
    layers = {name: layer.state_dict() for name, layer in source.named_children()}
    blank = torch.zeros(length, dtype=torch.uint8)
    layers["down"]["comfy_quant"] = blank
    layers["up"]["comfy_quant"] = torch.cat([layers["up"]["comfy_quant"], blank])
    report = load(model := mlp("meta"), write(tmp_path / "a.safetensors", layers))
    assert str(report) == "1 layers swapped, 0 dequantized"
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["int8", "mixed", "nunchaku", "sharded", "gptq", "wrapped"])
def test_what_an_earlier_version_saved(name):
    """results.safetensors has what that version computed with each."""
    folder = Path(__file__).with_name("saved_by_5ba1fb8")
    results = load_file(folder / "results.safetensors")
    model = chain(a=torch.nn.Linear(128, 128), block=chain(b=torch.nn.Linear(128, 16, False)))
    path = next(folder.glob(f"{name}*"))
    assert str(load(model.bfloat16(), path)) == "2 layers swapped, 0 dequantized"
    assert torch.equal(model(results["x"]), results[name])


def test_float_layers_are_freed_as_it_goes(tmp_path, monkeypatch, capsys):
    path, model = saved(quantized(mlp(), "int8"), tmp_path), mlp()
    olds, alive = [weakref.ref(layer.weight) for layer in (model.up, model.down)], []
    read = ak.checkpoints.StoredLayer.load

    def watched(*arguments):
        alive.append(sum(old() is not None for old in olds))
        return read(*arguments)

    monkeypatch.setattr(ak.checkpoints.StoredLayer, "load", watched)
    ak.checkpoints.load(model, path)
    assert alive == [2, 2, 2, 1]
    assert "Loading: 100%" in capsys.readouterr().err


def test_reading_without_a_model(tmp_path):
    model = mlp()
    quantized(model, "int8", filter=lambda name, _: name == "up")
    with ak.checkpoints.Checkpoint(saved(quantized(model, "w4a16"), tmp_path)) as checkpoint:
        found = {
            name: (s.format, s.scheme, s.out_features, s.in_features)
            for name, s in checkpoint.items()
        }
        assert found == {
            "up": ("comfyui", "int8", 256, 128),
            "down": ("comfyui", "w4a16", 128, 256),
        }
        assert sorted(checkpoint.plain_keys) == ["norm.bias", "norm.weight"]
        assert torch.equal(checkpoint.tensor("norm.weight"), model.norm.weight)
        layer = checkpoint["down"].load()
    (tmp_path / "a.safetensors").write_bytes(b"")
    assert torch.equal(layer.qweight, model.down.qweight)
