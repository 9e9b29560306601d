"""The process that has the GPU. It runs a workload's calls with one launch swapped."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from archkiln.bench.suite import relative_error
from archkiln.bench.timers import Call, abba, replay_timer, sets_for_cold_cache
from archkiln.compiler.emit.signatures import with_placement
from archkiln.compiler.model import Launch, Schedule
from archkiln.errors import ArchkilnError, UnsupportedError
from archkiln.runtime.module import HOST, module_of, use_served_gpu
from archkiln.tuning.dispatch import Values, evaluate
from archkiln.tuning.launcher import Launcher
from archkiln.tuning.races import HOPELESS, Card, Clock, Timing
from archkiln.tuning.workload import Trial, Workload, load_workload

_GRAPH_MICROSECONDS = 250
_MOST_CALLS = 64
_WORST_ELEMENT = 16  # tolerances, of its own size plus the typical one

Timer = Callable[[], float]


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UnsupportedError("it does not fit the GPU's memory") from None


class Racer:
    def __init__(
        self, package: str, op: str, launches: dict[str, Launch], emulate: str, clock: Clock
    ) -> None:
        self._stack, self._clock, self._emulator = ExitStack(), clock, None
        self._launches, self._module = launches, module_of(package)
        self._intercept(package)
        self._workload = load_workload(package, op)
        if emulate:
            from archkiln.emulator.session import device

            torch.set_num_threads(1)
            self._emulator = self._stack.enter_context(device(emulate, package=package))
            self._device, self._index = "cpu", HOST
        elif torch.cuda.is_available():
            use_served_gpu(package)
            self._device, self._index = "cuda", torch.cuda.current_device()
            torch.zeros(1, device="cuda")  # makes the device's context current
        else:
            raise ArchkilnError(f"tuning needs a GPU, and torch {torch.__version__} sees none")
        self._opened = self._module.open(self._index, op)
        manifest = self._module.manifest.data
        if manifest["cross_run"]:
            raise ArchkilnError(f"the installed {package} is a cross-run. Install a plain build.")
        self._known = {n: int(n in self._opened.target["features"]) for n in manifest["features"]}
        self._known["units"] = self._opened.units
        self._launchers: dict[str, Launcher] = {}
        self._launched: list[tuple[str, Values]] = []
        self._swapped: tuple[int, str] | None = None  # None launches nothing
        self._trial: Trial | None = None
        self._stack.enter_context(torch.no_grad())

    def describe(self) -> tuple[Card, Workload]:
        info, driver = self._module.describe(self._index), self._opened.driver
        version = f"{driver.backend} {driver.version()}"
        card = Card(info.name, self._opened.target["name"], info.units, version)
        # Its `draw` need not be picklable, and would make the other process import torch.
        return card, replace(self._workload, draw=partial)

    @_within_memory()
    def trace(self, trial: Trial) -> list[tuple[str, Values]]:
        """Each kernel that the call would launch, with its arguments."""
        self._run(self._draw(trial), None)
        return self._launched

    def load(self, name: str, kernel: str, schedule: Schedule, shared: int, code: bytes) -> None:
        arguments = self._launches[kernel].steps[0].kernel.arguments
        driver = self._opened.driver
        self._launchers[name] = Launcher(driver, name, arguments, schedule, shared, code)

    @_within_memory()
    def prepare(self, trial: Trial, position: int, today: str) -> None:
        if trial != self._trial:
            self._trial, self._sets = None, list[partial[Any]]()
            self._baseline: Timer | None = None
            torch.manual_seed(0)
            first = self._draw(trial)
            self._require_comparable(first, (position, today))
            size = sum(tensor.nbytes for tensor in _tensors((first.args, first.keywords)))
            count = 2 if self._emulator else sets_for_cold_cache(max(1, size))
            self._sets = [first, *(self._draw(trial) for _ in range(count - 1))]
            self._trial = trial
        self._position, self._today, self._laps = position, today, 1
        self._expected = _tensors(self._run(self._sets[0], (position, today)))
        self._baseline = self._timer(today)
        if not self._emulator:
            calls = min(_GRAPH_MICROSECONDS / self._baseline(), _MOST_CALLS)
            self._laps = max(1, round(calls / len(self._sets)))
            self._baseline = self._timer(today) if self._laps > 1 else self._baseline

    @_within_memory()
    def race(self, name: str, same_bits: bool, rounds: int) -> Timing:
        """More than one round also races today's choice against itself, to measure the noise."""
        assert self._baseline
        if not self._emulator:
            # Memory that the candidate fails to write then holds another input's results.
            self._run(self._sets[1], (self._position, self._today))
        found = _tensors(self._run(self._sets[0], (self._position, name)))
        for ours, theirs in zip(found, self._expected, strict=True):
            _require_same(ours, theirs, 0 if same_bits else self._workload.tolerance)
        del found, ours

        timers = {"today": self._baseline, "candidate": self._timer(name)}
        if rounds > 1:
            timers["again"] = self._timer(self._today)
        elif (once := timers["candidate"]()) > HOPELESS * (usual := self._baseline()):
            return Timing(usual, once, 0)
        samples = [abba(timers, 1) for _ in range(rounds)]
        ratios = [sample["candidate"] / sample["today"] for sample in samples]
        drift = median(abs(s.get("again", s["today"]) / s["today"] - 1) for s in samples)
        before = median(sample["today"] for sample in samples)
        return Timing(before, before * median(ratios), max(drift, (max(ratios) - min(ratios)) / 2))

    def _draw(self, trial: Trial) -> partial[Any]:
        placed = {"dtype": getattr(torch, trial.dtype), "device": self._device}
        call: partial[Any] = self._run(
            partial(self._workload.draw, *trial.shape, **placed, **dict(trial.options)), None
        )
        if self._launched:
            raise ArchkilnError(
                f"the workload's `draw` calls {self._launched[0][0]}, which does not run there. "
                "Make the inputs with torch."
            )
        return call

    def _require_comparable(self, call: partial[Any], swapped: tuple[int, str]) -> None:
        """Otherwise any candidate would seem to give today's result."""
        inputs = _tensors((call.args, call.keywords))
        before = [_bytes(tensor).clone() for tensor in inputs]
        if not _tensors(self._run(call, swapped)):
            raise ArchkilnError("the workload's call returns no tensor. Return its results.")
        if not all(map(torch.equal, map(_bytes, inputs), before)):
            raise ArchkilnError("the workload's call writes to an input. Let it work on a copy.")

    def _run(self, call: Call, swapped: tuple[int, str] | None) -> Any:
        self._launched, self._swapped = [], swapped
        return call()

    def _timer(self, name: str) -> Timer:
        calls = [partial(self._run, call, (self._position, name)) for call in self._sets]
        if self._emulator is None:
            return replay_timer(calls, self._laps)
        self._emulator.launches.clear()
        calls[0]()
        return partial(self._clock, list(self._emulator.launches))

    def _intercept(self, package: str) -> None:
        """Before the wrappers are imported, since they may keep the functions that they call."""
        try:
            extension = import_module(f"{package}.launch")
        except ModuleNotFoundError as error:
            raise ArchkilnError(f"{error}. Build the project, and install its wheel.") from None
        built = self._module.manifest.data["functions"]
        self._real = {}
        for name, launch in self._launches.items():
            if list(built.get(name, {}).get("arguments", [])) != [a.name for a in launch.arguments]:
                raise ArchkilnError(
                    f"the installed {package} has another {name} than this project. Build the "
                    "project, and install its wheel."
                )
            self._real[name] = getattr(extension, name)
            order = with_placement(launch, lambda some: [a.name for a in some], "device", "stream")
            defaults = dict.fromkeys(order, 0) | {a.name: a.default or 0 for a in launch.arguments}
            setattr(extension, name, partial(self._call, launch, defaults))

    def _call(self, launch: Launch, defaults: dict[str, Any], /, *given: Any, **named: Any) -> None:
        values = self._known | defaults | dict(zip(defaults, given, strict=False)) | named
        if self._swapped is None:
            for rule in launch.rules:
                if not evaluate(rule.condition, values):
                    raise UnsupportedError(f"{launch.name}: {rule.reason}")
        for step in (step for step in launch.steps if evaluate(step.when, values)):
            arguments = {name: evaluate(value, values) for name, value in step.values.items()}
            if evaluate(step.kernel.empty, own := self._known | arguments):
                continue
            if self._swapped and self._swapped[0] == len(self._launched):
                self._launchers[self._swapped[1]](own, values["stream"])
            elif self._swapped:
                placed = {"device": values["device"], "stream": values["stream"]}
                self._real[step.kernel.name](**arguments, **placed)
            self._launched.append((step.kernel.name, own))


def _tensors(nested: Any) -> Sequence[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(-1).contiguous().view(torch.uint8)


def _require_same(found: Tensor, expected: Tensor, tolerance: float) -> None:
    if torch.equal(_bytes(found), _bytes(expected)):
        return
    if not tolerance:
        raise AssertionError("its bits differ")
    if not (error := relative_error(found, expected)) <= tolerance:
        raise AssertionError(f"it is off by {error:.2g}")
    # One bad element could hide in the norm of many.
    size = expected.float().abs()
    gap = (found.float() - expected.float()).abs()
    if not (gap <= _WORST_ELEMENT * tolerance * (size + size.mean())).all():
        raise AssertionError("some elements are far off")
