"""The report: one Markdown file that is fit to be published, to which each run adds its parts."""

import contextlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|(^|_)(API)?KEY($|_)", re.IGNORECASE)
SHORTEST_SECRET = 6
TAIL_LINES = 60
LINE_LENGTH = 400


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    REHEARSED = "rehearsed"
    SKIPPED = "skipped"
    UNFINISHED = "UNFINISHED"


@dataclass
class Result:
    part: str
    name: str
    verdict: Verdict = Verdict.UNFINISHED
    seconds: float = 0
    note: str = ""
    #: An excerpt.
    output: str = ""
    #: Whether the check used the GPU, be it a real one or the stand-in.
    on_gpu: bool = False


def redact(text: str) -> str:
    """Drops colours, the values of secret variables, passwords in URLs, and the home folder's name."""
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)
    secrets = [value for name, value in os.environ.items() if SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "[hidden]")
    text = re.sub(r"(?<=://)[^/\s]+@", "[hidden]@", text)
    home = os.environ.get("HOME", "").rstrip("/")
    return re.sub(re.escape(home) + r"\b", "~", text) if home else text


def excerpt(output: str) -> str:
    """The end of an output. A suite ends with mere names, so its first failure is shown too."""
    lines = [line[:LINE_LENGTH] for line in redact(output).splitlines()]
    earlier, tail = lines[:-TAIL_LINES], lines[-TAIL_LINES:]
    if not earlier:
        return "\n".join(tail)
    first = next((index for index, line in enumerate(earlier) if re.search(": Failure$|error: ", line)), len(earlier))
    return "\n".join([*earlier[first : first + TAIL_LINES // 3], "[...]", *tail])


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def conclude(results: list[Result], stand_in: bool) -> tuple[int, str]:
    """The exit status, and what it means."""

    def named(verdict: Verdict) -> str:
        return "; ".join(result.name for result in results if result.verdict == verdict)

    findings = [f"{verdict}: {named(verdict)}." for verdict in (Verdict.UNFINISHED, Verdict.FAILED) if named(verdict)]
    status = 1 if findings else 3
    if stand_in:
        findings.insert(0, "No real GPU ran: the GPU was dt's stand-in, which computes nothing.")
    elif not findings and not any(result.on_gpu for result in results):
        findings.append("Nothing failed, but no test ran on a GPU.")
    if skipped := named(Verdict.SKIPPED):
        findings.append(f"Skipped, and so not passed: {skipped}.")
    return (status, " ".join(findings)) if findings else (0, "Passed.")


@dataclass
class Report:
    path: Path
    #: All that could be run here, in the order of the report's rows.
    parts: list[str]
    #: What the results are about. Those about anything else are not kept.
    subject: str = ""
    machine: str = ""
    stand_in: bool = False
    results: list[Result] = field(default_factory=list)

    @property
    def record(self) -> Path:
        return self.path.with_name(f"{self.path.name}.json")

    def earlier_results(self) -> list[Result]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self.record.read_text())
            if record["subject"] == self.subject:
                return [Result(**row) for row in record["results"]]
            print(f"note: {self.path} was about {record['subject']}, and is begun anew.")
        return []

    def not_run(self) -> list[str]:
        return [part for part in self.parts if all(result.part != part for result in self.results)]

    def write(self) -> None:
        rank = {part: place for place, part in enumerate(self.parts)}
        results = sorted(self.results, key=lambda result: rank.get(result.part, len(rank)))
        rows = ["| Check | Verdict | Seconds | Note |", "| --- | --- | --- | --- |"]
        rows += [f"| {row.name} | {row.verdict} | {row.seconds:.0f} | {row.note} |" for row in results]
        conclusion = conclude(results, self.stand_in)[1]
        if self.not_run():
            conclusion = f"So far: {conclusion}\n\nNot run yet: {' '.join(self.not_run())}"
        sections = ["# dt GPU check, format 2", conclusion, "\n".join(rows), "## Machine", fenced(self.machine)]
        for result in results:
            if result.output:
                sections += [f"## {result.name}", fenced(result.output)]
        self.path.write_text(redact("\n\n".join(sections)) + "\n", encoding="utf-8", errors="replace")
        kept = [asdict(result) | {"note": redact(result.note)} for result in results]
        self.record.write_text(json.dumps({"subject": self.subject, "results": kept}, indent=1))
