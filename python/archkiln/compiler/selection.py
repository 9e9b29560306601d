"""Match the targets that were asked for with the compilers that are installed."""

from dataclasses import dataclass

from archkiln.compiler.matrix import Matrix, Target
from archkiln.compiler.toolchain import Compiler, find_compiler, missing_compiler
from archkiln.errors import BuildError, DeclarationError

_RELEASE_ONLY = "only in release wheels, or when named in ARCHKILN_TARGETS"


@dataclass(frozen=True)
class Selection:
    targets: list[Target]
    compilers: dict[str, Compiler]
    left_out: dict[str, str]  # target -> why


def wanted_targets(matrix: Matrix, typed: str, cross_run: str) -> list[Target]:
    if cross_run and typed:
        raise DeclarationError("a cross-run builds one target: leave out the list of targets")
    return (
        [matrix.cross_run(cross_run)] if cross_run else matrix.select(typed) or matrix.select("all")
    )


def select(matrix: Matrix, typed: str, cross_run: str) -> Selection:
    """Targets without a compiler are left out, unless they were asked for by name."""
    wanted = {target.name: target for target in wanted_targets(matrix, typed, cross_run)}
    left_out = {
        name: _RELEASE_ONLY if target.release_only else "not selected"
        for name, target in matrix.targets.items()
        if name not in wanted
    }
    compilers = {}
    problems = {}
    for name, target in wanted.items():
        compiler = find_compiler(target.backend)
        if compiler is None:
            problems[name] = missing_compiler(target.backend)
        elif compiler.version < target.min_compiler:
            needed = ".".join(map(str, target.min_compiler))
            problems[name] = f"{compiler} is too old; it needs {needed}"
        else:
            compilers[target.backend] = compiler
    if problems and (typed.strip() or cross_run or not compilers):
        raise BuildError("; ".join(f"cannot build {line}" for line in by_reason(problems)))
    targets = [target for name, target in wanted.items() if name not in problems]
    return Selection(targets, compilers, left_out | problems)


def by_reason(reasons: dict[str, str]) -> list[str]:
    return [
        f"{', '.join(name for name in reasons if reasons[name] == reason)}: {reason}"
        for reason in dict.fromkeys(reasons.values())
    ]
