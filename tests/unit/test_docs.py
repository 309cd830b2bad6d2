"""The links between the Markdown pages, and the pages that the source names."""

import re

import pytest
from support.harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCES = [
    ROOT / "Makefile",
    *ROOT.glob("tb_debugger_plugin/**/*.py"),
    *ROOT.glob("frontend/src/**/*.ts"),
    *ROOT.glob("frontend/src/**/*.tsx"),
]


def outside_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """Return the targets of the page's links and images, except those on the web."""
    prose = re.sub(r"(`+).+?\1", "code", outside_code_blocks(page))
    return re.findall(r"\]\((?!https?:)([^)]*)\)", prose)


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", outside_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(target, page):
    name, _, anchor = target.partition("#")
    linked = page.parent / name if name else page
    return linked.exists() and (not anchor or anchor in anchors(linked))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [target for target in links(page) if not resolves(target, page)] == []


def test_every_page_that_the_source_names_exists():
    missing = [
        f"{source.relative_to(ROOT)} names {target}"
        for source in SOURCES
        for target in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", source.read_text(encoding="utf-8"))
        if not resolves(target, ROOT / "README.md")
    ]
    assert missing == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / target.partition("#")[0] for target in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()
