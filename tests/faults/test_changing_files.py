"""What is hashed, used and saved is one and the same content, whatever happens to the files during a run."""

import json
import shutil

import pytest
from demo_runs import BASE, changed_base, write_images
from jobs import Job
from safetensors.torch import load_file

VAE, CLIP = "vae/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"
# The whole transformer learns, so the result is a pipeline with copies of the other parts.
WHOLE = {"rank": None}


def replace(file, other):
    other.rename(file)


def overwrite(file, other):
    file.write_bytes(other.read_bytes())


@pytest.fixture
def base(tmp_path):
    return shutil.copytree(BASE, tmp_path / "base")


@pytest.mark.parametrize("swap", [replace, overwrite])
def test_encoders_that_change_during_the_start_do_not_poison_the_cache(demo, base, tmp_path, swap):
    def first_loss(cache):
        demo.run(**flags, cache_dir=tmp_path / cache)
        return json.loads((demo.output / "metrics.jsonl").read_text())["loss"]

    flags = {"pretrained_model_name_or_path": base, "max_train_steps": 1}
    others = {
        name: changed_base(tmp_path / name[:3], lambda x: x * 0.7, part=name.split("/")[0]) for name in (VAE, CLIP)
    }
    with Job(*demo.command(**flags, cache_dir=tmp_path / "shared")) as job:
        job.await_text("Samples:")
        for name, other in others.items():
            swap(base / name, other / name)
        assert job.finish() in ((0,) if swap is replace else (0, 2)), job.output
    assert first_loss("shared") == first_loss("empty")


def test_a_base_that_is_replaced_and_moved_is_saved_as_it_was_used(lora, base, tmp_path):
    def spoil():
        replace(base / CLIP, changed_base(tmp_path / "other", lambda x: x * 0.7, part="text_encoder") / CLIP)
        (base / "tokenizer/tokenizer.json").write_text("{}")
        base.rename(tmp_path / "elsewhere")

    lora.run_with(spoil, pretrained_model_name_or_path=base, **WHOLE)
    assert {path.relative_to(BASE) for path in BASE.rglob("*")} <= {
        path.relative_to(lora.output) for path in lora.output.rglob("*")
    }
    assert (lora.output / "tokenizer/tokenizer.json").read_bytes() == (BASE / "tokenizer/tokenizer.json").read_bytes()
    sums = [sorted(x.sum().item() for x in load_file(folder / CLIP).values()) for folder in (lora.output, BASE)]
    assert sums[0] == sums[1]


def test_an_encoder_that_is_overwritten_stays_out_of_the_result(lora, base, tmp_path):
    other = changed_base(tmp_path / "other", lambda x: x * 0.7, part="text_encoder")
    said = lora.run_with(lambda: overwrite(base / CLIP, other / CLIP), 2, pretrained_model_name_or_path=base, **WHOLE)
    assert CLIP in said
    assert not (lora.output / "text_encoder").exists()
    assert lora.checkpoints() == [60]


def test_a_base_that_is_overwritten_while_steps_read_it_leaves_a_checkpoint(lora, base, tmp_path):
    name = "transformer/diffusion_pytorch_model.safetensors"
    other = changed_base(tmp_path / "other", lambda x: x * 0.7)
    flags = {"pretrained_model_name_or_path": base, "offload_param_device": "nvme", "bucket_size": "64KiB"}
    assert name in lora.run_with(lambda: overwrite(base / name, other / name), 2, weight_cache=0, **flags)
    assert lora.checkpoints() == [lora.steps()]


def test_images_that_change_during_the_start_are_not_encoded_under_their_old_names(demo):
    with Job(*demo.command(max_train_steps=1)) as job:
        job.await_text("Samples:")
        write_images(demo.images, seed=1)
        status = job.finish()
        assert status == 0 or "has changed since the run began" in job.output, job.output
    write_images(demo.images)
    losses = []
    for cache in (None, demo.output / "empty"):
        demo.run(max_train_steps=1, cache_dir=cache)
        losses.append(json.loads((demo.output / "metrics.jsonl").read_text())["loss"])
    assert losses[0] == losses[1]


def test_a_variant_does_not_outlive_the_save_over_it(demo):
    whole = WHOLE if demo.trainer == "train_dreambooth" else {}
    stale = demo.output / ("transformer" if whole else "") / "diffusion_pytorch_model.fp16.safetensors"
    stale.parent.mkdir(parents=True)
    stale.write_text("earlier")
    demo.run(max_train_steps=1, **whole)
    assert not stale.exists()
    assert (demo.output / "superseded-1" / stale.relative_to(demo.output)).read_text() == "earlier"
