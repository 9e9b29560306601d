"""Decide which instances each target gets, and why the others are pruned."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

from archkiln.compiler.arguments import LARGEST
from archkiln.compiler.cases import Domains, find_case, may_hold
from archkiln.compiler.matrix import MATRIX_FILE, Matrix, Target, load_matrix
from archkiln.compiler.model import Kernel, Launch, Schedule
from archkiln.compiler.op_file import load_ops
from archkiln.compiler.tuned import explaining_misfit, tuned_paths
from archkiln.errors import DeclarationError
from archkiln.expressions import Expression, Number, all_of, any_of
from archkiln.names import split_list, suggest

OPS_FOLDER = "src/ops"
STAMP_FILE = "planned"  # in the generated folder, written whenever it is known to be current


@dataclass(frozen=True)
class Build:
    """An instance as one target compiles it."""

    threads: int
    blocks_per_unit: int
    shared_bytes: int
    instruction: str
    early_start: bool


@dataclass
class Instance:
    """A schedule with a value for each template axis."""

    kernel: Kernel
    schedule: Schedule
    labels: dict[str, str]
    builds: dict[str, Build] = field(default_factory=dict)
    pruned: dict[str, str] = field(default_factory=dict)  # target -> the rule that pruned it
    # The targets on which the dispatch still chooses it, only to replace it each time.
    replaced: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return "_".join([self.kernel.name, self.schedule.name, *self.labels.values()])

    @property
    def codes(self) -> dict[str, int]:
        return {a.name: (a.values or {})[self.labels[a.name]] for a in self.kernel.template}


@dataclass(frozen=True)
class Plan:
    matrix: Matrix
    targets: list[Target]
    launches: dict[str, Launch]  # all that are declared, so that the raw API is always whole
    ops: list[str]
    candidates: list[Instance]

    @property
    def instances(self) -> list[Instance]:
        return [instance for instance in self.candidates if instance.builds]

    @property
    def kernels(self) -> list[Kernel]:
        return _kernels(self.launches)

    def units(self, op: str, target: Target) -> list[Instance]:
        return [i for i in self.candidates if i.kernel.op == op and target.name in i.builds]


def declaration_files(project: Path) -> list[Path]:
    ops = project / OPS_FOLDER
    return [project / MATRIX_FILE, *sorted(ops.glob("*/*.toml")), *tuned_paths(ops)]


def load_project(project: Path) -> tuple[Matrix, dict[str, Launch]]:
    matrix = load_matrix(project / MATRIX_FILE)
    return matrix, load_ops(project / OPS_FOLDER, matrix)


def make_plan(
    matrix: Matrix, launches: dict[str, Launch], targets: list[Target], typed_ops: str = ""
) -> Plan:
    ops = select_ops(launches, typed_ops)
    candidates: dict[str, Instance] = {}
    for kernel in (kernel for kernel in _kernels(launches) if kernel.op in ops):
        for values in product(*(axis.values or () for axis in kernel.template)):
            labels = {a.name: label for a, label in zip(kernel.template, values, strict=True)}
            rivals = [Instance(kernel, schedule, labels) for schedule in kernel.schedules]
            for target in targets:
                try:
                    _prune(rivals, target, matrix)
                except ArithmeticError as error:
                    case = f"{_describe(kernel, rivals[0].codes)} on {target.name}"
                    where = f"{kernel.path}: kernels.{kernel.name}"
                    raise DeclarationError(f"{where}: with {case}: {error}") from None
            for rival in rivals:
                if candidates.setdefault(rival.name, rival) is not rival:
                    problem = f"two instances would be called {rival.name}. Rename the schedule."
                    raise DeclarationError(f"{rival.schedule.where}: {problem}")
    return Plan(matrix, targets, launches, ops, list(candidates.values()))


def _kernels(launches: dict[str, Launch]) -> list[Kernel]:
    return list({s.kernel.name: s.kernel for x in launches.values() for s in x.steps}.values())


def select_ops(launches: dict[str, Launch], typed: str) -> list[str]:
    """The named ops or functions' ops, with every op whose kernels they call."""
    owners = {launch.name: launch.op for launch in launches.values()}
    owners |= {op: op for op in owners.values()}
    names = [name.lower() for name in split_list(typed)]
    for name in names:
        if name not in owners and name != "all":
            raise DeclarationError(f"unknown op {name!r}. {suggest(name, sorted(owners))}")
    chosen = set(owners.values()) if not names or "all" in names else {owners[n] for n in names}
    while missing := {op for x in launches.values() if x.op in chosen for op in x.ops} - chosen:
        chosen |= missing
    return sorted(chosen)


