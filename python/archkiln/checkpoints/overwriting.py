"""What a save replaces, and whether we wrote it."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from archkiln.checkpoints.configs import SIDE_FILES
from archkiln.checkpoints.documents import Document, json_object, read_object
from archkiln.checkpoints.errors import CheckpointError, listed
from archkiln.checkpoints.files import STAMP, SUFFIXES, open_file
from archkiln.checkpoints.folders import GENERATION_CONFIG, INDEX

_WEIGHTS = re.compile(
    r"(diffusion_pytorch_)?model((\.safetensors)?-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    re.IGNORECASE,
)


def replaced_in(folder: Path, written: Collection[str]) -> list[Path]:
    """The JSON that is written, and whatever a loader would read with or instead of the rest."""
    files = [file for file in sorted(folder.iterdir()) if _WEIGHTS.fullmatch(file.name)]
    stamps = [_stamp_of(file) for file in files]
    stale = [GENERATION_CONFIG] if _is_ours(folder / GENERATION_CONFIG, stamps) else []
    names = sorted({*written, *stale, *SIDE_FILES})
    return [folder / name for name in names if (folder / name).exists()] + files


def check_replaceable(files: list[Path], overwrite: bool) -> None:
    if folders := [file for file in files if file.is_dir()]:
        raise CheckpointError(f"save: {folders[0]} is a folder, where a file must go")
    if overwrite:
        return
    stamps = {file: _stamp_of(file) for file in files}
    foreign = [
        file.name for file in files if stamps[file] is None and not _is_ours(file, stamps.values())
    ]
    if foreign:
        raise CheckpointError(
            f"save: {files[0].parent.absolute()} holds {listed(foreign)}, which archkiln did not "
            "write. Save elsewhere, or pass overwrite=True to replace what is there."
        )


def _stamp_of(file: Path) -> Document | None:
    if file.suffix.lower() in SUFFIXES:
        with suppress(CheckpointError, OSError), open_file(file) as opened:
            return json_object((opened.metadata() or {}).get(STAMP, "").encode(), file)
    return None


def _is_ours(file: Path, stamps: Collection[Document | None]) -> bool:
    """A JSON file is, while it says what our weights beside it have on record."""
    if file.name == INDEX:
        return any(stamp is not None for stamp in stamps)
    recorded = [stamp[file.name] for stamp in stamps if stamp and file.name in stamp]
    with suppress(CheckpointError):
        return any(_text(record) == _text(read_object(file)) for record in recorded)
    return False


def _text(document: Document) -> str:
    return json.dumps(document, sort_keys=True)  # NaN equals itself only as text
