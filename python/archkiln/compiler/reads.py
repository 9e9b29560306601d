"""What a compiler read, by content. Dates say nothing after `cp -p`, `mv` or unpacking an archive.

Each unit's command runs this file by its path, so it imports nothing of ours.
"""

import json
import os
import re
import subprocess
import sys
import time
from hashlib import sha256

Reads = dict[str, str]  # each file's digest
RECORD_SUFFIX = ".read"


def digest_of(path: str | os.PathLike[str]) -> str:
    """The same with either line ending, and "" for a file that is not there."""
    try:
        with open(path, "rb") as file:
            return sha256(file.read().replace(b"\r\n", b"\n")).hexdigest()
    except OSError:
        return ""


def listed_in(depfile: str | os.PathLike[str], folder: str | os.PathLike[str], start: int) -> Reads:
    """For a compiler that started in `folder` at `start` ns. A file changed since then gets "?"."""
    with open(depfile, "rb") as file:
        text = os.fsdecode(file.read()).partition(": ")[2]
    words = re.findall(r"(?:\\ |\S)+", re.sub(r"\\\r?\n", " ", text))
    paths = (os.path.join(folder, re.sub(r"\\([ #])|\$(\$)", r"\1\2", word)) for word in words)
    digests = {path: digest_of(path) for path in paths}
    return {
        path: digest if digest and os.stat(path).st_ctime_ns <= start else "?"
        for path, digest in digests.items()
    }


def _compile(output: str, folders: str, _compiler_identity: str, *command: str) -> int:
    """The identity is only there to change the command, for which Ninja compiles again."""
    record, start = output + RECORD_SUFFIX, time.time_ns()
    if os.path.exists(record):
        os.remove(record)
    # nvcc hands -I to a shell, and so breaks on quotes and commas in a path.
    status = subprocess.run(command, env=os.environ | {"CPATH": folders}).returncode
    if status == 0:
        with open(f"{record}~", "w") as file:
            json.dump(listed_in(f"{output}.d", os.getcwd(), start), file)
        os.replace(f"{record}~", record)
    return status


if __name__ == "__main__":
    sys.exit(_compile(*sys.argv[1:]))
