import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_situation_in_the_manual_names_tests_that_exist():
    sources = "".join(path.read_text() for ending in ("cpp", "py") for path in (ROOT / "tests").rglob(f"*.{ending}"))
    table = (ROOT / "docs" / "faults.md").read_text().split("| Situation |")[1]
    rows = [line for line in table.splitlines() if line.startswith("| ")][1:]
    assert rows
    for row in rows:
        names = re.findall(r"`(\w+)`", row.split(" | ")[-1])
        assert names, row
        assert [name for name in names if not re.search(rf"\b{name}\b", sources)] == []
