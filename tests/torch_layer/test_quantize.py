import copy

import pytest
import torch
from torch import nn

import archkiln as ak
from archkiln.reference import w4a16 as reference
from support.checkpoints import chain, error, llama, mlp, quantized, unchanged


def quantize(model, scheme, **options):
    return ak.nn.quantize(model, scheme, progress=False, **options)


@pytest.mark.parametrize(("scheme", "limit"), [("int8", 0.015), ("w4a16", 0.1), ("svdquant", 0.15)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_model_stays_close_and_compiles(scheme, limit, dtype):
    model, x = mlp(dtype=dtype).requires_grad_(False), torch.randn(2, 5, 128).to(dtype)
    exact, out = model(x), quantized(model, scheme)(x)
    assert not any(isinstance(module, nn.Linear) for module in model)
    assert out.dtype is dtype
    assert 0 < error(out, exact) < limit
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), out)


@pytest.mark.parametrize(
    ("scheme", "options", "groups"),
    [
        ("int8", {}, {1024: 256, 576: 64, 96: 16, 50: 1}),
        ("int8", {"group_size": 64}, {1024: 64, 96: 16}),
        ("int8", {"convrot": False}, {1024: 1}),
        ("w4a16", {}, {1024: 128, 576: 64, 96: 32}),
        ("w4a16", {"group_size": 256}, {1024: 256, 576: 64}),
        ("w4a16", {"group_size": -1}, {576: -1}),
    ],
)
def test_each_width_gets_its_largest_legal_group(scheme, options, groups):
    model = quantized(nn.ModuleList(nn.Linear(k, 8) for k in groups), scheme, **options)
    if scheme == "int8":
        assert [m.convrot_groupsize if m.convrot else 1 for m in model] == list(groups.values())
    else:
        assert [m.group_size for m in model] == list(groups.values())


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Renamed(nn.Linear):
    pass


class Peeking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))

    @torch.no_grad()
    def forward(self, x):
        return self._first(self.layers[1](x.to(self.layers[1].weight.device)))

    def _first(self, x):
        return x @ self.layers[0].weight


def test_what_stays_in_float_is_listed_with_the_reason():
    model = nn.ModuleDict(
        {
            "narrow": nn.Linear(50, 8),
            "unwanted": nn.Linear(64, 8),
            "wide_floats": nn.Linear(64, 8).double(),
            "table": nn.Embedding(8, 64),
            "head": nn.Linear(64, 8),
            "doubled": Doubled(64, 8),
            "renamed": Renamed(64, 8),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(64, 8)),
            "attention": nn.MultiheadAttention(64, 2),
            "peeking": Peeking(),
        }
    )
    model.head.weight = model.table.weight
    report = quantize(model, "w4a16", filter=lambda name, _: name != "unwanted")
    reasons = {
        "narrow": "k must be a multiple of 32",
        "unwanted": "the filter",
        "wide_floats": "float64",
        "head": "tied to table.weight",
        "doubled": "Doubled has its own forward",
        "normed": "not a plain parameter",
        "attention.out_proj": "MultiheadAttention reads its weight",
        "peeking.layers.0": "Peeking reads its weight",
    }
    assert list(report.quantized) == ["renamed", "peeking.layers.1"]
    assert list(report.skipped) == list(reasons)
    for name, reason in reasons.items():
        assert reason in report.skipped[name]
        assert f"{name}: {report.skipped[name]}" in str(report)
    assert list(
        quantize(
            model, "int8", filter=lambda name, _: name == "doubled", linear_types=[Doubled]
        ).quantized
    ) == ["doubled"]


