"""Runs the commands in the guides, page by page and in their order, and compares what they print.

A block whose introduction ends in "as `NAME`:" is saved as that file. Any other `sh` block is run, and a `text` block
right after it is what it must print. The programs in mocks/ take the place of Slurm, of the clock and of installers.
"""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from PIL import Image
from support.processes import run_program

ROOT = Path(__file__).parents[2]
GUIDES = [
    "README.md",
    *(f"docs/{name}.md" for name in ["first-lora", "own-script", "several-gpus", "fitting", "stopping"]),
]

#: All that differs between a command in a guide and the command that runs here.
SUBSTITUTES = {
    "black-forest-labs/FLUX.1-dev": str(ROOT / "examples/train_controlnet/demo/base"),
    "Qwen/Qwen-Image": str(ROOT / "examples/train_controlnet/demo/base"),
    "examples/any_transformer": str(ROOT / "examples/any_transformer"),
    "--height 1024 --width 1024 --steps 500": "--height 32 --width 32 --steps 2",
    "--resolution 512": "--resolution 32 --max_sequence_length 4 --validation_inference_steps 1",
    "--num_double_layers 4": "--num_double_layers 1",
    "--max_train_steps 500": "--max_train_steps 2",
    "--checkpointing_steps 500": "--checkpointing_steps 1",
    "checkpoint-500": "checkpoint-1",
    "--host_memory 16GiB": "--host_memory 16MiB",
    "-np 16 -N 8": "-np 2",
}


def blocks(page):
    """Each fenced block's introduction, language and text."""
    return re.findall(r"(.*?)^```(\w+)\n(.*?)^```\n", page.read_text(), re.MULTILINE | re.DOTALL)


def substitute(text):
    for shown, used in SUBSTITUTES.items():
        text = text.replace(shown, used)
    return text


def shape_of(line):
    """What a line has in common with that of a run of another size. In a plan's table, that is only its first word."""
    if line.startswith("  "):
        return line.split()[:1]
    return line if line.startswith("status ") else re.sub(r"\d+(\.\d+)?( ?[KMG]iB)?", "N", line)


def assert_prints(shown, output):
    """The lines that are shown come in that order, among others."""
    printed = map(shape_of, output.splitlines())
    for line in shown.splitlines():
        assert line == "..." or shape_of(line) in printed, f"{line!r} is missing from:\n{output}"


@pytest.fixture
def workplace(tmp_path):
    """A folder with the data that the guides speak of."""
    (tmp_path / "dog").mkdir()
    images = [f"dog/{number}.png" for number in range(8)]
    for number, image in enumerate(images):
        Image.new("RGB", (32, 32), (30 * number, 90, 0)).save(tmp_path / image)
    pairs = [{"image": image, "conditioning_image": image, "text": "a red shape"} for image in images]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    return tmp_path


@pytest.mark.parametrize("guide", GUIDES)
def test_the_commands_work_and_print_what_is_shown(guide, programs, workplace):
    variables = {
        "PATH": os.pathsep.join([str(Path(__file__).with_name("mocks")), str(programs), os.environ["PATH"]]),
        "DT_DEVICE": "sim",
        "DT_PYTHON": sys.executable,
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    output = None
    for introduction, language, text in blocks(ROOT / guide):
        if saved := re.search(r"as\s`([\w.]+)`:\s*$", introduction):
            (workplace / saved[1]).write_text(substitute(text))
        elif language == "sh":
            output = run_program(["bash", "-ec", "exec 2>&1\n" + substitute(text)], cwd=workplace, **variables).stdout
        else:
            assert (language, introduction.strip()) == ("text", ""), f"nothing checks this block:\n{text}"
            assert_prints(text, output)
    assert output is not None
