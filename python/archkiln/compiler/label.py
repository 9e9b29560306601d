"""A scikit-build-core metadata provider: the version, with the label of the wheel being built."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from archkiln.compiler.matrix import MATRIX_FILE, load_matrix


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, str]:
    typed = os.environ.get("ARCHKILN_WHEEL")
    label = load_matrix(Path(MATRIX_FILE)).release.wheel(typed).label if typed else ""
    return {"version": f"{settings['version']}+{label}" if label else settings["version"]}
