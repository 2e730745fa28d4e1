"""The figures that the C++ tests record."""

import json
import re
from collections.abc import Iterator
from typing import Any

from suite.figures import Figure
from suite.setting import NO_CARD, Command, Setting, mpirun, output_of, program


def recorded(setting: Setting, name: str, ranks: int, tests: str, arguments: Command = ()) -> list[dict[str, Any]]:
    """Each test's properties on rank 0."""
    file = setting.scratch / "records.json"
    command = [program(name), f"--gtest_filter={tests}"]
    others = [":", "-np", ranks - 1, *command, *arguments] if ranks > 1 else []
    variables = NO_CARD | {"OMP_NUM_THREADS": "1"}
    output_of([*mpirun(1, bind=False), *command, f"--gtest_output=json:{file}", *arguments, *others], variables)
    return [test for suite in json.loads(file.read_text())["testsuites"] for test in suite["testsuite"]]


def records(setting: Setting) -> Iterator[Figure]:
    """What the tests record: a rank's share of memory, errors against plain LibTorch, and reading beside arithmetic"""
    trainings = []
    for ranks in (1, 2, 3):
        (shares,) = recorded(setting, "runtime_test", ranks, "Memory.Under*")
        for tier in ("host", "device"):
            size = float(shares[f"{tier}_bytes_per_parameter"])
            yield Figure(f"{tier} memory for a pair of parameters, on each of {ranks}", [size], "bytes")
        trainings += recorded(setting, "runtime_test", ranks, "Matrix/Parity.*")
    for dtype in ("fp32", "fp16", "bf16"):
        for error in ("loss", "weight"):
            worst = max(float(test[f"{error}_error"]) for test in trainings if dtype in test["name"])
            yield Figure(f"{dtype}: worst {error} error", [1e6 * worst], "ppm")

    for leg, ranks in enumerate((2, 1, 3)):
        relays = recorded(setting, "checkpoint_test", ranks, "Relay.*", [leg, setting.scratch / "relay"])
        for state in ("fp32", "8bit", "8bit_sr"):
            if errors := [1e6 * float(test[state]) for test in relays if state in test]:
                yield Figure(f"{state}: weight error after resuming on {ranks}", [max(errors)], "ppm")

    (reading,) = recorded(setting, "disk_test", 1, "Hollow.Reading*")
    for work, seconds in zip(("arithmetic", "reading", "both"), re.findall(r"[\d.]+", reading["seconds"]), strict=True):
        yield Figure(f"a pass over weights in files: {work}", [float(seconds)], "s")
