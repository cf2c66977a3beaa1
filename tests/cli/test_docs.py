"""The code that docs/papers.md names exists, and the links of all pages lead somewhere."""

import ast
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest

from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"`[^`]*`")
CODE_NAME = re.compile(r"([\w/]+\.py):(\w+(?:\.\w+)*)")
HEADING = re.compile(r"^#{1,6} +(.+)", re.MULTILINE)
TARGET = re.compile(r"""(?:\]\(|^\[[^\]]+\]: +|\b(?:src|href)=")([^\s)"]+)""", re.MULTILINE)


def definitions(body, prefix=""):
    """The names that a module defines, with the members of its classes as Class.member."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield prefix + node.name
        if isinstance(node, ast.ClassDef):
            yield from definitions(node.body, f"{prefix}{node.name}.")
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (prefix + target.id for target in targets if isinstance(target, ast.Name))


def exists(path, name):
    file = ROOT / path
    return file.is_file() and name in definitions(ast.parse(file.read_bytes()).body)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them: a repeated heading gets -1, -2 and so on."""
    headings = HEADING.findall(prose(page))
    slugs = Counter(re.sub(r"[^\w -]", "", text.strip().lower()).replace(" ", "-") for text in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def broken_links(page):
    for target in TARGET.findall(INLINE_CODE.sub("", prose(page))):
        url = urlsplit(target)
        if url.scheme or url.netloc:
            continue
        file = page.parent / unquote(url.path) if url.path else page
        is_section = url.fragment and file.suffix == ".md"
        if not file.exists() or (is_section and unquote(url.fragment) not in anchors(file)):
            yield target


def test_the_code_that_the_papers_page_names_exists():
    pages = "".join(
        (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("papers.md", "extending.md")
    )
    named = [(path, name) for path, name in CODE_NAME.findall(pages) if "/" in path]
    assert named
    assert [f"{path}:{name}" for path, name in named if not exists(path, name)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_anchors_and_images_resolve(page):
    assert list(broken_links(page)) == []


def test_the_checks_notice_what_is_missing(tmp_path):
    assert exists("data/padding.py", "Padding.tail")
    assert not exists("data/padding.py", "tail")
    assert not exists("data/gone.py", "Padding")
    page = tmp_path / "page.md"
    page.write_text(
        "# It's `here`\n[a](#its-here) [b](page.md#its-here) [c](https://example.org) `[d](code.md)`\n"
        "```sh\n# comment\n[e](fenced.md)\n```\n"
        "[`f`](gone.md) ![g](gone.png) [h](page.md#gone) [i](#comment)\n"
    )
    assert list(broken_links(page)) == ["gone.md", "gone.png", "page.md#gone", "#comment"]
