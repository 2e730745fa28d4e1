"""What the manual points at exists: pages, headings, tests and system packages."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """Each link within the project, as a file and an anchor."""
    targets = (target.partition("#") for target in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in target)
    return [((page.parent / file).resolve() if file else page, anchor) for file, _, anchor in targets]


def anchors(page):
    """The headings' anchors, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_its_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


def test_pages_that_the_source_names_exist():
    folders = ["base", "bench", "cmake", "comm", "examples", "launcher", "offload", "partition", "python", "runtime"]
    files = [file for folder in [*folders, "scripts", "simulator", "tests"] for file in (ROOT / folder).rglob("*")]
    texts = [
        file.read_bytes() for file in [*files, ROOT / "pyproject.toml"] if file.is_file() and file.suffix != ".pyc"
    ]
    named = {name.decode() for text in texts for name in re.findall(rb"\bdocs/[\w-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_each_situation_names_tests_that_exist():
    sources = "".join(path.read_text() for ending in ("cpp", "py") for path in (ROOT / "tests").rglob(f"*.{ending}"))
    table = (ROOT / "docs" / "contributing.md").read_text().split("| Situation |")[1].split("\n\n")[0]
    rows = table.splitlines()[2:]
    assert rows
    for row in rows:
        names = re.findall(r"`(\w+)`", row.split(" | ")[-1])
        assert names, row
        assert [name for name in names if not re.search(rf"\b{name}\b", sources)] == []


def test_the_first_guide_installs_every_package_that_the_build_needs():
    command = re.search(r"apt-get install((?:.*\\\n)*.*)", (ROOT / "docs" / "first-lora.md").read_text())[1]
    lines = (ROOT / "requirements" / "apt.txt").read_text().splitlines()
    # pip brings its own CMake and Ninja, and the others serve only the tests, scripts/wheel or a faster build.
    spared = {"cmake", "ninja-build", "ccache", "mold", "iproute2", "libgmock-dev", "libgtest-dev", "patchelf"}
    assert set(command.split()) - {"\\"} == {line for line in lines if not line.startswith("#")} - spared
