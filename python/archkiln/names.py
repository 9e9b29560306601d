"""Names as people type them."""

import difflib
import re
from collections.abc import Iterable

from archkiln.errors import ArchkilnError


def suggest(name: str, known: Iterable[str]) -> str:
    """The likely mend for an unknown name, as the end of a message."""
    choices = list(known)
    close = difflib.get_close_matches(name.lower()[:200], choices, n=1)
    listing = f"Known: {', '.join(choices) or 'none'}."
    return f"Did you mean {close[0]!r}? {listing}" if close else listing


def shortened(text: str) -> str:
    """For a message that quotes its input. The cause is at the start, and the mend at the end."""
    return text if len(text) <= 2000 else f"{text[:1000]} ... {text[-1000:]}"


def split_list(texts: str | Iterable[str]) -> list[str]:
    """The items of a list written with commas, semicolons or spaces."""
    text = texts if isinstance(texts, str) else " ".join(texts)
    return re.findall(r"""[^\s,;"']+""", text)


def target_name(typed: str) -> str:
    """`sm_90a`, `9.0+PTX` and `90-real` are all `sm90`; `GFX1100:xnack-` is `gfx1100`."""
    text = typed.strip().lower()
    nvidia = re.fullmatch(r"(?:sm|compute)?[_-]?(\d+)\.?(\d)[af]?(?:\+ptx|-real)?", text)
    return f"sm{nvidia[1]}{nvidia[2]}" if nvidia else text.partition(":")[0]


def tuned_name(declared: str, digest: str) -> str:
    """A tuned schedule is named after the declared one that it is most like."""
    return f"{declared}_t{digest[:5]}"


def declared_name(schedule: str) -> str:
    return re.sub(r"_t[0-9a-f]{5}$", "", schedule)


def parse_shapes(typed: Iterable[str], axes: str, owner: str) -> list[tuple[int, ...]]:
    """`axes` is such as MxKxN."""
    shapes = []
    for text in split_list(typed):
        sizes = re.split(r"[x*\N{MULTIPLICATION SIGN}]", text.lower())
        if len(sizes) != axes.count("x") + 1 or not all(s.isdecimal() and int(s) for s in sizes):
            raise ArchkilnError(f"{owner} takes shapes as {axes}, not {text!r}")
        shapes.append(tuple(map(int, sizes)))
    return shapes
