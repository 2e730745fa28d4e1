"""Whole runs, against diffusers and against each other."""

import json
import math
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from reference_trainer import load_pipeline, train_with_diffusers
from rows import read_rows, write_rows
from safetensors.torch import load_file, save_file
from support.files import edit_json
from support.images import random_image

WEIGHTS = "diffusion_pytorch_model.safetensors"
NO_VALIDATION = dict.fromkeys(
    ["validation_prompt", "validation_image", "validation_steps", "validation_inference_steps"]
)
# Four steps move a weight by up to 0.025. Sums in another order move it by less than a thousandth of that.
SAME_WEIGHTS = {"rtol": 0, "atol": 2e-5}


@pytest.fixture(scope="module")
def baseline(train):
    return train()


def assert_matches_diffusers(run, flags):
    metrics, weights = train_with_diffusers(flags)
    for name, expected in metrics.items():
        assert run.metric(name) == pytest.approx(expected, rel=1e-4), name
    torch.testing.assert_close(load_file(run.output / WEIGHTS), dict(weights), **SAME_WEIGHTS)


def assert_draws_like_diffusers(run, flags):
    controlnet, report = diffusers.FluxControlNetModel.from_pretrained(run.output, output_loading_info=True)
    assert not any(report.values())
    pipeline = load_pipeline(flags["pretrained_model_name_or_path"], controlnet)
    for prompt, index in [(0, 0), (1, 0), (1, 1)]:
        expected = pipeline(
            flags["validation_prompt"][prompt],
            control_image=Image.open(flags["validation_image"][prompt]),
            height=32,
            width=32,
            num_inference_steps=3,
            guidance_scale=3.5,
            generator=torch.Generator("cpu").manual_seed(flags["seed"] + index),
        ).images[0]
        assert np.abs(run.image(flags["max_train_steps"], f"{prompt}-{index}") - np.asarray(expected)).max() <= 2


def test_losses_and_weights_match_diffusers(baseline, flags):
    assert min(baseline.metric("grad_norm")) > flags["max_grad_norm"], "clipping is not exercised"
    assert_matches_diffusers(baseline, flags)


def test_diffusers_loads_the_result_and_draws_the_same_images(baseline, flags):
    assert_draws_like_diffusers(baseline, flags)


def test_static_shift_and_the_other_objective_flags_match_diffusers(train, flags, tiny_flux, tmp_path):
    base = shutil.copytree(tiny_flux, tmp_path / "base")
    edit_json(base / "scheduler" / "scheduler_config.json", use_dynamic_shifting=False)
    changes = {
        "pretrained_model_name_or_path": base,
        "weighting_scheme": "mode",
        "proportion_empty_prompts": 0.5,
        "adam_beta1": 0.5,
        "adam_beta2": 0.8,
        "adam_weight_decay": 0.3,
        "scale_lr": True,
        "num_single_layers": 0,
        "max_train_steps": 3,
    }
    run = train(**changes)
    assert_matches_diffusers(run, {**flags, **changes})
    assert_draws_like_diffusers(run, {**flags, **changes})


def test_the_output_folder(baseline):
    assert baseline.metric("step") == [1, 2, 3, 4]
    assert baseline.metric("peak_device_bytes") == [None] * 4
    assert min(baseline.metric("seconds")) > 0
    assert {path.relative_to(baseline.output).as_posix() for path in baseline.output.glob("validation/*/*")} == {
        f"validation/step-{step}/{name}.png" for step in (3, 4) for name in ("0-0", "0-1", "1-0", "1-1", "sheet")
    }
    assert baseline.stdout.splitlines()[-1] == str(baseline.output / "validation" / "step-4" / "sheet.png")


