"""Builds candidates and races them in a worker. Whichever fails is discarded, with the reason."""

import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from archkiln.compiler.model import Kernel, Schedule
from archkiln.compiler.plan import Instance, Plan
from archkiln.errors import ArchkilnError, DeclarationError
from archkiln.isolation import Worker, WorkerError
from archkiln.tuning.candidates import describe, instance_of, reason_of
from archkiln.tuning.dispatch import Dispatch, Site
from archkiln.tuning.images import Image, ImageCache
from archkiln.tuning.workload import Trial

# The microseconds that the emulator's launches took.
Clock = Callable[[Sequence[Any]], float]
HOPELESS = 1.25  # a candidate this much slower is timed only once
_VERBS = {"wrong": "gives another result", "hung": "hangs", "crashed": "crashes"}
_PREPARING = 10  # times the timeout, since it draws every set of inputs


@dataclass(frozen=True)
class Card:
    name: str
    target: str
    units: int
    driver: str


@dataclass(frozen=True)
class Timing:
    """Microseconds for the whole call, and the relative noise in their ratio."""

    before: float
    after: float
    noise: float

    @property
    def ratio(self) -> float:
        return self.after / self.before


def modelled_microseconds(launches: Sequence[Any]) -> float:
    return float(sum(launch.estimate.seconds for launch in launches) * 1e6)


def build_images(cache: ImageCache, instances: Iterable[Instance], jobs: int) -> dict[str, Image]:
    named = {instance.name: instance for instance in instances}
    pool = ThreadPoolExecutor(jobs)
    try:
        images = pool.map(cache.get, named.values())
        shown = tqdm(images, "compiling", len(named), disable=len(named) < 2, mininterval=1)
        return dict(zip(named, shown, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


class Races:
    def __init__(
        self, worker: Worker, plan: Plan, op: str, cache: ImageCache, jobs: int, timeout: float
    ) -> None:
        self._worker, self._plan, self._cache = worker, plan, cache
        self._jobs, self._timeout, self._dispatch = jobs, timeout, Dispatch(plan)
        self._kernels = {kernel.name: kernel for kernel in plan.kernels if kernel.op == op}
        self._instances: dict[tuple[Any, ...], Instance | str] = {}
        self._loaded: set[str] = set()
        self._prepared: Site | None = None
        self._too_large: set[Trial] = set()
        self.images: dict[str, Image] = {}
        self.discarded: dict[str, dict[str, str]] = {name: {} for name in self._kernels}

    def sites(self, trial: Trial) -> list[Site]:
        """The launches of the op's own kernels."""
        launched = self._call(_PREPARING, "trace", trial)
        return [
            self._dispatch.site(trial, position, self._kernels[name], values)
            for position, (name, values) in enumerate(launched)
            if name in self._kernels
        ]

    def instance(self, site: Site, schedule: Schedule) -> Instance | str:
        """Or why it does not fit the target."""
        codes = {axis.name: site.values[axis.name] for axis in site.kernel.template}
        key = (site.kernel.name, schedule.name, *codes.values())
        if key not in self._instances:
            target, matrix = self._plan.targets[0], self._plan.matrix
            try:
                self._instances[key] = instance_of(site.kernel, schedule, codes, target, matrix)
            except DeclarationError as error:
                self._instances[key] = reason_of(error)
        return self._instances[key]

    def build(self, wanted: Iterable[tuple[Site, Schedule]]) -> None:
        instances = (self.instance(site, schedule) for site, schedule in wanted)
        missing = [i for i in instances if isinstance(i, Instance) and i.name not in self.images]
        self.images |= build_images(self._cache, missing, self._jobs)

    def is_discarded(self, kernel: Kernel, schedule: Schedule) -> bool:
        return describe(schedule.variant, schedule.parameters) in self.discarded[kernel.name]

    def race(self, site: Site, schedule: Schedule, rounds: int) -> Timing | None:
        """None if the schedule cannot run here. If that is its fault, it is now discarded."""
        instance, today = self.instance(site, schedule), self.instance(site, site.today)
        if isinstance(instance, str) or self.is_discarded(site.kernel, schedule):
            return None
        if site.trial in self._too_large:
            return None
        assert isinstance(today, Instance)
        self.build([(site, site.today), (site, schedule)])
        if problem := self.images[today.name].problem:
            raise ArchkilnError(f"today's choice, {today.name}, {problem}")
        if not (problem := self.images[instance.name].problem):
            try:
                self._prepare(site, today)
                self._load(instance)
                timing: Timing = self._call(1, "race", instance.name, site.kernel.same_bits, rounds)
                return timing
            except WorkerError as error:
                if error.kind == "refused":
                    tqdm.write(f"skipped {site.trial}: {error}", sys.stderr)
                    self._too_large.add(site.trial)
                    return None
                detail = str(error).partition("\n")[0]
                problem = f"{_VERBS[error.kind]} at {site.trial}: {detail}"
        self.discarded[site.kernel.name][describe(schedule.variant, schedule.parameters)] = problem
        return None

    def _prepare(self, site: Site, today: Instance) -> None:
        if site is not self._prepared:
            self._prepared = None
            try:
                self._load(today)
                self._call(_PREPARING, "prepare", site.trial, site.position, today.name)
            except WorkerError as error:
                if error.kind == "refused":
                    raise
                raise ArchkilnError(f"today's choice fails at {site.trial}: {error}") from None
            self._prepared = site

    def _load(self, instance: Instance) -> None:
        if instance.name not in self._loaded:
            (build,) = instance.builds.values()
            described = (instance.kernel.name, instance.schedule, build.shared_bytes)
            self._call(1, "load", instance.name, *described, self.images[instance.name].code)
            self._loaded.add(instance.name)

    def _call(self, patience: int, method: str, *arguments: Any) -> Any:
        try:
            return self._worker.call(patience * self._timeout, method, *arguments)
        except WorkerError as error:
            if error.kind in ("crashed", "hung"):
                self._loaded, self._prepared = set(), None
            raise
