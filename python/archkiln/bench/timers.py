"""Timers. Contenders take turns in ABBA order, so that drift in clocks falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Call = Callable[[], Any]

_GRAPH_MICROSECONDS = 2000
_MOST_CALLS = 256


def abba(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name in [*timers, *reversed(list(timers))]:
            samples[name].append(timers[name]())
    return {name: statistics.median(values) for name, values in samples.items()}


def sets_for_cold_cache(bytes_read: int) -> int:
    """How many sets of inputs it takes for L2 to have lost one before its next turn."""
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return int(min(_MOST_CALLS, max(2, -(-2 * cache // bytes_read))))


def device_microseconds(
    contenders: Mapping[str, Sequence[Call]], rounds: int = 4
) -> dict[str, float]:
    """Each contender has one call for each set of inputs. They are replayed in a graph."""
    return abba({name: _graph_timer(calls) for name, calls in contenders.items()}, rounds)


def host_microseconds(contenders: Mapping[str, Call], rounds: int = 20) -> dict[str, float]:
    """The calls are too few to fill the launch queue, so nothing waits for the GPU."""

    def timer(call: Call, count: int = 100) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count * 1e6

    return abba({name: _bound(timer, call) for name, call in contenders.items()}, rounds)


def call_microseconds(
    contenders: Mapping[str, Call], calls: int = 8, rounds: int = 2
) -> dict[str, float]:
    """Long calls made back to back, as a program would, with whatever gaps the host leaves."""

    def timer(call: Call) -> float:
        api: Any = torch.cuda
        start, end = api.Event(True), api.Event(True)
        # The clocks first settle to this contender's power draw.
        for _ in range(calls):
            call()
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / calls

    return abba({name: _bound(timer, call) for name, call in contenders.items()}, rounds)


def working_bytes(call: Call) -> int:
    """The most that torch has allocated during a call, beyond what it had before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _bound(timer: Callable[[Call], float], call: Call) -> Callable[[], float]:
    timer(call)
    return lambda: timer(call)


def _graph_timer(calls: Sequence[Call]) -> Callable[[], float]:
    calls[0]()
    once = replay_timer(calls, 1)
    laps = min(round(_GRAPH_MICROSECONDS / once() / len(calls)), _MOST_CALLS // len(calls))
    return replay_timer(calls, laps) if laps > 1 else once


def replay_timer(calls: Sequence[Call], laps: int) -> Callable[[], float]:
    api: Any = torch.cuda
    graph, start, end = api.CUDAGraph(), api.Event(True), api.Event(True)
    # Outputs are kept for a lap, or each call would write over the last one's lines in L2.
    outputs: list[Any] = [None] * len(calls)
    with torch.cuda.graph(graph):
        for _ in range(laps):
            for index, call in enumerate(calls):
                outputs[index] = None
                outputs[index] = call()

    def timer() -> float:
        # The untimed replay keeps the GPU busy while the timed one is submitted.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / (laps * len(calls))

    timer()
    return timer