def known_values(instance: Instance, target: Target, matrix: Matrix) -> dict[str, int]:
    """The names that are settled when an instance is compiled."""
    return {name: int(name in target.features) for name in matrix.features} | instance.codes


def _prune(rivals: list[Instance], target: Target, matrix: Matrix) -> None:
    """Settle, for one target, the instances that compete for the same template values."""
    kernel = rivals[0].kernel
    known = known_values(rivals[0], target, matrix)
    rules = {rule.reason: rule.condition.bind(known) for rule in kernel.rules}
    if broken := [reason for reason, condition in rules.items() if condition.constant == 0]:
        for rival in rivals:
            rival.pruned[target.name] = f"unsupported: {broken[0]}"
        return

    offers = {}
    for rival in rivals:
        schedule = rival.schedule
        if schedule.tuned:
            rival.pruned[target.name] = "no tuned rule gives it a call"
        elif lacking := [needed for needed in schedule.needs if not needed.bind(known).constant]:
            rival.pruned[target.name] = f"needs {lacking[0].text}"
        elif schedule.targets and target.name not in schedule.targets:
            rival.pruned[target.name] = f"only for {', '.join(schedule.targets)}"
        else:
            offers[schedule.name] = all_of(schedule.can, schedule.when).bind(known)

    domains = _domains(kernel)
    # Leaving out the rules on other names is quicker, and can only keep more instances.
    named = {name for offer in offers.values() for name in offer.names}
    deciding = named | {argument.name for argument in kernel.arguments if argument.values}
    relevant = (condition for condition in rules.values() if condition.names <= deciding)
    supported = all_of(*relevant, kernel.empty.bind(known).negated())
    possible = partial(may_hold, domains, supported)

    kept: list[Schedule] = []
    reached = {}  # for each of those, the calls that it may be chosen for
    for rival in (rival for rival in rivals if rival.schedule.name in offers):
        schedule, offer = rival.schedule, offers[rival.schedule.name]
        ahead, reach = _reach(schedule, kept, offers)
        if not possible(offer):
            rival.pruned[target.name] = "no supported call meets its conditions"
        elif not possible(reach):
            rival.pruned[target.name] = f"always behind {', '.join(ahead)}"
        else:
            rival.builds[target.name] = fit(schedule, target, known)
            kept.append(schedule)
            reached[schedule.name] = reach

    unserved = any_of(*(offers[s.name] for s in kept)).negated()
    gap = find_case(domains, supported, unserved, *rules.values()) if possible(unserved) else None
    if gap is not None:
        gap = {name: value for name, value in gap.items() if name in named}
        raise DeclarationError(
            f"{kernel.path}: kernels.{kernel.name}.schedules: no schedule serves "
            f"{_describe(kernel, rivals[0].codes | gap)} on {target.name}. "
            "Add one, widen a `when`, or refuse the case under `requires`."
        )
    _apply_tuning({r.schedule.name: r for r in rivals}, reached, target, known, possible)


