"""Wheels and source archives through scikit-build-core, with a build folder that is kept."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path
from shutil import move

from archkiln.errors import BuildError

_OPTIONS = ("TARGETS", "OPS", "CROSS_RUN", "JOBS", "LINE", "WHEEL", "IMAGES")
_CALL_HOOK = """
import sys
from scikit_build_core import build
getattr(build, sys.argv[1])(sys.argv[2], dict(setting.split("=", 1) for setting in sys.argv[3:]))
"""


def build_wheel(
    project: Path, folder: Path, options: dict[str, str], out: Path, tag: str = ""
) -> Path:
    """Progress goes to standard error."""
    settings = {"build-dir": folder.as_posix(), **({"wheel.tags": tag} if tag else {})}
    return _call_backend("build_wheel", project, options, settings, out)


def build_sdist(project: Path, out: Path) -> Path:
    return _call_backend("build_sdist", project, {}, {}, out)


def _call_backend(
    hook: str, project: Path, options: dict[str, str], settings: dict[str, str], out: Path
) -> Path:
    if missing := [
        name for name in ("scikit_build_core", "nanobind", "psutil") if not find_spec(name)
    ]:
        raise BuildError(f"building needs {', '.join(missing)}: install archkiln's [build] extra")
    variables = {f"ARCHKILN_{name}": options.get(name, "") for name in _OPTIONS}
    settings = settings | {f"cmake.define.{name}": value for name, value in variables.items()}
    # The environment's own cmake and ninja, also when it is not activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    with tempfile.TemporaryDirectory() as staging:
        done = subprocess.run(
            [sys.executable, "-c", _CALL_HOOK, hook, staging, *map("=".join, settings.items())],
            cwd=project,
            env=os.environ | variables | {"PATH": path},
            stdout=sys.stderr,
        )
        if done.returncode != 0:
            raise BuildError("the build failed; the cause is above")
        (made,) = Path(staging).iterdir()
        out.mkdir(parents=True, exist_ok=True)
        return Path(move(made, out / made.name))
