"""The raw API as Python sees it, and its typed stub."""

from collections.abc import Callable, Iterable

from archkiln.compiler.model import Argument, Launch
from archkiln.compiler.plan import Plan
from archkiln.errors import DeclarationError
from archkiln.expressions import DTYPE_CODES


def constants(plan: Plan) -> dict[str, int]:
    """The code of each word that an axis takes: BFLOAT16, INPUT_ACT_SWIGLU."""
    codes = {word.upper(): code for word, code in DTYPE_CODES.items()}
    for launch in plan.launches.values():
        for argument in launch.arguments:
            for word in sorted(argument.symbols.keys() - DTYPE_CODES.keys()):
                name, code = f"{argument.name}_{word}".upper(), argument.symbols[word]
                if codes.setdefault(name, code) != code:
                    raise DeclarationError(
                        f"{launch.steps[0].kernel.path}: {launch.name}.args.{argument.name}: "
                        f"another kernel lists {word!r} in a different place. Use the same order."
                    )
    return codes


def with_placement(
    launch: Launch, spell: Callable[[Iterable[Argument]], list[str]], device: str, stream: str
) -> list[str]:
    """A function's parameters in their order."""
    early = spell(a for a in launch.arguments if not a.after_stream)
    return [*early, device, stream, *spell(a for a in launch.arguments if a.after_stream)]


def query_arguments(launch: Launch, query: str) -> list[Argument]:
    return [a for a in launch.arguments if a.name in launch.queries[query].names]


def stub_source(plan: Plan) -> str:
    lines = [f"{name}: int" for name in constants(plan)]
    for launch in plan.launches.values():
        parameters = with_placement(launch, _parameters, "device: int = 0", "stream: int = 0")
        lines += ["", f"def {launch.name}({', '.join(parameters)}) -> None:", f"    {launch.doc!r}"]
        for query in launch.queries:
            parameters = [*_parameters(query_arguments(launch, query)), "device: int = 0"]
            lines += ["", f"def {launch.name}_{query}({', '.join(parameters)}) -> int: ..."]
    return "\n".join([*lines, ""])


def _parameters(arguments: Iterable[Argument]) -> list[str]:
    return [
        f"{a.name}: {'float' if a.kind == 'float' else 'int'}"
        + ("" if a.default is None else f" = {a.default!r}")
        for a in arguments
    ]
