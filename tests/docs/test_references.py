"""The pages, headings, files and passes that the manual names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "tensorweld"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = prose(page)
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", re.sub("`.*?`", "", text)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    for path in re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", text):
        assert any((base / path).exists() for base in (ROOT, PACKAGE.parent, PACKAGE)), path


def test_each_pass_is_defined_where_the_architecture_says():
    text = prose(ROOT / "docs" / "architecture.md").partition("## Pass order")[2]
    rows = re.findall(r"(?m)^\| (`.*?) \| (`.*?) \|", text.partition("\n## ")[0])
    assert len(rows) > 20
    for passes, places in rows:
        paths = [PACKAGE / place for place in re.findall("`(.*?)`", places)]
        files = [
            file for path in paths for file in (path.glob("*.py") if path.is_dir() else [path])
        ]
        source = "".join(file.read_text("utf-8") for file in files)
        for name in re.findall("`(.*?)`", passes):
            assert re.search(rf"(def|class) {name}\b", source), name
