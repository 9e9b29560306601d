"""The docs against the build."""

import re

import pytest

from support.machines import EMULATED, MANIFEST
from support.projects import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def test_the_support_table_has_every_op_and_target():
    lines = (REPOSITORY / "docs/support.md").read_text().splitlines()
    heading, *rows = (
        re.findall(r"[\w-]+", line) for line in lines if line.startswith(("| Op", "| `"))
    )
    assert heading[1:] == [target["name"] for target in MANIFEST.targets]
    assert [row[0] for row in rows] == MANIFEST.data["ops"]
    for row in rows:
        assert [
            target for target, level in zip(heading, row, strict=True) if level == "Emulated"
        ] == EMULATED


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    for file, anchor in links:
        text = (page.parent / file if file else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")  # as GitHub makes anchors
            for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings, f"{file}#{anchor}"
