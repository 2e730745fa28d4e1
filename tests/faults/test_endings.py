"""A run that has learnt nothing does not succeed, and one that has is not lost at its last save."""

import math

import pytest
from demo_runs import changed_base
from jobs import require_namespaces


@pytest.mark.parametrize("fault", [{"learning_rate": 1e30}, {"adam_epsilon": 0}], ids=str)
def test_weights_that_die_in_the_last_step_are_no_result(demo, fault):
    assert "no finite loss" in demo.run(status=1, max_train_steps=1, **fault)
    assert not demo.results()


def test_fp16_without_one_finite_step_is_no_result(lora, tmp_path):
    broken = changed_base(tmp_path / "base", lambda value: value * math.nan)
    said = lora.run(status=1, max_train_steps=5, mixed_precision="fp16", pretrained_model_name_or_path=broken)
    assert "not finite on any step" in said
    assert not lora.results()


def test_the_last_sound_checkpoint_stays_and_is_named(demo):
    keeping = {"checkpointing_steps": 1, "checkpoints_total_limit": 1, "resume_from_checkpoint": "latest"}
    demo.run(max_train_steps=2, **keeping)
    said = demo.run(status=1, max_train_steps=30, learning_rate=1e30, **keeping)
    assert demo.checkpoints() == [2]
    assert f"The last sound checkpoint is {demo.output / 'checkpoint-2'}" in said


def with_a_disk(folder, size):
    """The words before a command for which `folder` is a disk of its own."""
    require_namespaces("mount", "-t", "tmpfs", "none", str(folder))
    return ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o size={int(size)} none "$0" && exec "$@"', folder]


def test_a_result_that_cannot_be_written_leaves_a_checkpoint(demo):
    staging = demo.output / ".result.partial"
    staging.mkdir(parents=True)
    demo.run(status=1, through=with_a_disk(staging, 4096), max_train_steps=3)
    assert demo.checkpoints() == [3]


def test_a_limit_on_file_sizes_is_named(lora):
    said = lora.run(status=1, through=["prlimit", "--fsize=200000"], rank=None, max_train_steps=1)
    assert "File too large" in said


def test_room_is_needed_for_all_that_a_pipeline_writes(lora, tmp_path):
    whole = {"rank": None, "output_single_file": True, "cache_dir": tmp_path / "cache", "max_train_steps": 1}
    lora.run(**whole)
    written = sum(file.stat().st_size for file in lora.output.rglob("*.safetensors"))
    assert "Make room" in lora.run(status=3, through=with_a_disk(lora.output, 0.95 * written), **whole)
    assert "Make room" not in lora.run(through=with_a_disk(lora.output, 1.3 * written), **whole)
