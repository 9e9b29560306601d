"""Whole models, eager and compiled, with their peak memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch

from archkiln.bench.models import Contest, Wrap, block, decode, unwrapped
from archkiln.bench.suite import Result, Shape, Suite, check_errors
from archkiln.bench.timers import Call, call_microseconds, device_microseconds, working_bytes

MODES: dict[str, Wrap] = {
    "eager": unwrapped,
    "compiled": partial(torch.compile, fullgraph=True, dynamic=False),
}
TOLERANCE = 0.05

Timer = Callable[[Mapping[str, Call]], dict[str, float]]


def _compare(label: str, contest: Contest, timer: Timer) -> Iterator[Result]:
    torch.compiler.reset()  # or torch's limit on recompiling would count earlier shapes
    held = {name: side.held_bytes() for name, side in contest.sides.items()}
    calls = {
        mode: {name: side.build(wrap) for name, side in contest.sides.items()}
        for mode, wrap in MODES.items()
    }
    errors = {mode: {n: contest.error_of(c()) for n, c in calls[mode].items()} for mode in MODES}
    for mode in MODES:
        check_errors(f"{label} {mode}", errors[mode], TOLERANCE)
    for mode in MODES:
        peaks = {name: held[name] + working_bytes(call) for name, call in calls[mode].items()}
        yield Result(f"{label} {mode}", timer(calls[mode]), errors[mode], peak_bytes=peaks)


def _in_a_graph(calls: Mapping[str, Call]) -> dict[str, float]:
    return device_microseconds({name: [call] for name, call in calls.items()})


def _block(shapes: Sequence[Shape], dtype: torch.dtype) -> Iterator[Result]:
    for shape in shapes:
        label = "x".join(map(str, shape))
        yield from _compare(label, block.contest(shape, dtype), call_microseconds)


def _decode(shapes: Sequence[Shape], dtype: torch.dtype) -> Iterator[Result]:
    for shape in shapes:
        for head, quantized in (("float", False), ("4-bit", True)):
            label = f"{'x'.join(map(str, shape))} {head} head"
            yield from _compare(label, decode.contest(shape, dtype, "cuda", quantized), _in_a_graph)


SUITES = {
    "block": Suite(
        "A block of MiniMax H3's size: tokens, width, heads and MLP width",
        "LxWxHxF",
        [(14850, 5376, 56, 14336)],
        _block,
    ),
    "decode": Suite(
        "A step of Qwen3-8B's shape: layers, width, heads, MLP width, vocabulary and context",
        "NxWxHxFxVxL",
        [(36, 4096, 32, 12288, 151936, 1024)],
        _decode,
    ),
}
