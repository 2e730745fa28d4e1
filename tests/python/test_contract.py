"""Random training loops give under dt what they give under plain PyTorch, or are refused by name.

scripts/programs.py draws them. DT_PROGRAMS sets how many each layout runs, and DT_FIRST_PROGRAM the first one's seed.
"""

import collections
import os
from pathlib import Path

import pytest
import torch

PROGRAMS = Path(__file__).with_name("scripts") / "programs.py"
COUNT = int(os.environ.get("DT_PROGRAMS", "60"))
FIRST = int(os.environ.get("DT_FIRST_PROGRAM", "0"))
LAYOUTS = {
    "cpu": ("cpu", 1, "accelerate", []),
    "sim": ("sim", 1, "plain", []),
    "cpu-2": ("cpu", 2, "plain", []),
    "sim-2": ("sim", 2, "accelerate", []),
    "sim-2-on-device": ("sim", 2, "plain", ["--zero_stage", 2, "--offload_optimizer_device", "none"]),
}
KNOWN_REFUSALS = ["register_post_accumulate_grad_hook"]


def difference(actual, expected):
    """Describes the first thing that the two runs of a program saw differently, if there is any."""
    habits = []
    for (name, got), (expected_name, wanted) in zip(actual, expected, strict=False):
        habits += [got] if name == "habit" else []
        if name == "refused" and any(known in got for known in KNOWN_REFUSALS):
            return None
        try:
            assert name == expected_name, got
            if torch.is_tensor(wanted) or isinstance(wanted, float):
                torch.testing.assert_close(got, wanted, rtol=1e-3, atol=2e-5)
            else:
                assert (type(got), got) == (type(wanted), wanted)
        except (AssertionError, TypeError) as error:
            return f"{name}, after {habits}: {error}"
    return None if len(actual) == len(expected) else "one run saw more"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_programs_agree_with_plain_pytorch(layout, python, dt_launch, tmp_path, record_property):
    device, ranks, style, flags = LAYOUTS[layout]
    seeds = [FIRST + COUNT * list(LAYOUTS).index(layout), COUNT]
    python(PROGRAMS, tmp_path / "plain.pt", *seeds, "cpu", "plain", PYTHONPATH="")
    flags = ["--device", device, "--bucket_size", "8KiB", *flags]
    dt_launch(PROGRAMS, tmp_path / "dt.pt", *seeds, device.replace("sim", "cuda"), style, ranks=ranks, flags=flags)

    expected, actual = torch.load(tmp_path / "plain.pt"), torch.load(tmp_path / "dt.pt")
    assert not [seen[0][1] for seen in expected.values() if seen[0][0] == "failed"]
    faults = [f"seed {seed}: {why}" for seed in expected if (why := difference(actual[seed], expected[seed]))]
    counts = collections.Counter("refused" if seen[-1][0] == "refused" else "ran" for seen in actual.values())
    record_property("counts", dict(counts, differed=len(faults)))
    assert not faults, f"{len(faults)} of {COUNT} differ:\n" + "\n".join(faults[:5])
    assert counts["refused"] < COUNT / 5
