"""Runs programs on the stand-in for NVIDIA's libraries, under LibTorch's real CUDA back end."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.images import random_image
from support.processes import on_ranks, run_program


@dataclass
class Run:
    stdout: str
    stderr: str
    output: Path
    events: list

    def of(self, kind):
        return [event for event in self.events if event["event"] == kind]

    def count(self, name):
        """Each rank's figure. Other processes make no context, or are killed."""
        return [event[name] for event in self.of("exit")]

    @property
    def plan(self):
        return json.loads((self.output / "plan.json").read_text())

    @property
    def steps(self):
        return [json.loads(line)["step"] for line in (self.output / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def on_card(programs, tmp_path_factory):
    """Runs a command. `card` has the stand-in's settings in lower case. A call that CUDA refuses fails the test."""
    libraries = programs.parent / "cuda_stand_in"
    if not libraries.is_dir():
        pytest.skip("this build has no CUDA stand-in, which needs a LibTorch with CUDA")

    def run(words, card=None, status=0, output=None, refuses=False, **variables):
        log = tmp_path_factory.mktemp("card") / "log"
        log.touch()
        card = {"cards": 1, "log": log} | (card or {})
        variables = {
            "LD_PRELOAD": str(libraries / "libcuda.so.1"),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")])),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(card["cards"]))),
            "DT_PYTHON": sys.executable,
            **{f"CUDA_STAND_IN_{name.upper()}": str(value) for name, value in card.items()},
            **variables,
        }
        done = run_program(words, status, **variables)
        result = Run(done.stdout, done.stderr, output, [json.loads(line) for line in log.read_text().splitlines()])
        assert refuses or not result.of("refused")
        assert "frame #" not in done.stdout + done.stderr
        return result

    return run


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Four pairs with their list, and the first of each alone in instance/."""
    folder = tmp_path_factory.mktemp("pairs")
    (folder / "instance").mkdir()
    with (folder / "metadata.jsonl").open("w") as rows:
        for number in range(4):
            row = {"image": f"instance/{number}.png", "conditioning_image": f"{number}.png", "text": "a red circle"}
            random_image(32, 32, seed=number).save(folder / row["image"])
            random_image(32, 32, seed=9 - number).save(folder / row["conditioning_image"])
            print(json.dumps(row), file=rows)
    return folder


@pytest.fixture(scope="session")
def train(on_card, programs, pairs, tmp_path_factory):
    """Takes two steps and validates. `mode` is controlnet, whole or lora, and `flags` ends the command line."""

    def run(model, mode="controlnet", flags="", ranks=1, output=None, before=(), **options):
        output = output or tmp_path_factory.mktemp("run")
        if mode == "controlnet":
            trainer = ["train_controlnet", "--jsonl_for_train", pairs / "metadata.jsonl"]
            trainer += ["--validation_image", pairs / "0.png"]
        else:
            trainer = ["train_dreambooth", "--instance_data_dir", pairs / "instance", "--instance_prompt", "a dog"]
            trainer += ["--rank", 4] if mode == "lora" else []
        words = [*on_ranks(ranks), *before, programs / "dt_launch", *trainer, "--output_dir", output]
        words += ["--pretrained_model_name_or_path", model, "--validation_prompt", "a dog", "--report_to", "none"]
        short = "--resolution 32 --train_batch_size 1 --max_train_steps 2"
        short += " --num_validation_images 1 --validation_inference_steps 2"
        return on_card([*words, *short.split(), *flags.split()], output=output, **options)

    return run
