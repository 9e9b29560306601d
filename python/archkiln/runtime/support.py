"""`supports()`: the rules that the C++ dispatch applies, asked without launching."""

from dataclasses import dataclass
from typing import Any

from archkiln.errors import ArchkilnError
from archkiln.expressions import Number
from archkiln.names import suggest, target_name
from archkiln.runtime.module import module_of


@dataclass(frozen=True)
class Support:
    """True if the call would run. Otherwise `reason` says why not."""

    reason: str = ""

    def __bool__(self) -> bool:
        return not self.reason


def supports(
    op: str,
    *,
    target: str | None = None,
    device: Any = None,
    package: str = "archkiln",
    **case: Any,
) -> Support:
    """Whether `op` runs on a target or device, for the arguments of `launch.<op>` that are given.

    `device` is an index, a string such as "cuda:1" or a torch.device, and is 0 if neither it
    nor a target is given. Asking about a target needs no GPU.
    """
    if target is not None and device is not None:
        raise TypeError("give target or device, not both")
    module = module_of(package)
    functions = module.manifest.data["functions"]
    if op not in functions:
        return Support(f"unknown op {op!r}. {suggest(op, functions)}")
    arguments = functions[op]["arguments"]
    codes: dict[str, Number] = {}
    for name, value in case.items():
        if name not in arguments:
            raise TypeError(f"{op} has no argument {name!r}. {suggest(name, arguments)}")
        if value is None:
            continue
        if values := arguments[name]:
            label = str(value).removeprefix("torch.")
            if label not in values:
                return Support(f"{name} must be one of {', '.join(values)} ({name}={label})")
            codes[name] = values[label]
        elif isinstance(value, int | float):
            codes[name] = value
        else:
            raise TypeError(f"{name} must be a number, not {value!r}")

    kind, _, number = str(0 if device is None else device).rpartition(":")
    if target is not None:
        arch = target_name(str(target))
        serving = module.manifest.target_serving(arch)
        reason = "" if serving else module.manifest.why_not_served(arch)
    elif (kind or number) != "cuda" and (kind or not number.lstrip("-").isdecimal()):
        return Support(f"{device} is not a CUDA or ROCm device, so no kernel runs there")
    else:
        try:
            serving, reason = module.serving(0 if number == "cuda" else int(number))
        except ArchkilnError as error:
            return Support(str(error))
    return Support(reason or module.manifest.objection(op, serving, codes))
