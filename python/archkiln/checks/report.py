"""Checks instances in a worker, and words the results so that they are fit to send to others."""

import getpass
import platform
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from importlib import import_module
from typing import Any

from archkiln.isolation import Worker, WorkerError
from archkiln.runtime.manifest import Manifest

_PATH = re.compile(
    r"""(?<=['"])(?:[A-Za-z]:[\\/]|[~.]*[\\/])[^'"\n]*(?=['"])"""
    # A folder's name may have spaces in it.
    r"""|(?<![\w/])(?:[A-Za-z]:|[~.]*)[\\/](?=\S)(?:[^\\/:'"\n]*[\\/])*[^\s:'"]*"""
)
_MOST_CHARACTERS = 600


def checker(where: str) -> Any:
    """Only the worker imports torch."""
    return import_module("archkiln.checks.checker").Checker(where)


def check_each(
    worker: Worker, instances: Sequence[dict[str, Any]], timeout: float
) -> Iterator[dict[str, Any]]:
    for instance in instances:
        worker.start()
        start, found = time.monotonic(), {"result": "passed"}
        try:
            worker.call(timeout, "check", instance)
        except WorkerError as error:
            found = {"result": error.kind, "detail": impersonal(str(error))[:_MOST_CHARACTERS]}
        yield {"op": instance["op"], **found, "seconds": round(time.monotonic() - start, 2)}


def image_hashes(manifest: Manifest, backend: str) -> dict[str, str]:
    images = manifest.data["images"].values()
    files = (manifest.folder / image[backend]["file"] for image in images if backend in image)
    return {file.name: sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()}


def impersonal(text: str) -> str:
    """Errors from drivers and from torch can name paths, the user and the host."""
    text, names = _PATH.sub("<path>", text), [platform.node()]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?i)\b{re.escape(name)}\b", "<name>", text)
    return text
