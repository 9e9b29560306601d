"""Writing that an interruption cannot leave half done."""

import os
from pathlib import Path


def replace_file(path: Path, text: str) -> None:
    """Afterwards the file is either as it was, or complete."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
