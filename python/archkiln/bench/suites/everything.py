"""Suites that look for weak spots: every function's options and shapes, and every interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import archkiln.launch as launch
from archkiln.bench.probes import PROBES, Inputs, Probe, Source
from archkiln.bench.suite import OURS, PEER, Result, Shape, Suite, relative_error, sampled_rows
from archkiln.bench.timers import (
    Call,
    call_microseconds,
    device_microseconds,
    sets_for_cold_cache,
)
from archkiln.runtime.module import module_of

# Sol's routes differ by whole blocks, and two int8 quantizers by a step in some codes.
_MOST_DISAGREEMENT = 0.25
_MOST_SETS = 16


def _bound(function: Callable[..., Any], inputs: Inputs) -> Call:
    return partial(function, *inputs[0], **inputs[1])


def _sample(result: Any) -> Tensor:
    first: Tensor = tree_leaves(result)[0]
    return sampled_rows(first.flatten(0, -2)).clone()


def _agreeing_rival(probe: Probe, draw: Callable[[], Inputs]) -> tuple[Any, str]:
    """comfy-kitchen's function if it gives our result on these inputs, and otherwise a remark."""
    if (rival := probe.rival()) is None:
        return None, ""
    samples = []
    for function in (probe.ours(), rival):
        torch.manual_seed(0)  # each has its own inputs, which an in-place function writes
        try:
            samples.append(_sample(_bound(function, draw())()))
        except (RuntimeError, TypeError, ValueError):
            if function is not rival:
                raise
            return None, f" ({PEER} refuses)"
    if samples[0].dtype is torch.int8 and "svdquant" in probe.function:
        samples = [pairs >> 4 for pairs in samples]
    agrees = relative_error(*samples) <= _MOST_DISAGREEMENT
    return (rival, "") if agrees else (None, f" ({PEER} differs)")


def cases(probe: Probe, source: Source) -> Iterator[tuple[str, Callable[[], Inputs]]]:
    varied = [(probe.shapes[1], f" {name}", options) for name, options in probe.options.items()]
    for shape, name, options in [*((shape, "", {}) for shape in probe.shapes), *varied]:
        label = f"{probe.function} {'x'.join(map(str, shape))}{name}"
        yield label, partial(probe.draw, source, *shape, **options)


def _sweep(shapes: Sequence[Shape], dtype: torch.dtype) -> Iterator[Result]:
    for probe in PROBES:
        for label, draw in cases(probe, Source(dtype, "cuda")):
            rival, remark = _agreeing_rival(probe, draw)
            sets = [draw()]
            size = sum(leaf.nbytes for leaf in tree_leaves(sets) if isinstance(leaf, Tensor))
            sets += [draw() for _ in range(min(sets_for_cold_cache(size), _MOST_SETS) - 1)]
            functions = {OURS: probe.ours()} | ({PEER: rival} if rival else {})
            calls = {name: [_bound(f, inputs) for inputs in sets] for name, f in functions.items()}
            if probe.function.startswith("sol"):  # some of comfy-kitchen's cannot be captured
                times = call_microseconds({name: c[0] for name, c in calls.items()}, 2, rounds=1)
            else:
                times = device_microseconds(calls, rounds=1)
            yield Result(label + remark, times)


def raw_launches(call: Call) -> list[Call]:
    """What a call asks of `archkiln.launch`. Its buffers are freed, but not given back."""
    made: list[Call] = []

    def recorded(function: Callable[..., Any], *arguments: Any, **named: Any) -> None:
        made.append(partial(function, *arguments, **named))
        made[-1]()

    with ExitStack() as stack:
        for name in module_of().manifest.data["functions"]:
            stack.enter_context(
                patch.object(launch, name, partial(recorded, getattr(launch, name)))
            )
        call()
    return made


def _interfaces(shapes: Sequence[Shape], dtype: torch.dtype) -> Iterator[Result]:
    api: Any = torch.cuda
    # One form of RoPE that returns tensors, and one that writes in place.
    for probe in (p for p in PROBES if "rope" not in p.function or len(p.shapes) > 2):
        for label, draw in [*cases(probe, Source(dtype, "cuda"))][:2]:
            rival, _ = _agreeing_rival(probe, draw)
            # torch.compile loses track of views that were made in inference mode, and are written.
            with torch.inference_mode(False):
                (x, *rest), options = inputs = draw()
            eager = _bound(probe.ours(), inputs)
            # No other tensor comes from this pool, so the raw launches may keep writing there.
            pool = api.MemPool()
            with api.use_mem_pool(pool):
                launches = raw_launches(eager)
            calls: dict[str, Call] = {"function": eager, "raw": partial(_call_each, launches)}
            if probe.module:
                calls["module"] = partial(probe.module(*rest, **options), x)
            torch.compiler.reset()
            calls["compiled"] = _bound(torch.compile(probe.ours(), fullgraph=True), inputs)
            with api.graph(graph := api.CUDAGraph()):
                eager()
            calls["graph"] = graph.replay
            if rival:
                calls[PEER] = _bound(rival, inputs)
            yield Result(label, call_microseconds(calls, calls=20, rounds=2))


def _call_each(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


SUITES = {
    "sweep": Suite("Every function, at untuned shapes and with each option", "", [], _sweep),
    "interfaces": Suite("Calls back to back, host included, by interface", "", [], _interfaces),
}
