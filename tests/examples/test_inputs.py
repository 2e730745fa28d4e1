"""What a user is told about input that will not do."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from launching import read_rows, write_rows


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def rename_column(data, old, new):
    rows = read_rows(data / "metadata.jsonl")
    write_rows(data / "metadata.jsonl", [{new if key == old else key: row[key] for key in row} for row in rows])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda base, data: (data / "edges 3.png").unlink(), 'line 4: the image "edges 3.png"'),
        (lambda base, data: (data / "edges 3.png").write_text("<html>"), "edges 3.png: it is not a PNG"),
        (lambda base, data: rename_column(data, "text", "caption"), 'no column "text".*"caption".*--caption_column'),
        (lambda base, data: edit_json(base / "model_index.json", _class_name="SanaPipeline"), "SanaPipeline"),
        (lambda base, data: next(base.glob("transformer/*.safetensors")).unlink(), "diffusion_pytorch_model"),
    ],
    ids=["missing image", "damaged image", "wrong column", "unknown class", "missing weights"],
)
def test_bad_input_stops_every_rank_with_one_message(train, tiny_flux, data, tmp_path, spoil, message):
    base, data = shutil.copytree(tiny_flux, tmp_path / "base"), shutil.copytree(data, tmp_path / "data")
    spoil(base, data)
    run = train(ranks=2, status=2, pretrained_model_name_or_path=base, jsonl_for_train=data / "metadata.jsonl")
    assert run.stderr.count("error: ") == 1
    assert re.search(message, run.stderr), run.stderr
    assert "Encoding captions" not in run.stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pretrained_model_name_or_path": "owner/model"}, "owner/model.*hf download"),
        ({"use_8bit_adam": True}, "--use_8bit_adam is not supported.*--offload_optimizer_device"),
        ({"resolution": 40}, "multiple of 16 for this model, such as 48"),
        ({"num_double_layers": 6}, "--num_double_layers 6 .* it has 5 and 4"),
        ({"validation_prompt": ["a", "b", "c"]}, "have 3 and 2 values"),
        ({"train_batch_size": 0}, "--train_batch_size must be at least 1"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(train, changes, message):
    assert re.search(message, train(status=2, **changes).stderr)


def test_each_flag_without_effect_gets_one_line(train):
    idle = {"report_to": "wandb", "push_to_hub": True, "hub_token": "hush", "checkpointing_steps": 9, "mode_scale": 2}
    run = train(ranks=2, max_train_steps=0, **idle)
    assert sorted(re.findall(r"^note: --(\w+) has no effect: ", run.stdout, re.MULTILINE)) == sorted(idle)
    assert "hush" not in run.stdout + run.stderr


def test_the_manual_names_every_flag(programs):
    def flags_in_help(*words):
        text = subprocess.check_output([programs / "dt_launch", *words, "--help"], text=True)
        return set(re.findall(r"^ +(--\w+)", text, re.MULTILINE))

    own = flags_in_help("train_controlnet") - flags_in_help()
    manual = (Path(__file__).parents[2] / "docs" / "train_controlnet.md").read_text()
    assert "--jsonl_for_train" in own
    assert own - set(re.findall(r"--\w+", manual)) == set()
