"""Every relative link in the manual leads to a file, and to a heading if it names one."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    """Leaves out fenced code, where a comment looks like a heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """GitHub lowers a heading's case, drops its punctuation and turns its spaces into hyphens."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_counts_as_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## 1. `baton fit`\n"
        "```sh\n# comment\n```\n"
        "[a](#1-baton-fit) [b](page.md#1-baton-fit) [c](https://example.com/x.md)\n"
        "[d](#comment) ![e](gone.svg) [f](page.md#gone)\n"
    )
    assert broken_links(page) == ["#comment", "gone.svg", "page.md#gone"]
