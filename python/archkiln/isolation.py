"""Runs kernels in another process, so that one that crashes or hangs takes only that along."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from archkiln.errors import ArchkilnError, UnsupportedError

_START_SECONDS = 600  # a first import of torch can be very slow
_KILL_SECONDS = 30


class WorkerError(ArchkilnError):
    """`kind` is "refused", "wrong" (an assertion failed), "crashed" or "hung"."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Worker:
    """Calls the methods of `make()`, an object in a process that is replaced after each crash."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._process: Any = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *raised: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._process:
            return
        # A server that has imported torch, but has not touched the GPU, makes restarts quick.
        context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
        context.set_forkserver_preload(["torch"])
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._make), daemon=True)
        process.start()
        self._process = process
        theirs.close()
        try:
            self._receive(_START_SECONDS)
        except WorkerError as error:
            self.stop()
            raise ArchkilnError(str(error)) from None

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        self.start()
        self._pipe.send((method, arguments))
        return self._receive(seconds)

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.join(_KILL_SECONDS)
            self._pipe.close()

    def _receive(self, seconds: float) -> Any:
        kind, value = "hung", f"no answer in {seconds:g} s"
        try:
            if self._pipe.poll(seconds):
                kind, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(_KILL_SECONDS)
            kind, value = "crashed", f"the process ended with status {self._process.exitcode}"
        if kind == "done":
            return value
        # After a fault, a GPU's context fails every later call.
        if kind in ("crashed", "hung"):
            self.stop()
        raise WorkerError(kind, value)


def _serve(pipe: Connection, make: Callable[[], Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    os.dup2(sys.stderr.fileno(), 1)  # standard output is for the command's result
    kind, served = _attempt(make)
    pipe.send((kind, None if kind == "done" else served))
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(_attempt(getattr(served, method), *arguments))


def _attempt(function: Callable[..., Any], *arguments: Any) -> tuple[str, Any]:
    try:
        return "done", function(*arguments)
    except UnsupportedError as error:
        return "refused", str(error)
    except AssertionError as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "wrong", str(error) or f"{Path(place.filename).name}:{place.lineno}: {place.line}"
    except Exception as error:
        ours = isinstance(error, ArchkilnError)
        return "crashed", str(error) if ours else f"{type(error).__name__}: {error}"
