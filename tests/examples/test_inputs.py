"""What a user is told about input that will not do."""

import re
import shutil

import pytest
from rows import read_rows, write_rows
from support.files import edit_json

SCHEDULER = "scheduler/scheduler_config.json"


def rename_column(data, old, new):
    rows = read_rows(data / "metadata.jsonl")
    write_rows(data / "metadata.jsonl", [{new if key == old else key: row[key] for key in row} for row in rows])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda base, data: (data / "edges 3.png").unlink(), 'line 4: the image "edges 3.png"'),
        (lambda base, data: (data / "edges 3.png").write_text("<html>"), "edges 3.png: it is a web page"),
        (lambda base, data: rename_column(data, "text", "caption"), 'no column "text".*"caption".*--caption_column'),
        (lambda base, data: edit_json(base / "model_index.json", _class_name="SanaPipeline"), "SanaPipeline"),
        (
            lambda base, data: edit_json(base / SCHEDULER, use_karras_sigmas=True),
            '"use_karras_sigmas" .*validation',
        ),
        (lambda base, data: next(base.glob("transformer/*.safetensors")).unlink(), "diffusion_pytorch_model"),
    ],
    ids=["missing image", "damaged image", "wrong column", "unknown class", "unsupported sampling", "missing weights"],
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
        ({"pretrained_model_name_or_path": "owner/model"}, "owner/model"),
        ({"use_adafactor": True, "use_8bit_adam": True}, "--use_8bit_adam asks for 8-bit state, which only AdamW has"),
        ({"optimizer_state": "fp32_sr"}, "fp32_sr is Adafactor's"),
        ({"update_in_backward": True}, "cannot clip. Pass --max_grad_norm 0"),
        ({"update_in_backward": True, "max_grad_norm": 0, "micro_batch_size": 1}, "cannot add up micro-batches"),
        ({"snr_gamma": 5}, "is for Stable Diffusion.*--weighting_scheme"),
        ({"resolution": 40}, "multiple of 16 for this model, such as 48"),
        ({"num_double_layers": 6}, "--num_double_layers 6 .* it has 5 and 4"),
        ({"validation_prompt": ["a", "b", "c"]}, "have 3 and 2 values"),
        ({"background_color": "0,0,256"}, '--background_color cannot be "0,0,256"'),
        ({"train_batch_size": 0}, "--train_batch_size must be at least 1"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(train, changes, message):
    assert re.search(message, train(status=2, **changes).stderr)


def test_each_flag_without_effect_gets_one_line(train):
    idle = {"crops_coords_top_left_h": 1, "set_grads_to_none": True, "num_train_epochs": 2, "mode_scale": 2}
    run = train(ranks=2, max_train_steps=0, hub_token="hush", **idle)
    assert sorted(re.findall(r"^note: --(\w+) has no effect: ", run.stdout, re.MULTILINE)) == sorted(idle)
    assert "hush" not in run.stdout + run.stderr
