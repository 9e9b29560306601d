"""The CMake commands that compile each unit and link it for its target."""

import os
import re
import sys
from collections.abc import Iterable
from itertools import product
from pathlib import Path

from archkiln.compiler import reads
from archkiln.compiler.matrix import Matrix, Target
from archkiln.compiler.plan import Instance, Plan
from archkiln.compiler.toolchain import Compiler, cuda_tool, llvm_tool

_RECORDING_READS = (sys.executable, "-I", "-S", reads.__file__)

Command = list[str | Path]


def object_path(instance_name: str, target_name: str) -> str:
    return f"objects/{target_name}/{instance_name}.o"


def linked_path(name: str, target_name: str) -> str:
    """An instance's fatbin on CUDA, and an op's code object on HIP."""
    return f"linked/{target_name}/{name}.bin"


def cmake_source(
    plan: Plan, kiln: Path, include: Path, compilers: dict[str, Compiler], jobs: int
) -> str:
    """Sets `linked` to the files that the images are packed from. No compiler, no rules."""
    lines = [f"set_property(GLOBAL APPEND PROPERTY JOB_POOLS archkiln={jobs})"]
    linked = []
    for op, target in product(plan.ops, (t for t in plan.targets if t.backend in compilers)):
        compiler = compilers[target.backend]
        objects = {}
        for instance in plan.units(op, target):
            output = objects[instance.name] = kiln / object_path(instance.name, target.name)
            source = kiln / "units" / f"{instance.name}.cu"
            folders = os.pathsep.join(map(str, [kiln, include, instance.schedule.header.parent]))
            written = _local(output, kiln)
            command: Command = [*_RECORDING_READS, written, folders, compiler.identity]
            command += compile_command(plan.matrix, instance, target, compiler, written)
            command.append(_local(source, kiln))
            comment = f"{target.name} {instance.name}"
            lines.append(_rule(output, command, [source], comment, f"{output}.d"))
        # CUDA units stay apart: linking needs relocatable code, in which ptxas ignores setmaxnreg.
        groups = {name: [path] for name, path in objects.items()}
        if objects and target.backend == "hip":
            groups = {op: list(objects.values())}
        for name, inputs in groups.items():
            linked.append(kiln / linked_path(name, target.name))
            local = [_local(path, kiln) for path in (linked[-1], *inputs)]
            command = link_command(target, compiler, *local)
            lines.append(_rule(linked[-1], command, inputs, f"link {name} for {target.name}"))
    return "\n".join([*lines, f"set(linked {_quoted(linked)})", ""])


def link_command(target: Target, compiler: Compiler, output: Path, *inputs: Path) -> Command:
    if target.backend == "hip":
        return [llvm_tool("ld.lld"), "-shared", "--no-undefined", *inputs, "-o", output]
    # Drivers from before CUDA 12.4 read only the default compression.
    smallest = ["--compress-mode=size"] if compiler.version >= (13,) else []
    images = [f"--image3=kind=elf,sm={target.arch[3:]},file={path}" for path in inputs]
    options = ["-64", "--compress-all", *smallest, f"--create={output}"]
    return [cuda_tool("fatbinary"), *options, *images]


def _local(path: Path, kiln: Path) -> Path:
    """As seen from where commands run, so that no tool has to parse the project's own path."""
    return path.relative_to(kiln.parent)


def compile_command(
    matrix: Matrix, instance: Instance, target: Target, compiler: Compiler, output: Path
) -> Command:
    build = instance.builds[target.name]
    macros = {
        "THREADS": build.threads,
        "BLOCKS_PER_UNIT": build.blocks_per_unit,
        "SHARED_BYTES": build.shared_bytes,
        **{f"HAS_{feature.upper()}": 1 for feature in target.features},
    }
    command: Command = [compiler.path, *matrix.toolchains[target.backend].flags]
    if target.backend == "cuda":
        gencode = f"-gencode=arch=compute{target.arch[2:]},code={target.arch}"
        command += ["-cubin", gencode, "-MD", "-MF", f"{output}.d"]
    else:
        command += ["-x", "hip", "--cuda-device-only", "-nogpuinc", "-nogpulib"]
        command += [
            f"--offload-arch={target.arch}",
            "--no-gpu-bundle-output",
            f"-cuid={instance.name}",
        ]
        # The driver has no switch for an unlinked device object, nor for its dependencies.
        front_end = ["-emit-obj", "-dependency-file", f"{output}.d", "-MT", output.name]
        front_end.append("-sys-header-deps")
        command += ["-S", *(word for option in front_end for word in ("-Xclang", option))]
    return [*command, *(f"-DAK_{name}={value}" for name, value in macros.items()), "-o", output]


def _rule(
    output: Path, command: Command, inputs: Iterable[Path], comment: str, depfile: str = ""
) -> str:
    return (
        f"add_custom_command(OUTPUT {_quoted([output])} COMMAND {_quoted(command)} "
        f"DEPENDS {_quoted(inputs)} {'DEPFILE ' + _quoted([depfile]) if depfile else ''} "
        f"JOB_POOL archkiln COMMENT {_quoted([comment])} VERBATIM)"
    )


def _quoted(words: Iterable[str | Path]) -> str:
    escaped = (re.sub(r'[\\"$;]', r"\\\g<0>", str(w)) for w in words)
    return " ".join(f'"{word}"' for word in escaped)
