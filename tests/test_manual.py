"""Every link in the manual, and every page that the code names, leads somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
CODE_FOLDERS = ["src", "shaders", "tests", "benches", "examples", "fuzz"]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, origin):
    name, _, anchor = link.partition("#")
    target = origin.parent / name if name else origin
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_links_between_pages():
    links = [
        (link, page)
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    ]
    assert links
    assert [(link, page.name) for link, page in links if not leads_somewhere(link, page)] == []


def test_the_pages_that_code_names():
    links = [
        (link, file.name)
        for folder in CODE_FOLDERS
        for pattern in ("*.rs", "*.py", "*.wgsl")
        for file in (ROOT / folder).rglob(pattern)
        if "target" not in file.relative_to(ROOT).parts[:2]
        for link in re.findall(r"\bdocs/[a-z-]+\.md(?:#[\w-]+)?", file.read_text("utf-8"))
    ]
    assert links
    readme = ROOT / "README.md"
    assert [(link, file) for link, file in links if not leads_somewhere(link, readme)] == []