def _domains(kernel: Kernel) -> Domains:
    domains: dict[str, Sequence[int] | None] = {}
    for argument in kernel.arguments:
        least = -(2**63) if argument.kind == "integer" else 0
        numbers = range(least, LARGEST.get(argument.kind, 2**63 - 1) + 1)
        codes = tuple((argument.values or {}).values())
        domains[argument.name] = None if argument.kind == "float" else codes or numbers
    return domains | {"units": range(1, 2**31)}


def _reach(
    schedule: Schedule, earlier: list[Schedule], offers: dict[str, Expression]
) -> tuple[list[str], Expression]:
    """The schedules that can take calls from this one, and the calls that it may be chosen for.

    Once one of its own variant has a call, only costs decide, whatever lies between the two.
    """
    ahead, siblings, conditions = [], [], [offers[schedule.name]]
    for other in earlier:
        if other.cost and other.variant == schedule.variant:
            siblings.append(offers[other.name])
        else:
            ahead.append(other.name)
            conditions.append(any_of(offers[other.name].negated(), *siblings))
    return ahead, all_of(*conditions)


def _apply_tuning(
    rivals: dict[str, Instance],
    reached: dict[str, Expression],
    target: Target,
    known: dict[str, int],
    possible: Callable[..., bool],
) -> None:
    """Build what a tuned rule can reach, and prune what the rules always replace."""
    kernel = next(iter(rivals.values())).kernel
    taken: dict[str, list[Expression]] = {}  # for each schedule, the calls that it surely loses
    used = set()
    for rule in kernel.replacements:
        if rule.target != target.name or rule.old not in reached:
            continue
        new, earlier = rivals[rule.new], taken.setdefault(rule.old, [])
        applies = all_of(rule.when, new.schedule.can).bind(known)
        if not possible(reached[rule.old], applies, any_of(*earlier).negated()):
            continue
        with explaining_misfit():
            # A rule overrides the schedule's own `needs`, which is a preference, as `when` is.
            if not (needs := new.schedule.needs[0]).bind(known).constant:
                raise DeclarationError(f"{rule.where}: {rule.new} needs {needs.text}.")
            new.builds[target.name] = fit(new.schedule, target, known)
        new.pruned.pop(target.name, None)
        used.add(rule.new)
        if not rule.max_cost_percent:
            earlier.append(applies)
    for name, lost in taken.items():
        if lost and name not in used and not possible(reached[name], any_of(*lost).negated()):
            del rivals[name].builds[target.name]
            rivals[name].pruned[target.name] = "tuned rules always replace it"
            rivals[name].replaced.add(target.name)


def _describe(kernel: Kernel, case: Mapping[str, Number]) -> str:
    labels: dict[tuple[str, Number], str] = {
        (a.name, c): label for a in kernel.arguments for label, c in (a.values or {}).items()
    }
    return ", ".join(f"{n}={labels.get((n, v), v)}" for n, v in case.items()) or "any call"


def fit(schedule: Schedule, target: Target, known: dict[str, int]) -> Build:
    def refuse(problem: str) -> DeclarationError:
        return DeclarationError(f"{schedule.where}: {problem}")

    sized = {}
    for key, least in (("threads", 1), ("shared_bytes", 0)):
        sized[key] = int(getattr(schedule, key).bind(known).constant)
        if not least <= sized[key] <= (limit := getattr(target.limits, key)):
            raise refuse(
                f"{key} is {sized[key]}, but {target.name} allows {least} to {limit}. Change "
                f"{', '.join(schedule.parameters) or key}, or narrow `needs` or `targets`."
            )
    traits = {*target.features, target.backend} - {*target.substituted}
    required = [text for trait, text in schedule.instructions.items() if trait in traits]
    if not required:
        raise refuse(
            f"its variant names no required instruction for {target.name}. "
            f"Add one of {', '.join(sorted(traits))} to `instructions`."
        )
    blocks = int(schedule.blocks_per_unit.bind(known).constant)
    early = target.backend == "cuda" and bool(schedule.early_start.bind(known).constant)
    return Build(sized["threads"], blocks, sized["shared_bytes"], required[0], early)
