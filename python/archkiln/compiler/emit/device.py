"""Device code: each kernel's argument struct, and one small unit per instance."""

from itertools import groupby

from archkiln.compiler.arguments import POINTEES, SCALARS
from archkiln.compiler.model import Argument, Kernel
from archkiln.compiler.plan import Instance


def args_header(kernel: Kernel) -> str:
    lines = ["#pragma once", '#include "device/types.h"', f"namespace kernels::{kernel.name} {{"]
    for axis in (a for a in kernel.arguments if a.symbols and not a.is_dtype):
        members = ", ".join(f"{word} = {code}" for word, code in axis.symbols.items())
        lines.append(f"enum class {_device_type(axis)} : int32_t {{ {members} }};")
    fields = []
    for name, (first, *rest) in groupby(kernel.arguments, lambda a: a.array or a.name):
        extent = f"[{1 + len(rest)}]" if first.array else ""
        fields.append(f"  {_device_type(first)} {name}{extent};")
    return "\n".join([*lines, "struct Args {", *fields, "};", "}", ""])


def unit_source(instance: Instance) -> str:
    """The same text for every target: what differs comes as macros on the command line."""
    kernel, schedule = instance.kernel, instance.schedule
    constants = {f"int {name}": str(value) for name, value in schedule.parameters.items()}
    constants |= {"int threads": "AK_THREADS", "int shared_bytes": "AK_SHARED_BYTES"}
    for axis in kernel.template:
        kind = _device_type(axis)
        constants[f"{kind} {axis.name}"] = f"{kind}({instance.codes[axis.name]})"
    maps = " ".join(f"ak::TensorMap {tensor_map.name};" for tensor_map in schedule.tensor_maps)
    parameters = {"args": "Args", **({"maps": "Maps"} if maps else {})}
    signature = ", ".join(f"AK_PARAMETER {kind} {name}" for name, kind in parameters.items())
    return "\n".join(
        [
            f'#include "args/{kernel.name}.h"',
            f"#include <{schedule.header.name}>",
            f"namespace kernels::{kernel.name} {{",
            "struct Config {",
            *(f"  static constexpr {name} = {value};" for name, value in constants.items()),
            "};",
            f"struct Maps {{ {maps} }};",
            f"AK_KERNEL void {instance.name}({signature}) {{",
            f"  {schedule.entry}<Config>({', '.join(parameters)});",
            "}",
            "}",
            "",
        ]
    )


def _device_type(argument: Argument) -> str:
    if argument.kind == "pointer":
        const, space, pointee = argument.pointee.rpartition(" ")
        return f"{const}{space}{POINTEES[pointee][0]}*"
    if argument.is_dtype:
        return "ak::Dtype"
    if argument.symbols:
        return argument.name.title().replace("_", "")
    return SCALARS.get(argument.kind, "int32_t")
