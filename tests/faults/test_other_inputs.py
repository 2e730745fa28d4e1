"""A resume with inputs that its checkpoint was not trained on."""

import shutil
from pathlib import Path

import torch
from demo_runs import changed_base, write_pictures

FIRST = {"max_train_steps": 2, "checkpointing_steps": 2, "resume_from_checkpoint": "latest"}
SECOND = FIRST | {"max_train_steps": 3}


def test_another_base_is_refused_and_a_copy_in_another_type_is_not(demo, tmp_path):
    demo.run(**FIRST)
    other = changed_base(tmp_path / "other", lambda value: value * 1.05)
    assert "base model's transformer" in demo.run(status=2, pretrained_model_name_or_path=other, **SECOND)
    assert demo.steps() == 2
    narrow = changed_base(tmp_path / "narrow", lambda value: value.to(torch.bfloat16))
    assert "trained with other" not in demo.run(pretrained_model_name_or_path=narrow, **SECOND)


def test_another_alpha_is_refused(lora):
    lora.run(lora_alpha=1, **FIRST)
    assert "--lora_alpha is 64, and was 1" in lora.run(status=2, lora_alpha=64, **SECOND)


def test_other_data_is_named_also_when_no_step_is_left(demo):
    demo.run(**FIRST)
    write_pictures(demo.pictures, seed=1, caption="blue")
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
