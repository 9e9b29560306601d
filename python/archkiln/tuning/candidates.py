"""The schedules that an op file allows a kernel on one target."""

import re
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from itertools import product

from archkiln.compiler.matrix import Matrix, Target
from archkiln.compiler.model import Family, Kernel, Schedule
from archkiln.compiler.plan import Instance, fit, known_values
from archkiln.compiler.tables import Table
from archkiln.errors import DeclarationError
from archkiln.names import tuned_name

Parameters = dict[str, int]


def instance_of(
    kernel: Kernel, schedule: Schedule, codes: dict[str, int], target: Target, matrix: Matrix
) -> Instance:
    """Raises DeclarationError if it exceeds the target's limits."""
    labels = {
        axis.name: label
        for axis in kernel.template
        for label, code in (axis.values or {}).items()
        if code == codes[axis.name]
    }
    instance = Instance(kernel, schedule, labels)
    instance.builds[target.name] = fit(schedule, target, known_values(instance, target, matrix))
    return instance


def template_codes(kernel: Kernel) -> Iterator[dict[str, int]]:
    for codes in product(*((axis.values or {}).values() for axis in kernel.template)):
        yield {axis.name: code for axis, code in zip(kernel.template, codes, strict=True)}


def reason_of(error: DeclarationError) -> str:
    """Without the place and the advice, which are for schedules that someone wrote."""
    return re.sub(r"^.*?\(candidate\): |\. (Change|Add) .*", "", str(error), flags=re.DOTALL)


def find_candidates(
    kernel: Kernel, target: Target, matrix: Matrix, most: int
) -> tuple[list[Schedule], dict[str, str], int]:
    """The kernel's own schedules and up to `most` new ones a variant, those nearest to a declared
    one first. Then why each other was discarded, and how many were left untried."""
    features = {name: int(name in target.features) for name in matrix.features}
    found = [s for s in kernel.schedules if s.needs[0].bind(features).constant]
    origins: dict[tuple[str, tuple[tuple[str, int], ...]], list[Schedule]] = {}
    for variant, families in kernel.candidates.items():
        declared = [s for s in found if s.variant == variant and not s.tuned]
        bases = [s for s in declared if s.needs[1].bind(features).constant] or declared
        for base, family in product(bases, families):
            if family.needs.bind(features).constant:
                for parameters in _members(kernel, family, base.parameters):
                    origins.setdefault((variant, tuple(parameters.items())), []).append(base)
    for schedule in found:
        origins.pop((schedule.variant, tuple(schedule.parameters.items())), None)

    proposals = []
    for (variant, items), bases in origins.items():
        changes = [[base.parameters[name] != value for name, value in items] for base in bases]
        digest = sha256(repr((variant, sorted(items))).encode()).hexdigest()
        # Names tell of the first parameters, so the base that agrees in those lends its own.
        base = bases[changes.index(min(changes))]
        proposals.append((min(map(sum, changes)), digest, base, dict(items)))

    discarded, taken, untried = {}, Counter[str](), 0
    for _, digest, base, parameters in sorted(proposals, key=lambda proposal: proposal[:2]):
        if taken[base.variant] >= most:
            untried += 1
            continue
        table = Table(kernel.path, "(candidate)", {"variant": base.variant, **parameters})
        try:
            schedule = kernel.read_schedule(tuned_name(base.name, digest), table)
            _require_room(kernel, schedule, target, matrix)
        except DeclarationError as error:
            discarded[describe(base.variant, parameters)] = reason_of(error)
        else:
            found.append(schedule)
            taken[base.variant] += 1
    return found, discarded, untried


def describe(variant: str, parameters: Parameters) -> str:
    return " ".join([variant, *(f"{name}={value}" for name, value in parameters.items())])


def _members(kernel: Kernel, family: Family, base: Parameters) -> list[Parameters]:
    members = [base]
    for name, values in family.values.items():
        try:
            members = [m | {name: int(v.bind(m).constant)} for m in members for v in values]
        except ZeroDivisionError:
            raise DeclarationError(f"{kernel.path}: a candidate {name} divides by zero.") from None
    return members


def _require_room(kernel: Kernel, schedule: Schedule, target: Target, matrix: Matrix) -> None:
    """For some template values, at least."""
    errors = []
    for codes in template_codes(kernel):
        try:
            instance_of(kernel, schedule, codes, target, matrix)
            return
        except DeclarationError as error:
            errors.append(error)
    raise errors[0]
