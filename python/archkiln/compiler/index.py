"""Static package indexes (PEP 503), one for each label.

pip takes the highest version that it sees, and in a shared index that would always be `+rocm`.
"""

import re
import shutil
from collections import defaultdict
from email.parser import BytesHeaderParser
from hashlib import sha256
from html import escape
from pathlib import Path
from urllib.parse import quote

from archkiln.compiler.wheel_checks import metadata_file, open_archive
from archkiln.errors import BuildError

UNLABELLED = "default"


def write_indexes(folder: Path, site: Path, base_url: str = "") -> dict[str, list[str]]:
    """The wheels of each label. With a base URL they are linked below it, and otherwise copied."""
    wheels = [p for p in sorted(folder.rglob("*.whl")) if site.resolve() not in p.resolve().parents]
    if not wheels:
        raise BuildError(f"there is no wheel under {folder}")
    links: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    copies = {}
    for wheel in wheels:
        project, label, python = _describe(wheel)
        url = quote(wheel.name)
        if base_url:
            url = f"{base_url.rstrip('/')}/{quote(wheel.relative_to(folder).as_posix())}"
        else:
            copies[site / label / project / wheel.name] = wheel
        url += f"#sha256={sha256(wheel.read_bytes()).hexdigest()}"
        links[label][project][wheel.name] = (
            f'href="{escape(url)}" data-requires-python="{escape(python)}"'
        )

    _write_page(site, {label: f'href="{label}/"' for label in links})
    for label, projects in links.items():
        _write_page(site / label, {project: f'href="{project}/"' for project in projects})
        for project, files in projects.items():
            _write_page(site / label / project, files)
    for copy, wheel in copies.items():
        shutil.copyfile(wheel, copy)
    return {label: [n for f in projects.values() for n in f] for label, projects in links.items()}


def _describe(path: Path) -> tuple[str, str, str]:
    """The project's normalized name, the label and the Pythons that it needs."""
    with open_archive(path) as wheel:
        fields = BytesHeaderParser().parsebytes(wheel.read(metadata_file(wheel, "METADATA")))
    project, label = (
        re.sub(r"[^a-z0-9]+", "-", text.lower())
        for text in (fields.get("Name", ""), fields.get("Version", "").partition("+")[2])
    )
    return project, label or UNLABELLED, fields.get("Requires-Python", "")


def _write_page(folder: Path, links: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    anchors = [f"<a {attributes}>{escape(text)}</a><br>" for text, attributes in links.items()]
    page = ["<!DOCTYPE html>", '<meta charset="utf-8">', "<title>Wheels</title>", *anchors, ""]
    (folder / "index.html").write_text("\n".join(page), encoding="utf-8")
