"""Finds, in a module's code, the layers whose weights it uses without calling them.

nn.MultiheadAttention never calls its out_proj, and no list could name every such class.
"""

import dis
import inspect
import sys
from functools import cache
from typing import Any

Chain = tuple[str, ...]
_OTHER, _CALL = "?", "()"  # how a chain starts if not at `self`, and ends if it is called


def reads_weight(kind: type, path: Chain) -> bool:
    """Whether the class's forward may read the weight of the layer at this path below it."""
    chains, read = _uses(kind)
    if ("self", *path) in read or any((_OTHER, *path[i:]) in read for i in range(len(path))):
        return True
    # Some variable's weight is read, and the layer, or a list of layers, is put in a variable.
    holders = [path, path[:-1]] if path[1:] and path[-1].isdigit() else [path]
    return (_OTHER,) in read and any(("self", *holder) in chains for holder in holders)


@cache
def _uses(kind: type) -> tuple[set[Chain], set[Chain]]:
    """The chains in forward and the methods that it leads to, and those before a `.weight`."""
    chains, read, seen, waiting = set(), set(), set(), ["forward"]
    while waiting:
        method = waiting.pop()
        if method in seen:
            continue
        seen.add(method)
        functions = (inspect.unwrap(vars(base).get(method)) for base in kind.__mro__)  # type: ignore[arg-type]
        for function in filter(inspect.isfunction, functions):
            found = _attribute_chains(function)
            chains.update(found)
            waiting += [chain[1] for chain in found if chain[0] == "self" and chain[1:]]
            if "int8" in function.__code__.co_names:
                continue  # It expects quantized layers, as T5 does.
            for chain in found:
                if "weight" in chain and chain[-1] not in ("device", "is_cuda"):
                    read.add(chain[: chain.index("weight")])
    return chains, read


def _attribute_chains(function: Any) -> list[Chain]:
    """("self", "a", "0", "b") for each `self.a[0].b`."""
    chains: list[list[str]] = []
    chain: list[str] | None = None
    for step in dis.get_instructions(function):
        # From Python 3.13 one instruction can name two variables.
        value = (
            step.argval[-1]
            if "FAST" in step.opname and isinstance(step.argval, tuple)
            else step.argval
        )
        if value == "self":
            chains.append(chain := ["self"])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if chain is None:
                chains.append(chain := [_OTHER])
            chain.append(value)
            # From Python 3.12 the argument's low bit marks a method.
            if step.opname == "LOAD_METHOD" or (
                sys.version_info >= (3, 12) and (step.arg or 0) & 1
            ):
                chain.append(_CALL)
                chain = None
        elif chain and step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(value) is int:
            chain.append(str(value))
        elif step.opname not in ("EXTENDED_ARG", "BINARY_SUBSCR") and step.argrepr != "[]":
            chain = None
    return list(map(tuple, chains))
