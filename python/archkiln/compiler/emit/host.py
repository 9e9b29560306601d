"""Host code: the dispatch tables and the nanobind module."""

import re
from collections.abc import Callable, Iterable

from archkiln.compiler.arguments import SCALARS
from archkiln.compiler.emit.signatures import constants, query_arguments, with_placement
from archkiln.compiler.model import Argument, Kernel, Launch, Schedule
from archkiln.compiler.plan import Plan
from archkiln.expressions import Expression

_LAMBDA = "[](const Device& device, const Args& args)"


def module_source(plan: Plan, package: str) -> str:
    lines = [
        '#include "runtime/dispatch.h"',
        '#include "runtime/python_host.h"',
        "namespace nb = nanobind;",
        "using namespace ak::runtime;",
        "namespace {",
    ]
    for kernel in plan.kernels:
        lines += _kernel(plan, kernel)
    for launch in plan.launches.values():
        lines += _function(plan, launch)
    lines += ["}", "NB_MODULE(launch, module) {", f"  define_runtime(module, {_string(package)});"]
    lines += [f'  module.attr("{name}") = {code};' for name, code in constants(plan).items()]
    for launch in plan.launches.values():
        lines += _binding(launch)
    return "\n".join([*lines, "}", ""])


def schedule_names(plan: Plan) -> list[str]:
    """In the order of their ids."""
    return [f"{kernel.name}.{s.name}" for kernel in plan.kernels for s in kernel.schedules]


def _target_set(plan: Plan, names: Iterable[str]) -> str:
    members = set(names)
    mask = sum(1 << index for index, target in enumerate(plan.targets) if target.name in members)
    return f"device.among({mask:#x}u)"


def _printer(plan: Plan, argument: Callable[[str], str]) -> Callable[[Expression], str]:
    def name(identifier: str) -> str:
        if identifier in plan.matrix.features:
            return _target_set(plan, (t.name for t in plan.targets if identifier in t.features))
        return "device.units" if identifier == "units" else argument(identifier)

    return lambda expression: expression.cpp(name)


def _field_type(argument: Argument) -> str:
    return "int64_t" if argument.kind == "pointer" else SCALARS.get(argument.kind, "int32_t")


def _kernel(plan: Plan, kernel: Kernel) -> list[str]:
    floats = {argument.name for argument in kernel.arguments if argument.kind == "float"}
    cpp = _printer(plan, lambda n: f"args.{n}" if n in floats else f"int64_t(args.{n})")
    place = [schedule.name for schedule in kernel.schedules].index
    tuned = [
        f"  {{schedules + {place(rule.old)}, schedules + {place(rule.new)}, "
        f"{rule.max_cost_percent}, {_LAMBDA} -> bool {{ "
        f"return {_target_set(plan, [rule.target])} && {cpp(rule.when)}; }}}},"
        for rule in kernel.replacements
    ]
    return [
        f"namespace kernel_{kernel.name} {{",
        "struct Args {",
        *(f"  {_field_type(argument)} {argument.name};" for argument in kernel.arguments),
        "};",
        "const Schedule<Args> schedules[] = {",
        *(line for s in kernel.schedules for line in _schedule(plan, kernel, s, cpp)),
        "};",
        f"const std::array<Replacement<Args>, {len(tuned)}> tuned = {{{{",
        *tuned,
        "}};",
        "void run(const Session& session, const Device& device, const Args& args) {",
        f"  if ({cpp(kernel.empty)}) return;",
        f'  dispatch<Args>("{kernel.name}", session, args, schedules, tuned);',
        "}",
        "}",
    ]


