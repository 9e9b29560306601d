"""One run of `archkiln tune`, from a project's folder to its tuned file."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from archkiln.compiler import jobs
from archkiln.compiler.matrix import MATRIX_FILE, Target, load_matrix
from archkiln.compiler.model import Launch, Schedule
from archkiln.compiler.op_file import load_ops
from archkiln.compiler.origin import commit_of
from archkiln.compiler.plan import OPS_FOLDER, Instance, Plan, make_plan
from archkiln.compiler.tables import FORMAT, Table
from archkiln.compiler.tuned import TUNED_FOLDER, read_tuned, tuned_paths
from archkiln.errors import ArchkilnError, DeclarationError
from archkiln.expressions import DTYPE_CODES
from archkiln.files import replace_file
from archkiln.isolation import Worker
from archkiln.names import parse_shapes, suggest
from archkiln.tuning.candidates import describe, find_candidates, instance_of, template_codes
from archkiln.tuning.images import ImageCache
from archkiln.tuning.races import Card, Clock, Races, build_images, modelled_microseconds
from archkiln.tuning.record import Json, merged, rule_of, toml_text, with_comments
from archkiln.tuning.search import Search
from archkiln.tuning.workload import load_workload


@dataclass(frozen=True)
class Settings:
    shapes: tuple[str, ...] = ()
    max_candidates: int = 64
    max_new: int = 6
    held_out: int = 8
    timeout: float = 30
    seconds: float = math.inf
    jobs: int = 0
    cache: Path | None = None
    fresh: bool = False
    every_card: bool = False
    write: bool = True
    emulate: str = ""
    clock: Clock = modelled_microseconds


class Session:
    def __init__(self, project: Path, op: str, settings: Settings) -> None:
        self._project, self._settings, self._ops = project, settings, project / OPS_FOLDER
        self._matrix = load_matrix(project / MATRIX_FILE)
        self._package = _package_of(project)
        # With no tuned file, so that one that no longer fits can still be replaced.
        self._untuned = load_ops(self._ops, self._matrix, [])
        owners = {name: x.op for x in self._untuned.values() for name in (x.name, x.op)}
        if op.lower() not in owners:
            raise DeclarationError(
                f"unknown op {op!r}. {suggest(op, sorted(set(owners.values())))}"
            )
        self._op = owners[op.lower()]

    def tune(self) -> Json:
        settings = self._settings
        arguments = (self._package, self._op, self._untuned, settings.emulate, settings.clock)
        with Worker(partial(_racer, *arguments)) as worker:
            card, workload = worker.call(settings.timeout, "describe")
            if shapes := parse_shapes(settings.shapes, "x".join(workload.axes), self._op):
                workload = replace(workload, shapes=list(dict.fromkeys(shapes)))
            (target,) = self._matrix.select(card.target)
            path, old, others = self._files(card)
            plan = self._plan(target, [*others, *([Table(path, "", old)] if old else [])])
            candidates, report = self._candidates(plan)
            cache, count = self._cache(target), self._jobs(target)
            races = Races(worker, plan, self._op, cache, count, settings.timeout)
            search = Search(races, workload, candidates, settings.held_out, settings.max_new)
            findings = search.run(settings.seconds)

        setting = {
            "device": card.name,
            "driver": card.driver,
            "toolchain": ", ".join(sorted({image.compiler for image in races.images.values()})),
            "commit": commit_of(self._project),
            "date": date.today().isoformat(),
        }
        units = {} if settings.every_card else {"units": card.units}
        content = {"format": FORMAT, "target": target.name, **units}
        content |= merged(old, findings, races, setting, alone=not others)
        written = settings.write and (bool(findings) or (settings.fresh and path.is_file()))
        if written and content["kernels"]:
            self._plan(target, [*others, Table(path, "", content)])  # the next build can use it
            before = path.read_text(encoding="utf-8-sig") if old else ""
            replace_file(path, with_comments(toml_text(content), before))
        elif written:
            path.unlink(missing_ok=True)

        for name, kernel in report.items():
            own = (finding for finding in findings if finding.range.wins[0].kernel.name == name)
            kernel["discarded"] |= races.discarded[name]
            kernel["rules"] = [rule_of(finding, races, "") for finding in own]
            kernel["unconfirmed"] = [
                {"call": str(site.trial), "candidate": best, "ratio": round(timing.ratio, 3)}
                for site, best, timing in search.unconfirmed(findings)
                if site.kernel.name == name
            ]
            kernel["shapes"] = [
                {
                    "call": str(site.trial),
                    "today": site.today.name,
                    "microseconds": next(iter(timings.values())).before,
                    "ratios": {n: round(timing.ratio, 3) for n, timing in timings.items()},
                }
                for site, timings in search.screened.items()
                if site.kernel.name == name
            ]
        outcome: Json = {"file": str(path), "written": written, "cut_short": search.cut_short}
        outcome["kernels"] = report
        return {"op": self._op, "target": target.name, "units": card.units, **setting, **outcome}

    def compile_only(self, typed: str) -> Json:
        """Fills the cache, with no GPU. Other types than the workload's are left out."""
        targets = self._matrix.select(typed)
        if len(targets) != 1:
            raise DeclarationError(f"--compile-for takes one target, not {typed!r}")
        plan = self._plan(targets[0], [] if self._settings.fresh else None)
        candidates, report = self._candidates(plan)
        dtypes = {DTYPE_CODES[name] for name in load_workload(self._package, self._op).dtypes}
        instances: list[Instance] = []
        for kernel in (kernel for kernel in plan.kernels if kernel.name in candidates):
            for codes in template_codes(kernel):
                if all(codes[axis.name] in dtypes for axis in kernel.template if axis.is_dtype):
                    for schedule in candidates[kernel.name]:
                        with suppress(DeclarationError):  # it fits with other template values
                            made = instance_of(kernel, schedule, codes, targets[0], self._matrix)
                            instances.append(made)
        images = build_images(self._cache(targets[0]), instances, self._jobs(targets[0]))
        for instance in instances:
            if problem := images[instance.name].problem:
                candidate = describe(instance.schedule.variant, instance.schedule.parameters)
                report[instance.kernel.name]["discarded"][candidate] = problem
        return {"op": self._op, "target": targets[0].name, "kernels": report}

    def _files(self, card: Card) -> tuple[Path, Json, list[Table]]:
        """The file to write, what it holds, and the other files that today's choice follows."""
        units = 0 if self._settings.every_card else card.units
        name = f"{card.target}-{units}.toml" if units else f"{card.target}.toml"
        path, old, others = self._ops / self._op / TUNED_FOLDER / name, {}, []
        paths = (found for found in tuned_paths(self._ops) if found.parent == path.parent)
        tables = [
            Table.read(found) for found in paths if not (self._settings.fresh and found == path)
        ]
        for file in read_tuned(tables, self._matrix):
            if (file.target, file.units) == (card.target, units):
                path, old = file.table.path, file.table.items
            elif file.table.path == path:
                raise DeclarationError(f"{path} is for other cards than its name says. Rename it.")
            elif file.target == card.target and (units or not file.units):
                others.append(file.table)
        return path, {} if self._settings.fresh else old, others

    def _plan(self, target: Target, tuned: list[Table] | None) -> Plan:
        launches = self._untuned if tuned == [] else load_ops(self._ops, self._matrix, tuned)
        return make_plan(self._matrix, launches, [target], self._op)

    def _candidates(self, plan: Plan) -> tuple[dict[str, list[Schedule]], Json]:
        candidates, report = {}, {}
        for kernel in (kernel for kernel in plan.kernels if kernel.op == self._op):
            found, discarded, untried = find_candidates(
                kernel, plan.targets[0], self._matrix, self._settings.max_candidates
            )
            candidates[kernel.name] = found
            report[kernel.name] = {
                "candidates": {s.name: describe(s.variant, s.parameters) for s in found},
                "discarded": discarded,
                "untried": untried,
            }
        return candidates, report

    def _cache(self, target: Target) -> ImageCache:
        here = Path(__file__).parents[1]
        roots = [self._project] if self._package == "archkiln" else []
        roots += [here / "share", here.parents[1]]  # installed, or in a checkout
        include = next(root / "src" for root in roots if (root / "src/device").is_dir())
        folder = self._settings.cache or self._project / "build" / "tune"
        return ImageCache(folder, self._ops / self._op, include, self._matrix, target)

    def _jobs(self, target: Target) -> int:
        job_mib = self._matrix.toolchains[target.backend].job_mib
        usable = jobs.job_count(jobs.usable_cores(), jobs.usable_memory(), job_mib)
        return self._settings.jobs or usable


def _racer(package: str, op: str, launches: dict[str, Launch], emulate: str, clock: Clock) -> Any:
    """Only the worker imports torch."""
    return import_module("archkiln.tuning.racer").Racer(package, op, launches, emulate, clock)


def _package_of(project: Path) -> str:
    path = project / "CMakeLists.txt"
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if found := re.search(r'(?im)^\s*archkiln_add_module\s*\(\s*PACKAGE\s+"?(\w+)', text):
        return found[1]
    raise ArchkilnError(f"{path} has no line `archkiln_add_module(PACKAGE NAME)`")
