"""Every link in the manual, and every page that the source names, leads somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]
SOURCES = ("common", "server", "client", "sdk", "benchmarks", "examples", "deploy")


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", it.lower()).replace(" ", "-") for it in headings}


def exists(base, link):
    name, _, anchor = link.partition("#")
    target = base.parent / name if name else base
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_lead_to_a_page_and_a_heading():
    links = [(page, it) for page in PAGES for it in re.findall(r"\]\(([^)\s:]+)\)", prose(page))]
    assert len(links) > 100
    assert [f"{page.relative_to(ROOT)}: {it}" for page, it in links if not exists(page, it)] == []


def test_the_pages_that_the_source_names_exist():
    kinds = ".py", ".toml", ".yaml", ".ipynb"
    files = [it for name in SOURCES for it in (ROOT / name).rglob("*") if it.suffix in kinds]
    named = {
        it for file in files for it in re.findall(r"docs/[\w/-]+\.md[#\w-]*", file.read_text())
    }
    assert named
    assert [it for it in named if not exists(ROOT / "README.md", it)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / it for it in re.findall(r"\]\(([^)#\s:]+)", index.read_text())}
    assert set(ROOT.glob("docs/*/*.md")) <= listed
