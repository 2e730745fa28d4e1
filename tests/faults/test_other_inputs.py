"""A resume with inputs that its checkpoint was not trained on."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from demo_runs import BASE, changed_base, write_images
from jobs import MPIRUN, Job
from support.files import edit_json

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


def test_other_data_is_refused_by_a_finished_run_and_named_by_an_export(demo):
    demo.run(**FIRST)
    write_images(demo.images, seed=1, caption="blue")
    changes = {"resolution": 64} | ({"instance_prompt": "blue"} if demo.trainer == "train_dreambooth" else {})
    assert "has taken all 2 steps with other inputs" in demo.run(status=2, **FIRST | changes)
    said = demo.run(**FIRST | changes | {"max_train_steps": 0})
    for words in ("other images", "other captions", "--resolution is 64, and was 32", "No step is left"):
        assert words in said


def test_every_flag_that_changes_training_is_named_and_no_other(lora, tmp_path):
    secret = "hf_" + "a1B" * 11
    lora.run(noise_offset=0.5, random_flip=True, hub_token=secret, **FIRST)
    changes = {"weighting_scheme": "logit_normal", "logit_mean": 3, "lora_dropout": 0.5, "fp8_base": True}
    changes |= {"adam_beta1": 0.5, "mixed_precision": "bf16"}
    idle = {"gradient_checkpointing": True, "cache_latents": True, "cache_dir": tmp_path / "cache", "report_to": "none"}
    said = lora.run(**SECOND, **changes, **idle)
    assert set(re.findall(r"note: --(\w+) is .*, and was ", said)) == {
        "noise_offset",
        "random_flip",
        "logit_std",
        *changes,
    }
    assert not [file for file in lora.output.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


def test_other_settings_of_the_base_and_other_class_images_are_named(lora, tmp_path):
    base = shutil.copytree(BASE, tmp_path / "base")
    flags = {"pretrained_model_name_or_path": base, "with_prior_preservation": True, "class_prompt": "blue"}
    flags |= {"class_data_dir": tmp_path / "class", "num_class_images": 1, "validation_inference_steps": 1}
    lora.run(**FIRST, **flags)
    assert "trained with other" not in lora.run(**FIRST, **flags)
    edit_json(base / "vae/config.json", scaling_factor=5.0)
    edit_json(base / "scheduler/scheduler_config.json", shift=9.0)
    shutil.rmtree(tmp_path / "class")
    write_images(tmp_path / "class", seed=1)
    assert set(re.findall("trained with other (.*)[.]", lora.run(**SECOND, **flags))) == {
        "settings in the base model's vae",
        "settings in the base model's scheduler",
        "class images",
    }


def test_tokens_in_another_order_are_refused(lora):
    def attempt(tokens, flags):
        with Job(*lora.command(initializer_token="red", **flags), "--placeholder_token", *tokens) as job:
            return job.finish(), job.output

    assert attempt(["<a>", "<b>"], FIRST)[0] == 0
    status, said = attempt(["<b>", "<a>"], SECOND)
    assert status == 2
    assert "--placeholder_token is <b> | <a>, and was <a> | <b>" in said


def test_another_prediction_type_is_refused_in_an_export_too(lora, tiny_sd1):
    flags = FIRST | {"pretrained_model_name_or_path": tiny_sd1, "rank": None}
    lora.run(prediction_type="v_prediction", **flags)
    said = lora.run(status=2, **flags | {"max_train_steps": 0})
    assert "--prediction_type is epsilon, and was v_prediction" in said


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
