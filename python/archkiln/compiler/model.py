"""What an op file declares, once its names are resolved."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from archkiln.compiler.tables import Table
from archkiln.expressions import DTYPE_CODES, Expression, Number


@dataclass(frozen=True)
class Argument:
    name: str
    kind: str  # pointer, size, stride, integer, float or axis
    pointee: str = ""  # as declared, such as "const float"
    values: dict[str, int] | None = None  # an axis's labels and their codes
    default: Number | None = None
    array: str = ""  # the array that it is an element of
    holds: str = ""  # the axis that gives the float type behind a void pointer
    after_stream: bool = False  # so that adding it moves no positional argument of a function

    @property
    def symbols(self) -> dict[str, int]:
        """The values that are words, and so usable as names in expressions."""
        return {label: code for label, code in (self.values or {}).items() if label.isidentifier()}

    @property
    def is_dtype(self) -> bool:
        return any(word in DTYPE_CODES for word in self.symbols)


@dataclass(frozen=True)
class Rule:
    reason: str
    condition: Expression


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, encoded at each launch. Innermost dimension first; strides in bytes."""

    name: str
    pointer: Expression
    element_bytes: Expression
    swizzle_bytes: Expression
    sizes: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    box: tuple[Expression, ...]


@dataclass(frozen=True)
class Schedule:
    """One launch shape, merged with its variant: the schedule's numbers are already folded in."""

    name: str
    where: str
    variant: str
    header: Path
    entry: str
    parameters: dict[str, int]
    needs: tuple[Expression, ...]
    targets: tuple[str, ...]
    can: Expression
    when: Expression
    cost: Expression | None
    instructions: dict[str, str]
    threads: Expression
    blocks_per_unit: Expression
    shared_bytes: Expression
    grid: tuple[Expression, ...]
    block: tuple[Expression, ...]
    cluster: Expression
    early_start: Expression
    tensor_maps: tuple[TensorMap, ...]
    tuned: bool = False  # from a tuned file, and so chosen only by a replacement


@dataclass(frozen=True)
class Replacement:
    """A tuned rule. Where the dispatch has chosen `old` and the rule holds, `new` runs instead."""

    where: str
    target: str
    old: str
    new: str
    when: Expression
    max_cost_percent: int  # the most that new's `cost` may be of old's, or 0 for no limit


@dataclass(frozen=True)
class Family:
    """Values to try for some of a variant's parameters. Each may name the parameters before it."""

    needs: Expression
    values: dict[str, tuple[Expression, ...]]


@dataclass(frozen=True)
class Kernel:
    name: str
    op: str
    path: Path
    arguments: tuple[Argument, ...]
    template: tuple[Argument, ...]
    empty: Expression
    rules: tuple[Rule, ...]
    schedules: tuple[Schedule, ...]
    same_bits: bool  # whichever schedule runs
    candidates: dict[str, tuple[Family, ...]]  # by variant
    read_schedule: Callable[[str, Table], Schedule]  # a further one, from its name and its table
    replacements: tuple[Replacement, ...] = ()


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    values: dict[str, Expression]  # for each of the kernel's arguments
    when: Expression


@dataclass(frozen=True)
class Launch:
    """A function of the raw API: one kernel, or a call that runs several."""

    name: str
    op: str
    doc: str
    arguments: tuple[Argument, ...]
    rules: tuple[Rule, ...]
    steps: tuple[Step, ...]
    queries: dict[str, Expression]  # numbers that callers can ask for, such as workspace_bytes

    @property
    def ops(self) -> set[str]:
        return {self.op, *(step.kernel.op for step in self.steps)}
