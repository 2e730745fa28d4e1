"""A run that has learnt nothing does not succeed, and one that has is not lost at its last save."""

import math
import shutil

import pytest
import torch
from demo_runs import changed_base
from jobs import BIN, require_namespaces
from PIL import Image
from safetensors.torch import save_file
from support.files import write_files


@pytest.mark.parametrize("fault", [{"learning_rate": 1e30}, {"adam_epsilon": 0}], ids=str)
def test_weights_that_die_in_the_last_step_are_no_result(demo, fault):
    assert "so no result was saved" in demo.run(status=1, max_train_steps=1, **fault)
    assert not demo.results()


def test_a_weight_that_the_loss_does_not_read_must_be_finite_too(lora, tmp_path):
    def spoil_last_row(table):
        table[-1] = math.nan
        return table

    broken = changed_base(tmp_path / "base", spoil_last_row, "position_embedding", "text_encoder")
    flags = {"pretrained_model_name_or_path": broken, "rank": None, "max_train_steps": 2, "tokenizer_max_length": 4}
    trained = {"train_text_encoder": True, "checkpointing_steps": 1}
    assert 'position_embedding.weight" is not finite' in lora.run(status=1, **flags, **trained)
    assert not lora.checkpoints()
    assert 'position_embedding.weight" holds NaN' in lora.run(status=2, **flags)
    assert not (lora.output / "model_index.json").exists()


def test_fp16_without_one_finite_step_is_no_result_however_it_is_restarted(lora, tmp_path):
    broken = changed_base(tmp_path / "base", lambda value: value * 30, "proj_out.weight")
    flags = {"mixed_precision": "fp16", "pretrained_model_name_or_path": broken}
    flags |= {"checkpointing_steps": 1, "resume_from_checkpoint": "latest"}
    for steps in (2, 2, 0):
        assert "not finite on any step" in lora.run(status=1, max_train_steps=steps, **flags)
    assert not lora.results()


def test_a_resumed_run_without_one_finite_step_is_no_result(lora, tmp_path):
    steep = changed_base(tmp_path / "base", lambda value: value * 30, "proj_out.weight")
    flags = {"pretrained_model_name_or_path": steep, "checkpointing_steps": 2, "resume_from_checkpoint": "latest"}
    lora.run(max_train_steps=2, **flags)
    said = lora.run(status=1, max_train_steps=4, mixed_precision="fp16", **flags)
    assert "not finite on any step since the checkpoint" in said
    assert lora.checkpoints() == [2]


def test_pixels_that_are_not_finite_are_neither_trained_on_nor_shown(lora, tmp_path):
    broken = changed_base(tmp_path / "base", lambda value: value * math.nan, "decoder.conv_out.weight", "vae")
    flags = {"pretrained_model_name_or_path": broken, "max_train_steps": 1} | lora.validation()
    prior = {"with_prior_preservation": True, "class_prompt": "blue", "class_data_dir": tmp_path / "class"}
    assert "pixels are not finite" in lora.run(status=2, num_class_images=1, **prior, **flags)
    assert not list((tmp_path / "class").iterdir())
    assert "pixels are not finite" in lora.run(status=2, **flags)


def test_masks_must_leave_something_to_learn(lora, tmp_path):
    (tmp_path / "masks").mkdir()
    for image in lora.images.iterdir():
        Image.new("L", (32, 32)).save(tmp_path / "masks" / image.name)
    flags = {"masked_loss": True, "conditioning_data_dir": tmp_path / "masks", "max_train_steps": 4}
    assert "every mask is black" in lora.run(status=2, **flags)
    Image.new("L", (32, 32), 255).save(tmp_path / "masks/3.png")
    lora.run(**flags)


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


def refusing_renames_to(ending):
    return ["env", f"LD_PRELOAD={BIN / 'librefuse_renames.so'}", f"REFUSED_RENAME={ending}"]


def test_a_disk_that_renames_no_folder_is_refused_before_step_1(demo):
    assert "cannot write and rename" in demo.run(status=2, through=refusing_renames_to("/new"), max_train_steps=1)
    assert not demo.steps()
    assert not list(demo.output.glob(".*"))


def test_a_result_moves_in_whole_or_not_at_all(lora):
    def pipeline():
        return {file: file.read_bytes() for file in lora.output.glob("[tv]*/*") if file.suffix != ".svg"}

    lora.run(rank=None, max_train_steps=1)
    first = pipeline()
    lora.run(status=1, through=refusing_renames_to("out/vae"), rank=None, max_train_steps=2)
    assert pipeline() == first
    assert lora.checkpoints() == [2]


def test_a_cache_that_is_lost_leaves_a_checkpoint(demo):
    demo.run_with(lambda: shutil.rmtree(demo.output / "cache"), status=2)
    assert demo.checkpoints() == [demo.steps()]


def test_metrics_that_cannot_be_written_leave_a_checkpoint(demo):
    def fill_disk():
        (demo.output / "metrics.jsonl").unlink()
        (demo.output / "metrics.jsonl").symlink_to("/dev/full")

    assert "metrics.jsonl: No space left" in demo.run_with(fill_disk, status=1)
    assert len(demo.checkpoints()) == 1


def test_a_validation_that_fails_leaves_a_checkpoint(demo):
    blocked = demo.output / "validation"
    demo.output.mkdir()
    blocked.write_text("not a folder")
    assert str(blocked) in demo.run(status=1, max_train_steps=5, validation_steps=2, **demo.validation())
    assert demo.checkpoints() == [2]


def test_a_limit_on_file_sizes_is_named(lora):
    said = lora.run(status=1, through=["prlimit", "--fsize=200000"], rank=None, max_train_steps=1)
    assert "File too large" in said


def test_room_is_needed_for_all_that_a_pipeline_writes(lora, tmp_path):
    whole = {"rank": None, "output_single_file": True, "cache_dir": tmp_path / "cache", "max_train_steps": 1}
    lora.run(**whole)
    written = sum(file.stat().st_size for file in lora.output.rglob("*.safetensors"))
    assert "Make room" in lora.run(status=3, through=with_a_disk(lora.output, 0.95 * written), **whole)
    assert "Make room" not in lora.run(through=with_a_disk(lora.output, 1.3 * written), **whole)


def test_room_is_needed_for_a_safety_checker_too(lora, tiny_sd1, tmp_path):
    base = shutil.copytree(tiny_sd1, tmp_path / "base")
    write_files(base, {"safety_checker/config.json": "{}", "feature_extractor/preprocessor_config.json": "{}"})
    save_file({"weight": torch.zeros(8 << 20)}, base / "safety_checker/model.safetensors")
    lora.output.mkdir()
    flags = {"pretrained_model_name_or_path": base, "rank": None, "max_train_steps": 1}
    assert "Make room" in lora.run(status=3, through=with_a_disk(lora.output, 30 << 20), **flags)
