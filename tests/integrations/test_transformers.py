"""Real transformers models, against their own attention."""

import copy
import warnings

import pytest
import torch
import transformers as hf

import archkiln as ak
from archkiln.checks.attention import error
from archkiln.integrations.transformers import disable, enable

TOLERANCE = 0.04  # of logits; the wrong mask gives over 0.3
SIZES = {
    "vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "initializer_range": 0.1, "pad_token_id": 0,
}  # fmt: skip
GQA = {**SIZES, "num_key_value_heads": 2, "head_dim": 16, "eos_token_id": None}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**GQA)),
    "window": lambda: hf.MistralForCausalLM(hf.MistralConfig(**GQA, sliding_window=7)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(**SIZES, scale_attn_by_inverse_layer_idx=True)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)),
}


def pair(model, device="cpu"):
    """The model as it is, and a copy that gives us every call."""
    theirs = (MODELS[model]() if isinstance(model, str) else model).eval().to(device)
    ours = copy.deepcopy(theirs)
    enable(ours, min_tokens=0)
    return theirs, ours


def batch(device="cpu", padding="none", tokens=21):
    mask = torch.ones(2, tokens, dtype=torch.long, device=device)
    mask[0, {"none": slice(0), "left": slice(9), "right": slice(-9, None)}[padding]] = 0
    return {"input_ids": torch.randint(1, 97, mask.shape, device=device), "attention_mask": mask}


def check_logits(theirs, ours, inputs):
    found, expected = ours(**inputs).logits, theirs(**inputs).logits
    assert found.isfinite().all()
    for row, live in enumerate(inputs["attention_mask"].bool()):
        assert 0 < error(found[row, live], expected[row, live]) < TOLERANCE


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", MODELS)
def test_logits(device, taken, name, padding):
    check_logits(*pair(name, device), batch(device, padding))
    assert taken == [(21, 21)] * 2


def test_real_kernels(kernels):
    with kernels.launches() as names:
        check_logits(*pair("window", kernels.device), batch(kernels.device, "left"))
    assert any("attend" in name for name in names)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", ["llama", "window"])
def test_prefill_in_two_parts_and_then_decode(device, taken, name, static, padding):
    theirs, ours = pair(name, device)
    inputs = batch(device, padding)
    expected = theirs(**inputs).logits
    cache = hf.StaticCache(ours.config, 32) if static else hf.DynamicCache(config=ours.config)
    for start, end in [(0, 12), (12, 19), (19, 20), (20, 21)]:
        ids, mask = inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end]
        found = ours(ids, attention_mask=mask, past_key_values=cache).logits
        live = mask[:, start:].bool()
        assert error(found[live], expected[:, start:end][live]) < TOLERANCE
    assert [queries for queries, _ in taken[::2]] == [12, 7, 1, 1]


def test_generate_leaves_decoding_to_sdpa_when_told(taken):
    theirs, ours = pair("llama")
    enable(ours, min_tokens=16)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    inputs = batch(padding="left")
    found, expected = (model.generate(**inputs, **options).logits for model in (ours, theirs))
    assert error(found[0], expected[0]) < TOLERANCE
    assert (len(found), taken) == (2, [(21, 21)] * 2)


def test_packed_sequences_do_not_see_each_other():
    theirs, ours = pair("llama")
    ids, positions = batch()["input_ids"][:1, :20], torch.arange(10).repeat(1, 2)
    found = ours(ids, position_ids=positions, use_cache=False).logits
    assert error(found[:, 10:], theirs(ids[:, 10:]).logits) < TOLERANCE


def test_cross_attention(device, taken):
    config = hf.BartConfig(
        vocab_size=97, d_model=64, encoder_layers=1, decoder_layers=1, encoder_attention_heads=4,
        decoder_attention_heads=4, encoder_ffn_dim=64, decoder_ffn_dim=64, init_std=0.1,
    )  # fmt: skip
    theirs, ours = pair(hf.BartForConditionalGeneration(config), device)
    for padding in ("none", "right"):
        inputs = batch(device, padding)
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
        assert error(ours(**inputs).logits, theirs(**inputs).logits) < TOLERANCE
    assert taken == [(21, 21), (5, 5), (5, 21)] * 2


def test_autocast_gives_one_type_to_q_k_and_v(kernels, taken):
    with torch.autocast(kernels.device, torch.bfloat16):
        check_logits(*pair("llama", kernels.device), batch(kernels.device))
    assert len(taken) == 2


def test_compile_whole(device):
    _, ours = pair(hf.LlamaForCausalLM(hf.LlamaConfig(**GQA | {"num_hidden_layers": 1})), device)
    enable(ours, min_tokens=16)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (21, 30, 12):
        inputs = batch(device, "left", tokens)
        torch.testing.assert_close(compiled(**inputs).logits, ours(**inputs).logits)
    assert ["archkiln" in code for code in graphs] == [True, False]


def test_by_default_short_calls_are_sdpa_to_the_bit(device, taken):
    theirs, ours = pair("llama", device)
    enable(ours)
    inputs = batch(device, "left")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(ours(**inputs).logits, theirs(**inputs).logits)
    assert not taken


