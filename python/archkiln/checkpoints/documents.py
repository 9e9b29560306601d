"""The JSON of a checkpoint, read in bounded memory."""

import json
import reprlib
from pathlib import Path
from typing import Any

from archkiln.checkpoints.errors import CheckpointError

Document = dict[str, Any]
# The index of a model with 400,000 tensors fits.
MOST_BYTES, _MOST_VALUES, _DEEPEST = 48 * 2**20, 2**20, 32


def read_object(file: Path) -> Document:
    try:
        check_size(file.stat().st_size, MOST_BYTES, file)
        return json_object(file.read_bytes(), file)
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error.strerror}") from None


def check_size(size: int, most: int, what: object) -> None:
    if size > most:
        raise CheckpointError(f"{what} is too large: it has {size:,} bytes, and may have {most:,}")


def check_values(text: bytes, what: object) -> None:
    """A value takes far more room parsed than written."""
    if sum(map(text.count, b",[{")) > _MOST_VALUES:
        raise CheckpointError(f"{what} is too large: it has over {_MOST_VALUES:,} values")


def json_object(text: bytes, what: object) -> Document:
    check_values(text, what)
    too_deep = CheckpointError(f"{what} is nested more than {_DEEPEST} deep")
    try:
        document = as_object(json.loads(text), what)
    except ValueError as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [document]
    for _ in range(_DEEPEST):
        insides = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [value for inside in insides for value in inside if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return document


def as_object(value: Any, what: object) -> Document:
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} should be a JSON object, but is {reprlib.repr(value)}")
    return value


def word(value: Any) -> str:
    """A setting as the formats' owners compare it, short enough for a message."""
    return str(value).strip().lower()[:60]
