"""The docs point at files and headings that exist."""

import re

import pytest

from environment import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def source_paths(text):
    names = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    return [ROOT / ("" if name.startswith("nodes/") else "parallel_core") / name for name in names]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_architecture_names_real_files_and_every_folder_of_the_core():
    named = source_paths(ARCHITECTURE.replace("`parallel_core/`", ""))
    assert [path for path in named if not path.exists()] == []
    folders = {file.parent for file in ROOT.glob("parallel_core/*/__init__.py")}
    assert folders - set(named) == set()


def test_the_reading_path_is_as_long_as_it_says():
    section = ARCHITECTURE.partition("## A reading path")[2].partition("\n## ")[0]
    lines = sum(len(path.read_bytes().splitlines()) for path in source_paths(section))
    stated = int(re.search(r"about ([\d,]+) lines", section)[1].replace(",", ""))
    assert lines == pytest.approx(stated, rel=0.15)