@pytest.mark.parametrize(
    "changes",
    [
        {"ranks": 2, "train_batch_size": 1},
        {"train_batch_size": 1, "gradient_accumulation_steps": 2, "zero_stage": 0, "dataloader_num_workers": 3},
        {"ranks": 2, "train_batch_size": 1, "device": "sim", "gradient_checkpointing": True},
    ],
    ids=["two ranks", "accumulation", "simulated device and recomputation"],
)
def test_the_same_global_batch_gives_the_same_run(train, baseline, changes):
    run = train(**changes)
    for name in ("loss", "lr", "grad_norm"):
        assert run.metric(name) == pytest.approx(baseline.metric(name), rel=1e-4), name
    torch.testing.assert_close(load_file(run.output / WEIGHTS), load_file(baseline.output / WEIGHTS), **SAME_WEIGHTS)
    assert np.abs(run.image(4, "sheet") - baseline.image(4, "sheet")).max() <= 1
    assert run.stdout.count("This run fits") == 1
    assert all(run.metric("peak_device_bytes")) == (changes.get("device") == "sim")


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_sixteen_bits_stay_near_diffusers(train, flags, precision, dtype):
    changes = {"mixed_precision": precision, "logit_mean": -0.5, "logit_std": 1.5, "learning_rate": 0.003}
    run = train(**changes, save_weight_dtype=precision, device="sim", num_validation_images=1)
    skipped = [step for step, norm in enumerate(run.metric("grad_norm")) if norm is None]
    assert len(skipped) <= (2 if precision == "fp16" else 0)
    expected, _ = train_with_diffusers({**flags, **changes}, skipped)
    assert run.metric("lr") == pytest.approx(expected["lr"])
    assert run.metric("loss") == pytest.approx(expected["loss"], rel=4 * torch.finfo(dtype).eps)
    assert run.image(4, "0-0").std() > 10
    saved = load_file(run.output / WEIGHTS.replace(".", f".{precision}."))
    assert {tensor.dtype for tensor in saved.values()} == {dtype}
    controlnet = diffusers.FluxControlNetModel.from_pretrained(run.output, variant=precision)
    assert controlnet.controlnet_blocks[0].weight.abs().max() > 0


def test_updating_during_backward_gives_the_same_run(train):
    flags = NO_VALIDATION | {"device": "sim", "mixed_precision": "bf16", "max_grad_norm": 0, "adam_epsilon": None}
    flags |= {"optimizer": "Adafactor", "optimizer_state": "fp32_sr", "offload_optimizer_device": "none"}
    ordinary, early = train(**flags), train(**flags, update_in_backward=True)
    assert early.metric("loss") == ordinary.metric("loss")
    assert early.metric("grad_norm") == pytest.approx(ordinary.metric("grad_norm"))
    torch.testing.assert_close(load_file(early.output / WEIGHTS), load_file(ordinary.output / WEIGHTS), rtol=0, atol=0)
    assert "gradients" not in json.loads((early.output / "plan.json").read_text())["homes"]["device"]


def test_modulation_that_is_computed_steps_ahead_reaches_its_own_samples(train):
    """A rank's 34 samples make a window of two steps, so the third starts another. With 68, each step has its own."""
    changes = NO_VALIDATION | {"max_train_steps": 3, "max_sequence_length": 4}
    run = train(**changes, ranks=2, train_batch_size=17, gradient_accumulation_steps=2)
    assert run.metric("loss") == pytest.approx(train(**changes, train_batch_size=68).metric("loss"), rel=1e-4)


def test_no_steps_saves_and_validates_the_starting_point(train, baseline):
    run = train(controlnet_model_name_or_path=baseline.output, max_train_steps=0)
    assert run.metric("step") == []
    torch.testing.assert_close(load_file(run.output / WEIGHTS), load_file(baseline.output / WEIGHTS), rtol=0, atol=0)
    assert np.array_equal(run.image(0, "sheet"), baseline.image(4, "sheet"))


def test_parts_come_from_other_folders_and_from_a_variant(train, baseline, tiny_flux, tmp_path):
    base = shutil.copytree(tiny_flux, tmp_path / "base")
    (base / "transformer" / WEIGHTS).rename(base / "transformer" / WEIGHTS.replace(".", ".ema."))
    run = train(
        **NO_VALIDATION,
        pretrained_model_name_or_path=base,
        pretrained_vae_model_name_or_path=(base / "vae").rename(tmp_path / "vae"),
        tokenizer_name=(base / "tokenizer").rename(tmp_path / "tokenizer"),
        variant="ema",
        max_train_steps=1,
    )
    assert run.metric("loss") == pytest.approx(baseline.metric("loss")[:1])
    assert 'the variant "fp61"' in train(variant="fp61", status=2).stderr


