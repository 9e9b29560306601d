"""Real diffusers models, against their own attention."""

import copy

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import (
    Attention,
    AttnProcessor,
    IPAdapterAttnProcessor2_0,
)

import archkiln as ak
from archkiln.checks.attention import TOLERANCE, error
from archkiln.integrations.diffusers import disable, enable

randn = torch.randn


def flux():
    """Its processors ask diffusers' dispatcher."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    return model, {
        "hidden_states": randn(2, 16, 4), "encoder_hidden_states": randn(2, 5, 8),
        "pooled_projections": randn(2, 8), "timestep": torch.ones(2),
        "img_ids": randn(16, 3), "txt_ids": randn(5, 3),
    }  # fmt: skip


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4, text_dim=8,
        freq_dim=16, ffn_dim=16, num_layers=1, rope_max_seq_len=16,
    )  # fmt: skip
    return model, {
        "hidden_states": randn(1, 4, 2, 6, 6), "timestep": torch.ones(1),
        "encoder_hidden_states": randn(1, 5, 8),
    }  # fmt: skip


def sd3():
    """Its processors call SDPA themselves."""
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, out_channels=4, num_layers=1, attention_head_dim=8,
        num_attention_heads=2, joint_attention_dim=8, caption_projection_dim=16,
        pooled_projection_dim=8, pos_embed_max_size=8,
    )  # fmt: skip
    return model, {
        "hidden_states": randn(2, 4, 8, 8), "encoder_hidden_states": randn(2, 5, 8),
        "pooled_projections": randn(2, 8), "timestep": torch.ones(2),
    }  # fmt: skip


def unet():
    model = diffusers.UNet2DConditionModel(
        sample_size=4, block_out_channels=(16,), layers_per_block=1, norm_num_groups=4,
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), cross_attention_dim=8,
        attention_head_dim=2,
    )  # fmt: skip
    return model, {
        "sample": randn(2, 4, 4, 4), "timestep": torch.ones(2),
        "encoder_hidden_states": randn(2, 5, 8),
        "encoder_attention_mask": torch.tensor([[1, 1, 0, 0, 0], [1] * 5]),
    }  # fmt: skip


CALLS = {
    flux: [(21, 21)] * 2,
    wan: [(18, 18), (18, 5)],
    sd3: [(21, 21)],
    unet: [(16, 16), (16, 5)],
}


def made(make, device="cpu"):
    model, inputs = make()
    return model.eval().to(device), {name: x.to(device) for name, x in inputs.items()}


def attention_outputs(model, inputs):
    """At the model's own output, the residual stream would hide a wrong attention."""
    outputs = []

    def keep(layer, arguments, out):
        outputs.append(out[0] if isinstance(out, tuple) else out)

    layers = [layer for layer in model.modules() if hasattr(layer, "processor")]
    hooks = [layer.register_forward_hook(keep) for layer in layers]
    model(**inputs)
    for hook in hooks:
        hook.remove()
    return outputs


def check(model, inputs):
    expected = attention_outputs(model, inputs)
    enable(model, min_tokens=0)
    for found, wanted in zip(attention_outputs(model, inputs), expected, strict=True):
        assert 0 < error(found, wanted) < TOLERANCE
    disable(model)
    assert all(map(torch.equal, attention_outputs(model, inputs), expected))


@pytest.mark.parametrize("make", CALLS)
def test_there_and_back(device, taken, make):
    check(*made(make, device))
    assert taken == CALLS[make]


def test_real_kernels(kernels):
    with kernels.launches() as names:
        check(*made(unet, kernels.device))
    assert any("attend" in name for name in names)


def test_joined_tokens_count_and_short_keys_stay_with_sdpa(taken):
    for make, min_tokens in [(flux, 21), (sd3, 21), (sd3, 22), (wan, 18)]:
        model, inputs = made(make)
        enable(model, min_tokens=0)
        enable(model, min_tokens=min_tokens)
        model(**inputs)
    assert taken == [(21, 21)] * 3 + [(18, 18)]


def test_by_default_short_calls_are_sdpa_to_the_bit(device):
    model, inputs = made(flux, device)
    expected = model(**inputs).sample
    enable(model)
    assert torch.equal(model(**inputs).sample, expected)


