"""A resume with inputs that its checkpoint was not trained on."""

import shutil
from pathlib import Path

import pytest
import torch
from demo_runs import BASE, changed_base, write_images
from jobs import MPIRUN, Job

FIRST = {"max_train_steps": 2, "checkpointing_steps": 2, "resume_from_checkpoint": "latest"}
SECOND = FIRST | {"max_train_steps": 3}


def test_another_base_is_refused_and_a_copy_in_another_type_is_not(demo, tmp_path):
    demo.run(**FIRST)
    other = changed_base(tmp_path / "other", lambda value: value * 1.05)
    assert "base model's transformer" in demo.run(status=2, pretrained_model_name_or_path=other, **SECOND)
    assert demo.steps() == 2
    narrow = changed_base(tmp_path / "narrow", lambda value: value.to(torch.bfloat16))
    assert "trained with other" not in demo.run(pretrained_model_name_or_path=narrow, **SECOND)


@pytest.mark.parametrize("layer", ["transformer_blocks.1.attn.to_k.weight", "transformer_blocks.0.ff.net.2.weight"])
def test_a_merge_into_one_layer_makes_another_base(lora, tmp_path, layer):
    lora.run(**FIRST)
    merged = changed_base(tmp_path / "merged", lambda value: value * 1.05, only=layer)
    assert "base model's transformer" in lora.run(status=2, pretrained_model_name_or_path=merged, **SECOND)


def test_another_alpha_is_refused(lora):
    lora.run(lora_alpha=1, **FIRST)
    assert "--lora_alpha is 64, and was 1" in lora.run(status=2, lora_alpha=64, **SECOND)


def test_other_data_is_named_also_when_no_step_is_left(demo):
    demo.run(**FIRST)
    write_images(demo.images, seed=1, caption="blue")
    prompt = {"instance_prompt": "blue"} if demo.trainer == "train_dreambooth" else {}
    said = demo.run(resolution=64, **prompt, **FIRST)
    for words in ("other images", "other captions", "--resolution is 64, and was 32", "No step is left"):
        assert words in said


def test_a_record_of_format_1_resumes(lora):
    shutil.copytree(Path(__file__).with_name("run-record-1"), lora.output / "checkpoint-2")
    said = lora.run(lora_layers="to_q", **SECOND)
    assert "after step 2" in said
    assert "too old to show" in said
    assert lora.steps() == 3


def test_ranks_that_have_opened_different_models_do_not_start(lora, tmp_path):
    other = changed_base(tmp_path / "other", lambda value: value * 1.05, part="vae")
    first, second = (lora.command(max_train_steps=1, pretrained_model_name_or_path=base) for base in (BASE, other))
    with Job(*MPIRUN, "-np", 1, first[0], *first[3:], ":", "-np", 1, second[0], *second[3:]) as job:
        assert job.finish() == 2, job.output
        assert "do not all have the same weights in the base model's vae" in job.output
