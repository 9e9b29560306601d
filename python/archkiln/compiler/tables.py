"""Typed reading of TOML files, with errors that name the file, the key and the mend."""

from __future__ import annotations

import json
import keyword
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from archkiln.errors import DeclarationError
from archkiln.expressions import FUNCTIONS, Expression, Number
from archkiln.names import shortened, suggest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
_MOST_CHARACTERS, _MOST_ENTRIES, _MOST_DEPTH = 2**20, 1024, 16
_TOO_DEEP = f"tables and lists are nested deeper than the limit of {_MOST_DEPTH}."
_KEY_PART = r"""[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*"""
_LONG_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{_MOST_DEPTH}}}")
_TYPE_NAMES = {
    str: "a string", int: "an integer", float: "a number", bool: "true or false",
    list: "a list", dict: "a table",
}  # fmt: skip
# Names become C++ identifiers as well as Python ones.
_CPP_WORDS = frozenset(
    [
        "alignas",
        "alignof",
        "asm",
        "auto",
        "bool",
        "case",
        "catch",
        "char",
        "concept",
        "const",
        "constexpr",
        "default",
        "delete",
        "do",
        "double",
        "enum",
        "explicit",
        "export",
        "extern",
        "false",
        "float",
        "friend",
        "goto",
        "inline",
        "int",
        "long",
        "mutable",
        "namespace",
        "new",
        "nullptr",
        "operator",
        "private",
        "protected",
        "public",
        "register",
        "requires",
        "short",
        "signed",
        "sizeof",
        "static",
        "struct",
        "switch",
        "template",
        "this",
        "throw",
        "true",
        "typedef",
        "typename",
        "union",
        "unsigned",
        "using",
        "virtual",
        "void",
        "volatile",
        "xor",
    ]
)

T = TypeVar("T")
Scope = Mapping[str, Number | Expression | None]  # None: a name that stays open


class Table:
    def __init__(self, path: Path, where: str, items: dict[str, Any]) -> None:
        self.path, self.where, self.items = path, where, items

    @classmethod
    def read(cls, path: Path) -> Table:
        try:
            table = cls(path, "", tomllib.loads(text := _text_of(path)))
        except UnicodeDecodeError:
            raise DeclarationError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
        except ValueError as error:
            # With the line as Python writes it, which shows a no-break space and its like.
            at = re.search(r"at line (\d+)", str(error))
            line = text.split("\n")[int(at[1]) - 1] if at else ""
            problem = shortened(f"{error}: {line!r}" if line else str(error))
            raise DeclarationError(f"{path}: not valid TOML: {problem}") from None
        except RecursionError:
            raise DeclarationError(f"{path}: {_TOO_DEEP}") from None
        except OSError as error:
            raise DeclarationError(f"{path}: {error.strerror}") from None
        for key, value in table.items.items():
            table._require_small(key, value, 1)
        if (version := table.get("format", int, FORMAT)) != FORMAT:
            table.fail("format", f"this archkiln reads format {FORMAT}, not {version}. Upgrade it.")
        return table

    def key_path(self, key: str) -> str:
        shown = key if re.fullmatch(r"[\w-]*", key) else json.dumps(key, ensure_ascii=False)
        return ".".join(part for part in (self.where, shown) if part)

    def fail(self, key: str, problem: str) -> NoReturn:
        place = shortened(self.key_path(key))
        raise DeclarationError(f"{self.path}: {place}: {shortened(problem)}")

    def allow(self, *keys: str) -> None:
        for key in self.items:
            if key not in keys:
                self.fail(key, f"unknown key. {suggest(key, keys)}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of a key, which must be there unless it has a default."""
        if key in self.items:
            return self._typed(key, self.items[key], kind)
        if default is None:
            self.fail(key, f"missing. Add it, as {_TYPE_NAMES[kind]}.")
        return default

    def positive(self, key: str) -> int:
        if (value := self.get(key, int)) < 1:
            self.fail(key, f"expected a positive integer, found {value}.")
        return value

    def list_of(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        return [self._typed(key, item, kind) for item in self.get(key, list, default)]

    def choice(self, key: str, value: str, what: str, known: Collection[str]) -> str:
        if value not in known:
            self.fail(key, f"unknown {what} {value!r}. {suggest(value, known)}")
        return value

    def table(self, key: str, *, required: bool = False) -> Table:
        return Table(self.path, self.key_path(key), self.get(key, dict, None if required else {}))

    def tables(self, key: str, *, required: bool = False) -> Iterator[tuple[str, Table]]:
        """The named tables under a key, in the file's order."""
        parent = self.table(key, required=required)
        if required and not parent.items:
            self.fail(key, "is empty. Add an entry.")
        for name in parent.items:
            yield parent.identifier(name, name), parent.table(name)

    def identifier(self, key: str, name: str) -> str:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            self.fail(key, f"{name!r} is no name. Use a-z, 0-9 and _, starting with a letter.")
        if keyword.iskeyword(name) or name in _CPP_WORDS or name in FUNCTIONS:
            self.fail(key, f"{name!r} is a reserved word. Choose another name.")
        return name

    def expression(self, key: str, scope: Scope, default: int | None = None) -> Expression:
        if key not in self.items and default is None:
            self.fail(key, "missing. Add it, as an integer or an expression in quotes.")
        return self._parse(key, self.items.get(key, default), scope)

    def expressions(
        self, key: str, scope: Scope, most: int, default: list[Any] | None = None
    ) -> tuple[Expression, ...]:
        items = self.get(key, list, default)
        if key in self.items and not 1 <= len(items) <= most:
            self.fail(key, f"expected 1 to {most} entries, found {len(items)}.")
        return tuple(self._parse(key, item, scope) for item in items)

    def _parse(self, key: str, source: Any, scope: Scope) -> Expression:
        if not isinstance(source, str | int):
            self.fail(key, f"expected an integer or an expression in quotes, found {source!r}.")
        try:
            parsed = Expression(source)
            for name in sorted(parsed.names):
                self.choice(key, name, "name", scope)
            values = {name: value for name in parsed.names if (value := scope[name]) is not None}
            return parsed.bind(values).require_small()
        except (ValueError, ArithmeticError) as error:
            self.fail(key, str(error))

    def _require_small(self, key: str, value: Any, depth: int) -> None:
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            self.fail(key, "the number does not fit 64 bits.")
        if not isinstance(value, list | dict):
            return
        if depth > _MOST_DEPTH:
            self.fail(key, _TOO_DEEP)
        if len(value) > _MOST_ENTRIES:
            self.fail(key, f"has {len(value)} entries, over the limit of {_MOST_ENTRIES}.")
        if isinstance(value, list):
            for item in value:
                self._require_small(key, item, depth + 1)
        else:
            inner = Table(self.path, self.key_path(key), value)
            for name, item in value.items():
                inner._require_small(name, item, depth + 1)

    def _typed(self, key: str, value: Any, kind: type[T]) -> T:
        if type(value) is not kind:
            quoted = isinstance(value, str) and kind in (int, bool)
            mend = " Remove the quotes." if quoted else ""
            self.fail(key, f"expected {_TYPE_NAMES[kind]}, found {value!r}.{mend}")
        return value


def _text_of(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise DeclarationError(f"{path}: longer than the limit of {_MOST_CHARACTERS} characters.")
    # The parser's memory grows with the square of a dotted key's length.
    if _LONG_KEY.search(text):
        raise DeclarationError(f"{path}: {_TOO_DEEP}")
    return text