@pytest.mark.gpu
def test_by_default_long_self_attention_is_ours(gpu, taken):
    layer = Attention(256, heads=24, dim_head=128).to("cuda", torch.bfloat16)
    x, text = gpu.randn(1, 16384, 256), gpu.randn(1, 512, 256)
    expected = layer(x)
    enable(layer)
    assert error(layer(x), expected) < TOLERANCE
    layer(x, text)
    assert taken == [(16384, 16384)]


@pytest.mark.parametrize("make", [flux, sd3])
def test_compile_whole(device, make):
    model, inputs = made(make, device)
    before, graphs = model(**inputs).sample, []
    enable(model, min_tokens=10)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    found = torch.compile(model, fullgraph=True, backend=backend)(**inputs).sample
    assert graphs[0].count("torch.ops.archkiln.int8_attention") == len(CALLS[make])
    assert error(found, model(**inputs).sample) < error(found, before) / 10


def test_gradients_go_to_sdpa_with_a_warning(taken):
    model, inputs = made(sd3)
    enable(model, min_tokens=0)
    with torch.enable_grad(), pytest.warns(UserWarning, match="no backward pass"):
        model(**inputs).sample.sum().backward()
    assert model.transformer_blocks[0].attn.to_q.weight.grad.any()
    assert not taken


def test_dropout_goes_to_sdpa_with_a_warning():
    def processor(self, layer, x, **options):
        return torch.nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3, None, 1.0)

    layer = Attention(16, processor=type("Dropping", (), {"__call__": processor})())
    enable(layer, min_tokens=0)
    with pytest.warns(UserWarning, match="no dropout"):
        assert not layer(randn(1, 9, 16)).any()


def test_a_processor_keeps_its_weights_type_and_parameters(taken):
    layer = Attention(16, 8, heads=2, dim_head=8, processor=IPAdapterAttnProcessor2_0(16, 8))
    x, context = randn(1, 16, 16), (randn(1, 5, 8), [randn(1, 1, 4, 8)])
    masks = [torch.ones(1, 1, 4, 4).tril()]
    expected, keys = layer(x, context, ip_adapter_masks=masks), list(layer.state_dict())
    enable(layer, min_tokens=0)
    layer = copy.deepcopy(layer)
    assert isinstance(layer.processor, IPAdapterAttnProcessor2_0)
    assert list(layer.state_dict()) == keys
    assert error(layer(x, context, ip_adapter_masks=masks), expected) < TOLERANCE
    assert taken == [(16, 5), (16, 4)]


def test_a_shared_processor_changes_for_one_model_only(taken):
    one = Attention(16)
    other = Attention(16, processor=one.processor)
    enable(one, min_tokens=0)
    other(randn(1, 9, 16))
    assert not taken


def test_a_pipeline_changes_its_denoiser_and_not_its_vae(taken):
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipeline = diffusers.StableDiffusionPipeline(
        vae, None, None, unet()[0], diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        None, None, requires_safety_checker=False,
    )  # fmt: skip
    pipeline.set_progress_bar_config(disable=True)
    text = randn(1, 5, 8)

    def image():
        return pipeline(
            prompt_embeds=text, height=8, width=8, num_inference_steps=2, guidance_scale=1,
            generator=torch.Generator().manual_seed(0), output_type="pt",
        ).images  # fmt: skip

    expected = image()
    enable(pipeline, min_tokens=0)
    assert error(image(), expected) < TOLERANCE
    assert taken == [(64, 64), (64, 5)] * 2
    disable(pipeline)
    assert torch.equal(image(), expected)


def test_what_cannot_be_served_is_refused():
    model, _ = made(flux)
    model.set_attention_backend("flex")
    with pytest.raises(ak.UnsupportedError, match="reset_attention_backend"):
        enable(model)
    with pytest.raises(ak.UnsupportedError, match="Attention has no attention processor"):
        enable(Attention(16, processor=AttnProcessor()))
    with pytest.raises(TypeError, match="diffusers model or pipeline, not str"):
        enable("black-forest-labs/FLUX.1-dev")
