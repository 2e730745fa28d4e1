"""Makes the tables of docs/flags.md from the programs' --help. Run it to write them: flag_table.py DT_LAUNCH"""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "flags.md"
FIRST_TABLE = "## Defaults that differ"
UNNEEDED = "Flags of diffusers' scripts that have no effect"
REFUSED = "Flags of diffusers' scripts that are refused"
RUNTIME = "Runtime flags"
KOHYA_SYNONYMS = "Flags of kohya's trainers that have another name"
KOHYA_UNNEEDED = "Flags of kohya's trainers that have no effect"
KOHYA_REFUSED = "Flags of kohya's trainers that are refused"
TITLES = {
    UNNEEDED: "Not needed",
    REFUSED: "Refused",
    KOHYA_SYNONYMS: "kohya's names",
    KOHYA_UNNEEDED: "kohya's flags that are not needed",
    KOHYA_REFUSED: "kohya's flags that are refused",
}
PROGRAMS = {"C": "train_controlnet", "D": "train_dreambooth"}


@dataclass
class Flag:
    group: str
    takes: str
    default: str
    meaning: str


def script_defaults() -> dict[str, dict[str, str]]:
    """For each of diffusers' scripts, its flags and their defaults: a value, "None" or "switch"."""
    lines = Path(__file__).with_name("script_flags.tsv").read_text().splitlines()
    header, *rows = (line.split("\t") for line in lines)
    return {name: {row[0]: row[i] for row in rows if row[i] != "-"} for i, name in enumerate(header) if i}


def read_help(launcher: Path, script: str) -> dict[str, Flag]:
    text = subprocess.check_output([launcher, f"{script}.py", "--help"], text=True)
    flags = {}
    for group, body in re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE):
        for entry in re.split(r"^  (?=--)", body, flags=re.MULTILINE)[1:]:
            name, takes, default, meaning = re.match(r"(\S+) (\S*)(?: \(=(\S+)\))?(.*)", entry, re.DOTALL).groups("")
            flags[name] = Flag(group, takes, default, " ".join(meaning.split()))
    return flags


def read_all(launcher: Path) -> dict[str, dict[str, Flag]]:
    return {script: read_help(launcher, script) for script in script_defaults()}


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def as_text(meaning: str) -> str:
    return re.sub(r"--\w+|<output_dir>[\w/]*", r"`\g<0>`", meaning)


def tables(scripts: dict[str, dict[str, Flag]]) -> str:
    theirs = {name for flags in script_defaults().values() for name in flags}
    groups, differing = {}, []
    for name in dict.fromkeys(name for flags in scripts.values() for name in flags):
        found = {script: flags[name] for script, flags in scripts.items() if name in flags}
        defaults = {flag.default for flag in found.values()}
        variants = {}
        for letter, program in PROGRAMS.items():
            if program in found and found[program].group != RUNTIME:
                flag = found[program]
                variants.setdefault((flag.group, flag.takes, flag.meaning), []).append(letter)
        for (group, takes, meaning), letters in variants.items():
            default = "by script" if len(defaults) > 1 else min(defaults)
            label = f"`{f'{name} {takes}'.strip()}`{'' if name in theirs or group in TITLES else ' +'}"
            groups.setdefault(group, []).append([label, " ".join(letters), default, as_text(meaning)])
        if len(defaults) > 1:
            differing.append([f"`{name}`", *(found[script].default if script in found else "" for script in scripts)])

    text = f"{FIRST_TABLE}\n\n" + table(["Flag", *(f"`{script}.py`" for script in scripts)], differing)
    for group in sorted(groups, key=lambda title: title in TITLES):
        if group in TITLES:
            rows = [[label, letters, meaning] for label, letters, _, meaning in groups[group]]
            text += f"\n## {TITLES[group]}\n\n" + table(["Flag", "In", "Answer"], rows)
        else:
            text += f"\n## {group}\n\n" + table(["Flag", "In", "Default", "Meaning"], groups[group])
    return text


if __name__ == "__main__":
    MANUAL.write_text(MANUAL.read_text().split(FIRST_TABLE)[0] + tables(read_all(Path(sys.argv[1]))))
