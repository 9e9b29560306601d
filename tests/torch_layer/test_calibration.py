"""Padding stays out of the calibration's sample."""

import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from archkiln.nn.calibration import sample_inputs
from support.checkpoints import llama, quantized


def counts(model, calibration):
    """How many rows each linear layer's sample has."""
    layers = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    return {n: len(rows) for n, rows in sample_inputs(model, layers, calibration, 999).items()}


def mask_of(lengths, width, left=False):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    return mask.flip(1) if left else mask


@pytest.mark.parametrize("scheme", ["w4a16", "svdquant"])
@pytest.mark.parametrize("left", [False, True])
def test_what_the_padding_holds_changes_no_code(scheme, left):
    model, mask = llama(), mask_of([16, 3], 16, left)
    tokens, states = torch.randint(2, 96, (2, 16)), []
    for pad in (0, 1):
        batch = {"input_ids": tokens.where(mask.bool(), pad), "attention_mask": mask}
        options = {"sample" if scheme == "svdquant" else "calibration": batch}
        twin = quantized(copy.deepcopy(model), scheme, filter=lambda n, _: "1.mlp" in n, **options)
        states.append(twin.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_every_form_of_calibration_loses_its_padding_and_leaves_no_hook():
    model, tokens, mask = llama(), torch.ones(2, 8, dtype=torch.long), mask_of([8, 3], 8, True)
    batch = {"input_ids": tokens, "attention_mask": mask}
    for form in (batch, [(tokens, mask)], lambda m: m(**batch), lambda m: m.model(**batch)):
        assert set(counts(model, form).values()) == {11}
    assert counts(model, [batch, tokens])["lm_head"] == 11 + 16
    generated = counts(model, lambda m: m.generate(**batch, min_new_tokens=3, max_new_tokens=3))
    assert generated["model.layers.0.mlp.up_proj"] == 11 + 2 * 2
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_model_that_flattens_its_tokens():
    config = transformers.OPTConfig(
        vocab_size=8, hidden_size=16, ffn_dim=16, num_hidden_layers=1, num_attention_heads=1
    )
    batch = {"input_ids": torch.ones(2, 8, dtype=torch.long), "attention_mask": mask_of([8, 3], 8)}
    assert set(counts(transformers.OPTForCausalLM(config), batch).values()) == {11}


LENGTHS = st.lists(st.integers(1, 4), min_size=2, max_size=2)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(source=LENGTHS, target=LENGTHS | st.none(), width=st.integers(4, 5))
def test_each_half_of_an_encoder_decoder_has_its_own_mask(source, target, width):
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=8, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    )
    batch = {
        "input_ids": torch.randint(8, (2, 4)),
        "attention_mask": mask_of(source, 4),
        "decoder_input_ids": torch.randint(8, (2, width)),
        "decoder_attention_mask": target and mask_of(target, width),
    }
    for name, rows in counts(model, batch).items():
        reads_source = name.startswith("encoder") or name.endswith(
            ("EncDecAttention.k", "EncDecAttention.v")
        )
        assert rows == sum(source if reads_source else target or [width] * 2), name


def test_a_diffusion_models_prompt_loses_its_padding_and_its_image_nothing():
    from diffusers import PixArtTransformer2DModel

    model = PixArtTransformer2DModel(
        num_attention_heads=1, attention_head_dim=16, num_layers=1, cross_attention_dim=16,
        sample_size=4, caption_channels=8,
    )  # fmt: skip
    batch = {
        "hidden_states": torch.randn(2, 4, 4, 4),
        "encoder_hidden_states": torch.randn(2, 6, 8),
        "encoder_attention_mask": mask_of([6, 1], 6),
        "timestep": torch.ones(2),
    }
    found, attention = counts(model, batch), "transformer_blocks.0.attn2"
    assert [found[f"{attention}.to_{part}"] for part in "qkv"] == [8, 7, 7]
