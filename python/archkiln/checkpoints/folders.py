"""Changes all the files of a folder as one, whenever the process may die.

A save writes WORK/new, moves what it replaces to WORK/old, renames config.json into place, and
then moves in the rest. The folder is old until that one rename and new after it, and `displaced`
finds whichever of its files are not in place. Other loaders see no weights in between.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# What transformers looks for, in its order, and what diffusers does.
FAMILIES = (
    (SINGLE, INDEX),
    ("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
)
ENTRY_POINTS = [name for family in FAMILIES for name in family]
_WORK, _LOCK = ".archkiln-", ".archkiln.lock"


def displaced(folder: Path) -> dict[str, Path]:
    """The files that belong in the folder, but that a killed save left elsewhere."""
    files = (file for work in _leftovers(folder) for file in _still_due(work))
    # A hub's cache holds links, which are relative to where they were.
    return {file.name: folder / file.readlink() if file.is_symlink() else file for file in files}


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder to write in. Saves take turns, so any other such folder is a leftover."""
    folder.mkdir(parents=True, exist_ok=True)
    work = folder / (_WORK + uuid4().hex[:8])
    with FileLock(folder / _LOCK):
        try:
            for leftover in _leftovers(folder):
                _settle(leftover, _still_due(leftover))
            (work / "new").mkdir(parents=True)
            yield work / "new"
        finally:
            _settle(work, _due(work))
            with suppress(OSError):  # Windows cannot delete it while it is held
                (folder / _LOCK).unlink()


def publish(staged: Path, replaced: Iterable[Path]) -> None:
    """Puts in one file, or a config.json and its files. Leaving `staging` finishes the job."""
    folder, files = staged.parent.parent, list(staged.iterdir())
    (probe := staged.with_name("mode")).touch()  # safetensors ignores the umask
    for file in files:
        with suppress(PermissionError):  # FAT has no modes
            shutil.copymode(probe, file)
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
    if len(files) == 1:
        files[0].replace(folder / files[0].name)
        return
    (old := staged.with_name("old")).mkdir()
    for file in reversed(_in_order(replaced)):
        if file.name != CONFIG:
            file.replace(old / file.name)
    (staged / CONFIG).replace(folder / CONFIG)


def _leftovers(folder: Path) -> list[Path]:
    return list(folder.glob(_WORK + "[0-9a-f]" * 8))


def _due(work: Path) -> list[Path]:
    if not (work / "old").is_dir():
        return []
    return list((work / ("old" if (work / "new" / CONFIG).exists() else "new")).glob("*"))


def _still_due(work: Path) -> list[Path]:
    """Nothing, if another program has since put its own model in the folder."""
    files = _due(work)
    awaited = any(file.name in ENTRY_POINTS for file in files)
    return [] if awaited and any(work.with_name(name).exists() for name in ENTRY_POINTS) else files


def _settle(work: Path, files: list[Path]) -> None:
    for file in _in_order(files):
        file.replace(work.with_name(file.name))
    # First, since `old` beside a `new` that has lost its config.json would mean a commit.
    if (work / "new" / CONFIG).exists() and (work / "old").is_dir():
        shutil.rmtree(work / "old")
    shutil.rmtree(work, ignore_errors=True)  # Windows cannot delete a file that is mapped


def _in_order(files: Iterable[Path]) -> list[Path]:
    """What a loader starts from comes last, when all that it leads to is there."""
    ranks = {name: rank for rank, name in enumerate(ENTRY_POINTS)}
    return sorted(files, key=lambda file: (ranks.get(file.name, -1), file.name))