@pytest.mark.parametrize("scheme", ["int8", "w4a16"])
@torch.no_grad()
def test_models_that_look_at_their_weights_still_run(scheme):
    from transformers import T5Config, T5EncoderModel

    t5 = T5EncoderModel(
        T5Config(vocab_size=8, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
    ).eval()
    tokens = torch.arange(8)[None]
    exact = t5(tokens).last_hidden_state
    assert not quantize(t5, scheme).skipped
    assert error(t5(tokens).last_hidden_state, exact) < 0.2
    encoder = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    with unchanged(encoder), pytest.raises(ValueError, match=r"linear1: .* reads its weight"):
        quantize(encoder, scheme)


class PeekingThroughVariables(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.passed = nn.Linear(64, 64), nn.Linear(64, 64)
        self.listed = nn.ModuleList([nn.Linear(64, 64)])
        self.blocks = nn.ModuleList([mlp()])

    def forward(self, x):
        for layer in self.listed:
            x = x * layer.weight[0]
        for block in self.blocks:
            x = x * block.down.weight[0, 0]
        return self._scaled(self.called(x), self.passed)

    def _scaled(self, x, layer):
        return x * layer.weight[0]


def test_a_weight_that_is_read_through_a_variable_stays_in_float():
    report = quantize(PeekingThroughVariables(), "int8")
    assert list(report.quantized) == ["called", "blocks.0.up"]


def test_layoutlm_uses_linear_layers_as_tables():
    from transformers import LayoutLMv3Config, LayoutLMv3Model

    config = LayoutLMv3Config(
        vocab_size=8, hidden_size=48, coordinate_size=8, shape_size=8, num_hidden_layers=1,
        num_attention_heads=2, intermediate_size=64, visual_embed=False,
    )  # fmt: skip
    report = quantize(LayoutLMv3Model(config), "int8")
    assert list(report.skipped) == [f"encoder.rel_pos_{axis}bias" for axis in ("", "x_", "y_")]


def test_hooks_and_modes_stay():
    model, calls = mlp().train(), []
    model.down.eval()
    handle = model.up.register_forward_hook(lambda *_: calls.append(1))
    quantized(model, "svdquant")
    assert [module.training for module in model] == [True, True, False]
    assert not model.up._forward_pre_hooks
    model(x := torch.randn(1, 128).bfloat16())
    handle.remove()
    model(x)
    assert len(calls) == 2


def test_every_form_of_calibration_gives_the_same_layers():
    exact, tokens = llama(), torch.arange(64).view(2, 32)
    forms = [
        tokens,
        [tokens],
        [(tokens,)],
        iter([{"input_ids": tokens}]),
        lambda model: model(tokens),
    ]
    first, *others = (
        quantized(
            copy.deepcopy(exact),
            "w4a16",
            calibration=form,
            calibration_rows=40,
            filter=lambda name, _: "1.mlp.up" in name,
        ).state_dict()
        for form in forms
    )
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_layer_that_calibration_misses_says_so():
    report = quantize(
        mlp(), "w4a16", calibration=lambda model: model.up(torch.randn(9, 128).bfloat16())
    )
    assert ["not calibrated" in text for text in report.quantized.values()] == [False, True]
    with pytest.warns(UserWarning, match="without calibration"):
        quantize(mlp(), "svdquant")


@pytest.mark.parametrize("symmetric", [True, False])
def test_searched_scales_and_calibration_each_lower_the_error(symmetric):
    linear = nn.Linear(256, 64, False).requires_grad_(False)
    linear.weight.normal_()
    mixing = torch.randn(256, 256) * torch.logspace(0, -2, 256)[:, None]
    samples, unseen = torch.randn(2, 1024, 256) @ mixing

    def error_of(weight):
        return error(unseen @ weight.float().T, linear(unseen))

    nearest = reference.dequantize(
        *reference.quantize(linear.weight, 128, torch.bfloat16, symmetric)
    )
    searched, fitted = (
        ak.nn.W4A16Linear.from_float(linear, 128, symmetric, calibration=calibration).dequantize()[
            0
        ]
        for calibration in (None, samples)
    )
    assert error_of(searched) < error_of(nearest)
    assert error_of(fitted) < 0.7 * error_of(searched)


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("w4a15", {}, "Did you mean 'w4a16'"),
        ("int8", {"rank": 8}, "int8 has no option 'rank'"),
        ("int8", {"calibration": []}, "int8 takes no calibration"),
        ("int8", {"convrot": False, "group_size": 64}, "no effect"),
        ("int8", {"group_size": 128}, r"one of \[256, 64, 16\]"),
        ("svdquant", {"rank": 2000}, "rank must be at most 1024"),
        (
            "svdquant",
            {"alpha": 2, "calibration": torch.ones(1, 128)},
            "alpha should be from 0 to 1",
        ),
        ("w4a16", {"calibration": []}, "calibration is empty"),
        ("w4a16", {"calibration": ["some text"]}, "tokenize text first"),
        (
            "w4a16",
            {"calibration": lambda m: (m.up(torch.ones(1, 128)), m.down(torch.ones(1, 256) / 0))},
            "layer down: .*finite",
        ),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(scheme, options, message):
    model = mlp(dtype=torch.float32)
    with unchanged(model), pytest.raises((ValueError, TypeError), match=message):
        quantize(model, scheme, **options)


def test_bad_models():
    model = mlp()
    model.down.weight.data[3, 3] = torch.nan
    with unchanged(model), pytest.raises(ValueError, match="layer down holds NaN"):
        quantize(model, "int8")
    with pytest.raises(ValueError, match="layer up is on the meta device"):
        quantize(mlp("meta"), "int8")
    with pytest.raises(ValueError, match="itself a linear layer"):
        quantize(model.up, "int8")


def test_quantizing_nothing_is_an_error_that_gives_the_reasons():
    for model in (chain(a=nn.ReLU()), quantized(mlp(), "int8")):
        with pytest.raises(ValueError, match="no float layer that int8 can take"):
            quantize(model, "int8")
    with pytest.raises(ValueError, match="down: the filter left it out"):
        quantize(mlp(), "w4a16", filter=lambda *_: False, calibration=[])


def test_large_weights_outside_linear_layers_are_reported():
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    config = Qwen3MoeConfig(
        vocab_size=64, hidden_size=64, moe_intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=1, num_key_value_heads=1, num_experts=4, num_experts_per_tok=1,
    )  # fmt: skip
    done = ak.nn.SVDQuantLinear.from_float(nn.Linear(64, 64), 64)
    model = chain(text=Qwen3MoeModel(config), image=nn.Conv2d(32, 32, 3), done=done)
    report = quantize(model, "int8")
    experts = "text.layers.0.mlp.experts"
    keys = ["text.embed_tokens.weight", f"{experts}.gate_up_proj", f"{experts}.down_proj"]
    assert list(report.other_weights) == [*keys, "image.weight"]
    assert f"{experts}.down_proj: [4, 64, 32] in Qwen3MoeExperts" in str(report)


@pytest.mark.parametrize(("scheme", "limit"), [("int8", 0.05), ("w4a16", 0.3)])
@torch.no_grad()
def test_what_t5_keeps_in_float32_stays(tmp_path, scheme, limit):
    from transformers import T5Config, T5EncoderModel

    source = T5EncoderModel(
        T5Config(vocab_size=8, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
    )
    name, tokens = "encoder.block.0.layer.1.DenseReluDense.wo", torch.arange(8)[None]
    source.get_submodule(name).weight *= 1e5  # its results pass float16's range, as T5-XXL's do
    source.save_pretrained(tmp_path)
    for dtype, kept in ((torch.float16, [f"text.{name}"]), (torch.bfloat16, [])):
        t5 = T5EncoderModel.from_pretrained(tmp_path, dtype=dtype)
        exact = t5(tokens).last_hidden_state
        report = quantize(chain(text=t5), scheme)
        assert report.skipped == dict.fromkeys(kept, "the model keeps it in float32")
        assert error(t5(tokens).last_hidden_state, exact) < limit


def test_what_diffusers_keeps_in_float32_stays(tmp_path):
    from diffusers import WanTransformer3DModel as Wan

    Wan(
        num_attention_heads=1, attention_head_dim=64, text_dim=64, ffn_dim=64, num_layers=1
    ).save_pretrained(tmp_path)
    report = quantize(Wan.from_pretrained(tmp_path, torch_dtype=torch.bfloat16), "int8")
    kept = [name for name, why in report.skipped.items() if "float32" in why]
    assert kept == [f"condition_embedder.time_embedder.linear_{i}" for i in (1, 2)]