def long_window_model():
    wide = {"num_attention_heads": 32, "head_dim": 128, "num_hidden_layers": 1}
    return hf.MistralForCausalLM(hf.MistralConfig(**GQA | wide, sliding_window=2048))


def test_by_default_a_long_masked_prefill_is_ours_and_decoding_is_not(taken):
    model, ids = long_window_model(), torch.randint(1, 97, (1, 4096))
    enable(model)
    cache = hf.DynamicCache(config=model.config)
    with ak.emulator.device("gfx1201", sample=True):
        for part in (ids, ids[:, :1]):
            model(part, past_key_values=cache)
    assert taken == [(4096, 4096)]


@pytest.mark.gpu
def test_a_long_prefill(gpu, taken):
    theirs, ours = pair(long_window_model().bfloat16(), "cuda")
    enable(ours)
    check_logits(theirs, ours, batch("cuda", "left", 8192))
    assert taken == [(8192, 8192)]


def test_gradients_go_to_sdpa_with_a_warning():
    models, ids = pair("llama"), batch()["input_ids"]
    with torch.enable_grad(), pytest.warns(UserWarning, match="no backward pass"):
        (models[0](ids, labels=ids).loss + models[1](ids, labels=ids).loss).backward()
    assert torch.equal(*(model.model.layers[0].self_attn.q_proj.weight.grad for model in models))


def t5():
    config = hf.T5Config(vocab_size=97, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return hf.T5EncoderModel(config)


@pytest.mark.parametrize(
    ("make", "training", "reason"),
    [
        (lambda: hf.LlamaModel(hf.LlamaConfig(**GQA, attention_dropout=0.5)), True, "no dropout"),
        (t5, False, "no position bias"),
        (lambda: hf.LlamaModel(hf.LlamaConfig(**GQA | {"head_dim": 320})), False, "head_dim=320"),
        (lambda: hf.LlamaModel(hf.LlamaConfig(**GQA)).double(), False, "one of float32"),
    ],
)
def test_what_only_sdpa_has_goes_there_with_a_warning(make, training, reason):
    (theirs, ours), inputs = pair(make()), batch()

    def run(model):
        torch.manual_seed(1)
        return model.train(training)(**inputs).last_hidden_state

    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(run(ours), run(theirs))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: hf.GptOssModel(hf.GptOssConfig(**GQA, num_local_experts=4)), "sinks"),
        (lambda: hf.BloomModel(hf.BloomConfig(vocab_size=97)), "AttentionInterface"),
        (lambda: hf.LlamaModel(hf.LlamaConfig(**GQA, output_attentions=True)), "output_attentions"),
    ],
)
def test_a_model_that_we_cannot_serve_is_refused_and_left_alone(make, reason):
    model = make()
    before = model.config._attn_implementation
    with pytest.raises(ak.UnsupportedError, match=f"{type(model).__name__}.*{reason}"):
        enable(model)
    assert model.config._attn_implementation == before


def test_a_model_that_masks_by_the_name_sdpa_is_refused():
    with torch.device("meta"):
        model = hf.Gemma4TextModel(hf.Gemma4TextConfig(num_hidden_layers=2))
    with pytest.raises(ak.UnsupportedError, match='called "sdpa"'):
        enable(model)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"softcap": 50.0}, "softcap"),
        ({"s_aux": torch.zeros(4)}, "sinks"),
    ],
)
def test_what_sdpa_lacks_too_is_refused_at_any_length(options, reason):
    model = MODELS["llama"]()
    enable(model)
    with pytest.raises(ak.UnsupportedError, match=reason):
        model(**batch(), **options)


def test_disable_restores_each_part_of_a_composite_model(tmp_path):
    vision = hf.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    model = hf.LlavaModel(hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**GQA)))
    model.set_attn_implementation({"vision_config": "eager", "text_config": "sdpa"})

    def names():
        parts = (model.vision_tower, model.language_model)
        return [part.config._attn_implementation for part in parts]

    enable(model, min_tokens=0)
    enable(torch.compile(model))
    assert names() == ["archkiln", "archkiln"]
    model.save_pretrained(tmp_path)
    assert "archkiln" not in (tmp_path / "config.json").read_text()
    for _ in range(2):
        disable(model)
        assert names() == ["eager", "sdpa"]


def test_a_pipeline(taken):
    config = hf.ViTConfig(**SIZES, image_size=8, patch_size=4)
    pipeline = hf.Pipeline.__new__(hf.ImageClassificationPipeline)
    pipeline.model = hf.ViTForImageClassification(config).eval()
    enable(pipeline, min_tokens=0)
    pipeline.model(torch.randn(1, 3, 8, 8))
    disable(pipeline)
    pipeline.model(torch.randn(1, 3, 8, 8))
    assert taken == [(5, 5)] * 2


def test_bad_arguments():
    with pytest.raises(TypeError, match="transformers model or pipeline, not Linear"):
        enable(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"min_tokens should be .* but is '4096'"):
        enable(MODELS["llama"](), min_tokens="4096")
