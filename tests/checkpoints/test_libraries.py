"""Checkpoints as transformers and diffusers find them, and ours as they find those."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import archkiln as ak
from archkiln.checkpoints import CheckpointError
from support.checkpoints import chain, error, llama, load, quantized

TOKENS = torch.arange(24).view(2, 12)
TINY = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 128}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def as_the_docs_do(folder, kind=AutoModelForCausalLM):
    with torch.device("meta"):
        model = kind.from_config(AutoConfig.from_pretrained(folder)).eval()
    load(model, folder)
    return model


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def distributed(model):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        return torch.nn.parallel.DistributedDataParallel(model)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["none", "compile", "ddp", "regions", "offload"])
def test_the_generation_config_comes_back_however_it_was_wrapped(tmp_path, wrapper):
    import accelerate

    model = quantized(llama(), "w4a16")
    model.generation_config.eos_token_id = [2, 7, 9]
    expected = model(TOKENS).logits
    wrapped = {
        "none": lambda model: model,
        "compile": torch.compile,
        "ddp": lambda model: torch.compile(distributed(model)),
        "regions": accelerate.utils.compile_regions,
        "offload": lambda model: accelerate.cpu_offload(model, torch.device("cpu")),
    }[wrapper](model)
    ak.checkpoints.save(wrapped, tmp_path)
    ak.checkpoints.save(wrapped, path := tmp_path / "other/a.safetensors")
    path.with_name("generation_config.json").write_text('{"eos_token_id": 1}')
    load(from_a_file := llama("meta"), path)
    for again in (as_the_docs_do(tmp_path), from_a_file):
        assert torch.equal(again(TOKENS).logits, expected)
        assert again.generation_config.eos_token_id == [2, 7, 9]
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error(theirs(TOKENS).logits, expected) < 0.02
    assert theirs.generation_config.eos_token_id == [2, 7, 9]


def test_the_generation_config_of_a_model_inside_a_users_module(tmp_path):
    model = quantized(llama(), "int8")
    model.generation_config.eos_token_id = [2, 7, 9]
    ak.checkpoints.save(chain(inner=model), tmp_path)
    load(plain := llama("meta"), tmp_path)
    load(wrapped := chain(inner=llama("meta")), tmp_path)
    for again in (plain, wrapped.inner):
        assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)
        assert again.generation_config.eos_token_id == [2, 7, 9]


def test_a_generation_config_that_would_not_load_back(tmp_path):
    (model := llama()).generation_config.max_new_tokens = -1
    with pytest.raises(ValueError, match="max_new_tokens"):
        ak.checkpoints.save(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_generation_settings_in_an_old_config(tmp_path):
    llama().save_pretrained(tmp_path)
    (generation := tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, num_beams=4)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.num_beams == 4
    assert as_the_docs_do(tmp_path).generation_config.num_beams == 4
    generation.write_text('{"max_new_tokens": -1}')
    with pytest.raises(CheckpointError, match="refuses the generation config: `max_new_tokens`"):
        as_the_docs_do(tmp_path)


def test_a_model_that_was_quantized_under_a_device_map(tmp_path):
    llama().save_pretrained(source := tmp_path / "source")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = AutoModelForCausalLM.from_pretrained(
        source, device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path / "offloaded"
    )
    ak.checkpoints.save(quantized(model, "w4a16"), tmp_path)
    assert torch.equal(as_the_docs_do(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_what_a_model_keeps_in_fp32_stays_so(tmp_path):
    kind, source = transformers.AutoModelForTextEncoding, tmp_path / "source"
    config = transformers.T5Config(vocab_size=96, d_model=64, d_ff=128, num_layers=1)
    kind.from_config(config, dtype=torch.half).save_pretrained(source)
    model = kind.from_pretrained(source)
    assert torch.equal(as_the_docs_do(source, kind)(TOKENS)[0], model(TOKENS)[0])
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 1e6
    ak.checkpoints.save(quantized(model, "int8"), tmp_path)
    assert torch.equal(as_the_docs_do(tmp_path, kind)(TOKENS)[0], model(TOKENS)[0])


@pytest.mark.parametrize("part", [None, "mlp", "mlp|lm_head"])
def test_a_head_that_the_model_ties_and_the_file_has_apart(tmp_path, part):
    """Flan-T5 is published so."""

    def int8(model):
        return quantized(model, "int8", filter=lambda name, _: re.search(part, name))

    model = llama()
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    if part:
        ak.checkpoints.save(int8(model), tmp_path)
    else:
        model.save_pretrained(tmp_path)
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for again in (llama("meta"), llama(), int8(llama()) if part else llama()):
        load(again, tmp_path)
        assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def partly(scheme):
    return quantized(llama(), scheme, filter=lambda name, _: "mlp" in name)


@pytest.mark.parametrize(
    ("build", "format"),
    [
        (lambda: quantized(llama(), "int8"), None),
        (lambda: quantized(llama(), "svdquant", TOKENS), None),
        (lambda: quantized(llama(), "w4a16"), "comfyui"),
        (lambda: quantized(partly("int8"), "w4a16"), "compressed-tensors"),
        (lambda: partly("w4a16"), "gptq"),
        (lambda: quantized(gpt2(), "w4a16"), None),
    ],
)
def test_transformers_refuses_what_it_would_misread(tmp_path, build, format):
    ak.checkpoints.save(model := build(), tmp_path, w4a16_format=format)
    with pytest.raises(ValueError, match="no `quant_method`"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(as_the_docs_do(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_one_file_changes_with_the_config_that_transformers_reads_it_by(tmp_path):
    (model := llama()).config.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    with pytest.raises(CheckpointError, match=r"holds config.json, which"):
        ak.checkpoints.save(quantized(model, "int8"), path)
    ak.checkpoints.save(model, path, overwrite=True)
    with pytest.raises(ValueError, match="no `quant_method`"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_saving_into_a_sharded_diffusers_folder(tmp_path):
    from diffusers import DiTTransformer2DModel as Kind

    model = Kind(num_attention_heads=2, attention_head_dim=32, num_layers=1, sample_size=4)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    model.save_pretrained(tmp_path, variant="fp16")
    assert not load(Kind.from_config(model.config), tmp_path).quantized
    with pytest.raises(CheckpointError, match="diffusion_pytorch_model-00001"):
        ak.checkpoints.save(quantized(model, "int8"), tmp_path)
    formats = ak.checkpoints.save(model, tmp_path, overwrite=True)
    assert load(Kind.from_config(Kind.load_config(tmp_path)), tmp_path).quantized == formats
    with pytest.raises(ValueError, match="no `quant_method`"):
        Kind.from_pretrained(tmp_path, variant="fp16")
    Kind.from_config(model.config).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="several checkpoints"):
        load(model, tmp_path)


@pytest.mark.parametrize("scheme", ["int8", "w4a16", "svdquant"])
def test_diffusers_comfy_quantizer_is_right_or_raises(tmp_path, scheme):
    from diffusers import ComfyQuantizationConfig
    from diffusers import WanTransformer3DModel as Kind

    sizes = {"attention_head_dim": 32, "text_dim": 64, "freq_dim": 64, "ffn_dim": 64}
    model = Kind(num_attention_heads=2, num_layers=1, **sizes).half().eval()
    model.save_config(tmp_path)
    inputs = torch.randn(1, 16, 1, 4, 4).half(), torch.ones(1), torch.randn(1, 4, 64).half()
    quantized(model, scheme, [inputs], filter=lambda name, _: name.startswith("blocks"))
    ak.checkpoints.save(model, path := tmp_path / "a.safetensors", w4a16_format="comfyui")
    options = {"config": str(tmp_path), "quantization_config": ComfyQuantizationConfig(torch.half)}
    if scheme == "int8":
        theirs = Kind.from_single_file(str(path), **options)
        assert error(theirs(*inputs)[0], model(*inputs)[0]) < 0.003
    else:
        with pytest.raises(ValueError, match=r"requires (weight_zero|proj_down)"):
            Kind.from_single_file(str(path), **options)


def test_we_open_the_file_that_transformers_opens(tmp_path):
    def assert_same_choice():
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
        assert torch.equal(as_the_docs_do(tmp_path).lm_head.weight, theirs.lm_head.weight)

    def add(name):
        llama().save_pretrained(tmp_path / "other")
        (tmp_path / "other/model.safetensors").replace(tmp_path / name)

    llama().save_pretrained(tmp_path, max_shard_size="200KB")
    for name in ("consolidated.safetensors", "model.safetensors"):
        add(name)
        assert_same_choice()
    edit_config(tmp_path, transformers_weights="consolidated.safetensors")
    assert_same_choice()
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="also holds an adapter"):
        load(llama(), tmp_path)


def qwen2_vl():
    text = TINY | {"num_key_value_heads": 1}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.half).eval()


def test_published_names_and_a_config_inside_the_text_config(tmp_path):
    kind, path = transformers.AutoModelForImageTextToText, tmp_path / "model.safetensors"
    (model := qwen2_vl()).save_pretrained(tmp_path)
    quantized(model, "w4a16", filter=lambda name, _: name.endswith("down_proj"))
    ak.checkpoints.save(model, ours := tmp_path / "ours", w4a16_format="gptq")
    tensors = {key: t.clone() for key, t in load_file(path).items() if "down_proj" not in key}
    assert "model.layers.0.mlp.up_proj.weight" in tensors
    for key, tensor in load_file(ours / path.name).items():
        if "down_proj" in key:
            tensors[key.replace("language_model.", "")] = tensor
    save_file(tensors, path)
    config = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    edit_config(tmp_path, text_config=model.config.text_config.to_diff_dict() | config)
    for folder in (tmp_path, ours):
        assert torch.equal(as_the_docs_do(folder, kind)(TOKENS).logits, model(TOKENS).logits)
    ak.checkpoints.save(model, ours)
    assert error(kind.from_pretrained(ours)(TOKENS).logits, model(TOKENS).logits) < 0.003


def test_old_names_and_tensors_that_a_model_declares_unused(tmp_path):
    config = transformers.BertConfig(**TINY)
    source = transformers.BertModel(config)
    source.embeddings.LayerNorm.weight.uniform_()
    tensors = {
        "bert." + key.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor
        for key, tensor in source.state_dict().items()
    }
    save_file(tensors | {"bert.draft.bias": torch.ones(1)}, path := tmp_path / "a.safetensors")
    (model := transformers.BertModel(config))._keys_to_ignore_on_load_unexpected = {"^draft"}
    for prefix in (None, "bert"):
        assert load(model, path, prefix=prefix).unused == ["bert.draft.bias"]
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_conversion_that_we_lack_is_refused_even_if_not_strict(tmp_path):
    config = transformers.MixtralConfig(**TINY, num_key_value_heads=1, num_local_experts=2)
    (model := transformers.MixtralForCausalLM(config)).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"transformers turns .*experts.0.w1.weight into"):
        load(model, tmp_path, strict=False)


def test_a_float_layer_that_transformers_splits(tmp_path):
    (model := transformers.NomicBertModel(transformers.NomicBertConfig(**TINY))).save_pretrained(
        tmp_path
    )
    with pytest.raises(CheckpointError, match=r"transformers turns .*Wqkv.weight into .* by Chunk"):
        load(model, tmp_path, strict=False)
