"""What the generated host code would do with a call, worked out from the declarations."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any

from archkiln.compiler.model import Kernel, Schedule
from archkiln.compiler.plan import Plan
from archkiln.expressions import FUNCTIONS, Expression
from archkiln.tuning.workload import Trial

Values = Mapping[str, Any]  # a kernel's arguments, the features and `units`
_GLOBALS: dict[str, Any] = {"__builtins__": {}, **FUNCTIONS}


class _TruthValues(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        return ast.IfExp(node, ast.Constant(1), ast.Constant(0))


@cache
def _compiled(text: str) -> CodeType:
    tree = _TruthValues().visit(ast.parse(text, mode="eval"))
    return compile(ast.fix_missing_locations(tree), "<rule>", "eval")


def evaluate(expression: Expression, values: Values) -> Any:
    """As `bind`, but quick enough for every launch. Parsing admitted nothing but arithmetic."""
    return eval(_compiled(expression.text), _GLOBALS, values)


@dataclass(frozen=True, eq=False)
class Site:
    """One launch within a trial."""

    trial: Trial
    position: int
    kernel: Kernel
    values: Values
    chosen: Schedule  # by op.toml alone
    today: Schedule  # after the tuned rules that there are

    @property
    def sizes(self) -> dict[str, int]:
        return {a.name: self.values[a.name] for a in self.kernel.arguments if a.kind == "size"}

    @property
    def axes(self) -> dict[str, int]:
        return {a.name: self.values[a.name] for a in self.kernel.arguments if a.values}

    def cost_percent(self, schedule: Schedule) -> int:
        return _cost_percent(schedule, self.chosen, self.values)


def _cost_percent(new: Schedule, old: Schedule, values: Values) -> int:
    """0 if the costs say nothing about the two."""
    if not (new.cost and old.cost) or new.cost.text == old.cost.text:
        return 0
    return int(-(-100 * evaluate(new.cost, values) // max(1, evaluate(old.cost, values))))


class Dispatch:
    """Mirrors src/runtime/dispatch.h, for a plan of one target."""

    def __init__(self, plan: Plan) -> None:
        self._target = plan.targets[0].name
        self._instances = {
            (i.kernel.name, i.schedule.name, *i.codes.values()): i for i in plan.candidates
        }

    def site(self, trial: Trial, position: int, kernel: Kernel, values: Values) -> Site:
        codes = [values[axis.name] for axis in kernel.template]
        serving = {}
        for schedule in kernel.schedules:
            instance = self._instances[(kernel.name, schedule.name, *codes)]
            if (instance.builds or instance.replaced) and evaluate(schedule.can, values):
                serving[schedule.name] = schedule
        first, *others = (s for s in serving.values() if evaluate(s.when, values))
        rivals = [first, *(s for s in others if first.cost and s.variant == first.variant)]
        chosen = min(rivals, key=lambda s: evaluate(s.cost, values) if s.cost else 0)
        replacements = (
            serving[rule.new]
            for rule in kernel.replacements
            if (rule.target, rule.old) == (self._target, chosen.name)
            and rule.new in serving
            and evaluate(rule.when, values)
            and (
                not rule.max_cost_percent
                or (_cost_percent(serving[rule.new], chosen, values) or 100)
                <= rule.max_cost_percent
            )
        )
        return Site(trial, position, kernel, values, chosen, next(replacements, chosen))
