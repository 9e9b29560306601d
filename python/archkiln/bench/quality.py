"""How far each scheme moves a language model's logits, by the CPU reference of each route.

python -m archkiln.bench.quality [--model NAME] [--text FILE] [--only WORD ...]
"""

import argparse
import copy
import warnings
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from archkiln.nn import SVDQuantLinear, quantize
from archkiln.ops.int8_attention import int8_attention

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A name, the scheme, whether it is calibrated, and its options.
CASES: list[tuple[str, str, bool, dict[str, Any]]] = [
    ("int8, ConvRot", "int8", False, {}),
    ("int8, no rotation", "int8", False, {"convrot": False}),
    ("w4a16, calibrated", "w4a16", True, {}),
    ("w4a16, calibrated, symmetric", "w4a16", True, {"symmetric": True}),
    ("w4a16, plain", "w4a16", False, {}),
    ("w4a16, plain, symmetric", "w4a16", False, {"symmetric": True}),
    ("svdquant, calibrated", "svdquant", True, {}),
    ("svdquant, plain", "svdquant", False, {}),
]
_ATTENTION = "int8 attention"
_WINDOW = 512


def divergence(logits: Tensor, exact: Tensor, tokens: Tensor) -> tuple[float, float, float]:
    """Mean KL(exact || logits) in nats, top-1 agreement, and the perplexity of the tokens."""
    losses, distances = [], []
    for ours, theirs, window in zip(logits, exact, tokens, strict=True):
        ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
        distances.append((theirs.exp() * (theirs - ours)).sum(-1).mean())
        losses.append(nn.functional.nll_loss(ours[:-1], window[1:]))
    agreement = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
    return (
        float(torch.stack(distances).mean()),
        float(agreement),
        float(torch.stack(losses).mean().exp()),
    )


def _int8_attention(
    _: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    scaling: float | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    return int8_attention(q, k, v, scale=scaling, is_causal=True).transpose(1, 2), None


def variants(model: Any, calibration: Tensor, only: list[str]) -> Iterator[tuple[str, nn.Module]]:
    for name, scheme, calibrated, options in CASES:
        if not any(word in name for word in only):
            continue
        twin = copy.deepcopy(model)
        batches = calibration.split(1) if calibrated else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "quantize: without calibration")
            quantize(twin, scheme, calibration=batches, progress=False, **options)
        if scheme != "svdquant":
            yield name, twin
            continue
        for route in ("int8", "w4a4"):
            for layer in twin.modules():
                if isinstance(layer, SVDQuantLinear):
                    layer.preferred_route = route
            yield f"{name}, {route} route", twin
    if any(word in _ATTENTION for word in only):
        import_module("transformers").AttentionInterface.register("int8_reference", _int8_attention)
        twin = copy.deepcopy(model)
        twin.set_attn_implementation("int8_reference")
        yield _ATTENTION, twin


def _windows(tokenizer: Any, text: str, count: int, what: str) -> Tensor:
    tokens: Tensor = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < count * _WINDOW:
        raise SystemExit(f"{what} has {len(tokens)} tokens, and {count * _WINDOW} are needed")
    return tokens[: count * _WINDOW].view(count, _WINDOW)


def reference_prose(which_half: int) -> str:
    """Paragraphs of the language reference that every Python carries, without code or grammar."""
    topics = import_module("pydoc_data.topics").topics
    paragraphs = [part for name in sorted(topics) for part in topics[name].split("\n\n")]
    prose = [
        " ".join(part.split()) for part in paragraphs if part[:1].isalpha() and len(part) > 200
    ]
    unique = list(dict.fromkeys(prose))
    half = len(unique) // 2
    return "\n\n".join(unique[which_half * half :][:half:4])


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m archkiln.bench.quality", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to measure on")
    parser.add_argument("--calibration", type=Path, help="a UTF-8 file to calibrate on")
    parser.add_argument(
        "--windows", type=int, default=2, help=f"of {_WINDOW} tokens, to measure on"
    )
    parser.add_argument("--calibration-windows", type=int, default=4)
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name has such a word")
    given = parser.parse_args(arguments)

    transformers = import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    text = given.text.read_text("utf-8-sig") if given.text else reference_prose(0)
    tokens = _windows(tokenizer, text, given.windows, "the text")
    text = given.calibration.read_text("utf-8-sig") if given.calibration else reference_prose(1)
    calibration = _windows(tokenizer, text, given.calibration_windows, "the calibration text")

    def logits(of: nn.Module) -> Tensor:
        return torch.cat([of(window).logits for window in tokens.split(1)])

    def report(name: str, found: Tensor) -> None:
        distance, agreement, perplexity = divergence(found, exact, tokens)
        print(f"| {name} | {distance:.4f} | {agreement:.1%} | {perplexity:.2f} |", flush=True)

    print("| Scheme | KL | Top-1 agreement | Perplexity |\n|---|---|---|---|")
    report("float32", exact := logits(model))
    for name, variant in variants(model, calibration, given.only):
        report(name, logits(variant))


if __name__ == "__main__":
    main()