def _schedule(
    plan: Plan, kernel: Kernel, schedule: Schedule, cpp: Callable[[Expression], str]
) -> list[str]:
    def listed(expressions: Iterable[Expression], least: int = 0) -> str:
        items = [cpp(expression) for expression in expressions]
        return f"{{{', '.join(items + ['1'] * (least - len(items)))}}}"

    identity = schedule_names(plan).index(f"{kernel.name}.{schedule.name}")
    variant = [other.variant for other in kernel.schedules].index(schedule.variant)
    lines = [f"  {{{identity}, {variant},  // {schedule.name}", f"   {_LAMBDA} {{"]
    answers = [(i, str(index), set(i.builds)) for index, i in enumerate(plan.instances)]
    answers += [(i, "kAlwaysReplaced", i.replaced) for i in plan.candidates if i.replaced]
    for instance, answer, targets in answers:
        if instance.schedule is schedule:
            tests = [f"args.{axis} == {code}" for axis, code in instance.codes.items()]
            condition = " && ".join([_target_set(plan, targets), *tests])
            lines.append(f"     if ({condition}) return {cpp(schedule.can)} ? {answer} : -1;")
    maps = [
        f"session.tensor_map({cpp(m.pointer)}, {cpp(m.element_bytes)}, {cpp(m.swizzle_bytes)}, "
        f"{listed(m.sizes)}, {listed(m.strides)}, {listed(m.box)})"
        for m in schedule.tensor_maps
    ]
    encoded = f"maps[] = {{{', '.join(maps)}}}" if maps else "*maps = nullptr"
    fixed = (schedule.threads, schedule.shared_bytes, schedule.cluster, schedule.early_start)
    geometry = ", ".join([listed(schedule.grid, 3), listed(schedule.block, 3), *map(cpp, fixed)])
    cost = (
        f"{_LAMBDA} -> int64_t {{ return {cpp(schedule.cost)}; }}" if schedule.cost else "nullptr"
    )
    return [
        *lines,
        "     return -1;",
        "   },",
        f"   {_LAMBDA} -> bool {{ return {cpp(schedule.when)}; }},",
        f"   {cost},",
        "   [](const Session& session, const Device& device, const Args& args, int instance) {",
        f"     const TensorMap {encoded};",
        f'     session.launch("{kernel.name}", instance, {{{geometry}}}, &args, maps);',
        "   }},",
    ]


def _parameters(arguments: Iterable[Argument]) -> list[str]:
    return [f"{'double' if a.kind == 'float' else 'int64_t'} arg_{a.name}" for a in arguments]


def _function(plan: Plan, launch: Launch) -> list[str]:
    cpp = _printer(plan, lambda name: f"arg_{name}")
    parameters = ", ".join(with_placement(launch, _parameters, "int index", "uintptr_t stream"))
    built = "true" if launch.ops <= set(plan.ops) else "false"
    checks = "\n        && ".join([built, *(cpp(rule.condition) for rule in launch.rules)])
    passed = ", ".join(f"arg_{argument.name}" for argument in launch.arguments)
    opening = [
        f'  const auto held = open_device(index, "{launch.name}");',
        "  Device& device = *held;",
    ]
    lines = [
        f"void call_{launch.name}({parameters}) {{",
        *opening,
        f"  if (!({checks})) {{",
        f'    refuse(device, "{launch.name}", nb::make_tuple({passed}));',
        "  }",
        "  const Session session(device, stream);",
    ]
    for step in launch.steps:
        fields = (f"{_field_type(a)}({cpp(step.values[a.name])})" for a in step.kernel.arguments)
        run = f"kernel_{step.kernel.name}::run(session, device, {{{', '.join(fields)}}})"
        lines.append(f"  if ({cpp(step.when)}) {run};")
    lines.append("}")
    for query, answer in launch.queries.items():
        parameters = ", ".join([*_parameters(query_arguments(launch, query)), "int index"])
        # An answer that is the same on every target needs no GPU.
        needs_device = not answer.names.isdisjoint(plan.matrix.features)
        lines += [
            f"int64_t query_{launch.name}_{query}({parameters}) {{",
            *(opening if needs_device else []),
        ]
        lines += [f"  return {cpp(answer)};", "}"]
    return lines


def _binding(launch: Launch) -> list[str]:
    def annotations(arguments: Iterable[Argument]) -> list[str]:
        return [
            f'nb::arg("{a.name}")' + ("" if a.default is None else f" = {a.default!r}")
            for a in arguments
        ]

    placement = ['nb::arg("device") = 0', 'nb::arg("stream") = 0']
    parts = [
        f"call_{launch.name}",
        *with_placement(launch, annotations, *placement),
        _string(launch.doc),
    ]
    lines = [f'  module.def("{launch.name}", {", ".join(parts)});']
    for query in launch.queries:
        name = f"{launch.name}_{query}"
        parts = [f"query_{name}", *annotations(query_arguments(launch, query)), placement[0]]
        lines.append(f'  module.def("{name}", {", ".join(parts)});')
    return lines


def _string(text: str) -> str:
    """A C++ literal in which no character of the text can be code."""
    escaped = re.sub(rb"[^\w .,:;()=-]", lambda byte: b"\\%03o" % ord(byte[0]), text.encode())
    return f'"{escaped.decode()}"'