def test_a_schedule_saved_on_windows_gives_the_same_loss(train, baseline, tiny_flux, tmp_path):
    base = shutil.copytree(tiny_flux, tmp_path / "base")
    file = base / "scheduler" / "scheduler_config.json"
    settings = json.loads(file.read_text()) | {"num_train_timesteps": 1000.0}
    file.write_text(json.dumps(settings, indent=2), encoding="utf-16", newline="\r\n")
    run = train(**NO_VALIDATION, pretrained_model_name_or_path=base, max_train_steps=1)
    assert run.metric("loss") == pytest.approx(baseline.metric("loss")[:1])


def test_a_run_that_cannot_learn_stops_and_saves_nothing(train, baseline, tmp_path):
    shutil.copy(baseline.output / "config.json", tmp_path)
    save_file(
        {name: math.nan * value for name, value in load_file(baseline.output / WEIGHTS).items()}, tmp_path / WEIGHTS
    )
    run = train(
        status=1, **NO_VALIDATION, controlnet_model_name_or_path=tmp_path, max_train_steps=501, max_sequence_length=8
    )
    assert "not finite" in run.stderr
    assert set(run.metric("loss")) == {None}
    assert not (run.output / WEIGHTS).exists()


def test_epochs_of_an_image_folder_with_a_seed_of_its_own(train, data):
    changes = {
        **NO_VALIDATION,
        "jsonl_for_train": None,
        "train_data_dir": data,
        "max_train_steps": None,
        "num_train_epochs": 2,
        "max_train_samples": 3,
        "max_sequence_length": 16,
    }
    run = train(ranks=2, train_batch_size=1, seed=None, **changes)
    assert len(run.metric("step")) == 2 * math.ceil(3 / 2)
    printed_seed = run.stdout.split("Seed: ")[1].split(".")[0]
    assert train(seed=printed_seed, **changes).metric("loss") == pytest.approx(run.metric("loss"), rel=1e-4)


def test_the_cache_is_used_and_never_stale(train, data, tiny_flux, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    base = shutil.copytree(tiny_flux, tmp_path / "base")
    cache = tmp_path / "cache"
    settings = {
        **NO_VALIDATION,
        "pretrained_model_name_or_path": base,
        "jsonl_for_train": data / "metadata.jsonl",
        "train_batch_size": 5,
        "max_train_steps": 1,
        "max_sequence_length": 16,
    }

    def entries():
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*.safetensors")}

    def written_by_a_run(**changes):
        before = entries()
        loss = train(**{**settings, **changes}, cache_dir=cache).metric("loss")
        return loss, sum(before.get(path) != time for path, time in entries().items())

    loss, written = written_by_a_run()
    assert written == 10 + 6
    damaged = next(iter(entries()))
    damaged.write_bytes(damaged.read_bytes()[:-8])
    assert written_by_a_run() == (pytest.approx(loss), 1)

    rows = read_rows(data / "metadata.jsonl")
    rows[1]["text"] = "the lazy fox"
    write_rows(data / "metadata.jsonl", rows)
    random_image(32, 32, seed=99).save(data / "0.png")
    fresh = train(**settings).metric("loss")
    assert fresh != pytest.approx(loss)
    assert written_by_a_run() == (pytest.approx(fresh), 2)

    assert written_by_a_run(image_interpolation_mode="box", max_sequence_length=20)[1] == 10 + 6
    for file in (base / "vae" / WEIGHTS, base / "text_encoder_2" / "model.safetensors"):
        save_file({name: 0.9 * tensor for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    assert written_by_a_run()[1] == 10 + 6


@pytest.mark.parametrize("warmup", [0, 3, 25])
@pytest.mark.parametrize(
    "name", ["constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"]
)
def test_schedules_match_diffusers(parts, name, warmup):
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=1e-4)
    schedule = diffusers.get_scheduler(name, optimizer, None, warmup, 20, num_cycles=3, power=2.5)
    expected = []
    for _ in range(20):
        expected += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    words = f"--lr_scheduler {name} --lr_warmup_steps {warmup} --lr_num_cycles 3 --lr_power 2.5 --learning_rate 1e-4"
    rates = parts("rates", flags=[*words.split(), "--max_train_steps=20", "--seed=0"])
    assert rates == pytest.approx(expected, rel=1e-9, abs=1e-18)
