"""train_dreambooth as a user drives it. test_parity.py compares its arithmetic with diffusers'."""

import re
import shutil

import numpy as np
import pytest
from launching import launch
from PIL import Image
from rows import write_rows
from safetensors.numpy import load_file

CAPTIONS = {
    "old_lace (1)": "old lace",
    "old_lace (2)": "old lace",
    "red_circle-3": "red circle",
    "the_lazy_dog": "the lazy dog",
}
LORA = "pytorch_lora_weights.safetensors"


@pytest.fixture(scope="module")
def dream(programs, tmp_path_factory, tiny_sd1, subject):
    flags = {
        "pretrained_model_name_or_path": tiny_sd1,
        "instance_data_dir": subject,
        "instance_prompt": "a sks dog",
        "resolution": 32,
        "train_batch_size": 2,
        "max_train_steps": 1,
        "seed": 3,
        "report_to": "none",
    }

    def run(ranks=1, status=0, trainer="train_dreambooth", **changes):
        output = tmp_path_factory.mktemp("run")
        return launch(programs / "dt_launch", output, {**flags, **changes}, ranks, status, trainer)

    return run


@pytest.mark.parametrize(
    "family", [pytest.param("sd1", marks=pytest.mark.long), pytest.param("sd2", marks=pytest.mark.long), "sdxl", "flux"]
)
def test_a_short_run_learns_in_every_mode(dream, tiny, tmp_path, family):
    """Against a run at rate 0, which sees the same noise. The demo shows that a ControlNet for FLUX learns."""
    Image.new("RGB", (32, 32), "red").save(tmp_path / "red.png")
    write_rows(tmp_path / "rows.jsonl", [{"image": "red.png", "conditioning_image": "red.png", "text": "a sks dog"}])
    common = {
        "pretrained_model_name_or_path": tiny(family),
        "instance_data_dir": tmp_path,
        "max_train_steps": 24,
        "train_batch_size": 8,
        "max_sequence_length": 8,
    }
    modes = {"whole": {"learning_rate": 2e-3}, "LoRA": {"learning_rate": 1e-2, "rank": 4}}
    if family != "flux":
        modes["ControlNet"] = {
            "trainer": "train_controlnet",
            "learning_rate": 3e-3,
            "jsonl_for_train": tmp_path / "rows.jsonl",
            **dict.fromkeys(["instance_data_dir", "instance_prompt"]),
        }
    idle = dream(**common, rank=1, learning_rate=0).metric("loss")
    for mode, changes in modes.items():
        losses = dream(**{**common, **changes}).metric("loss")
        assert losses[0] == pytest.approx(idle[0], rel=1e-5), mode
        assert sum(losses[-6:]) < 0.9 * sum(idle[-6:]), mode


def test_the_split_of_a_step_changes_nothing(dream, tiny_sdxl, tmp_path):
    """With all that is random, and steps of several shapes."""
    everything = {
        "pretrained_model_name_or_path": tiny_sdxl,
        "rank": 2,
        "lora_dropout": 0.3,
        "train_text_encoder": True,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "max_train_steps": 4,
        "repeats": 2,
        "random_flip": True,
        "enable_bucket": True,
        "bucket_reso_steps": 8,
        "noise_offset": 0.2,
        "with_prior_preservation": True,
        "class_data_dir": tmp_path,
        "class_prompt": "a dog",
        "num_class_images": 3,
        "validation_inference_steps": 2,
    }
    one = dream(**everything)
    assert "Images in each bucket: 1 of 24x40, 1 of 32x32, 2 of 40x24." in one.stdout
    assert "Samples: 8." in one.stdout
    for split in ({"ranks": 2, "device": "sim"}, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}):
        run = dream(**everything, train_batch_size=1, **split)
        for name in ("loss", "grad_norm"):
            assert run.metric(name) == pytest.approx(one.metric(name), rel=1e-4), (split, name)
    assert dream(**{**everything, "lora_dropout": 0, "max_train_steps": 1}).metric("grad_norm") != pytest.approx(
        one.metric("grad_norm")[:1], rel=1e-3
    )


def test_missing_class_images_are_drawn_once_whatever_the_ranks(dream, tmp_path):
    def images(folder):
        return {path.name: np.asarray(Image.open(path)).astype(int) for path in folder.glob("*.jpg")}

    prior = {
        "with_prior_preservation": True,
        "class_prompt": "a dog",
        "num_class_images": 3,
        "validation_inference_steps": 2,
    }
    first = dream(**prior, class_data_dir=tmp_path / "one")
    drawn = images(tmp_path / "one")
    assert len({image.tobytes() for image in drawn.values()}) == 3

    # What an interrupted run leaves, and a stray file.
    (tmp_path / "two").mkdir()
    (tmp_path / "two" / "notes.txt").touch()
    shutil.copy(tmp_path / "one" / sorted(drawn)[1], tmp_path / "two")
    second = dream(**prior, class_data_dir=tmp_path / "two", ranks=2, train_batch_size=1)
    assert images(tmp_path / "two").keys() == drawn.keys()
    assert all(np.abs(drawn[name] - image).mean() < 1 for name, image in images(tmp_path / "two").items())
    assert second.metric("loss") == pytest.approx(first.metric("loss"), rel=1e-2)

    # kohya's folder of class images has them in a subfolder.
    (tmp_path / "reg").mkdir()
    (tmp_path / "one").rename(tmp_path / "reg" / "1_dog")
    (tmp_path / "two").rename(tmp_path / "reg" / "spare")
    again = dream(**prior, class_data_dir=tmp_path / "reg")
    assert re.search(r"subfolders are passed over.*\n  \S+/reg/spare\n", again.stdout)
    assert "Drawing" in first.stdout
    assert "Drawing" not in again.stdout
    assert again.metric("loss") == first.metric("loss")


def test_captions_from_names_files_and_a_column_are_the_same(dream, subject, tmp_path):
    folder = shutil.copytree(subject, tmp_path / "images")
    (tmp_path / "captions").mkdir()
    for stem, caption in list(CAPTIONS.items())[:-1]:
        (folder / f"{stem}.txt").write_text(caption + "\n")
        (tmp_path / "captions" / f"{stem}.caption").write_text(caption)
    listed = shutil.copytree(subject, tmp_path / "listed")
    write_rows(listed / "metadata.jsonl", [{"file_name": f"{stem}.png", "c": text} for stem, text in CAPTIONS.items()])

    expected = dream(train_batch_size=4, image_captions_filename=True).metric("loss")
    for changes in (
        {"instance_data_dir": folder, "external_captions": True, "instance_prompt": "the lazy dog"},
        {"external_captions": True, "captions_dir": tmp_path / "captions", "image_captions_filename": True},
        {"instance_data_dir": None, "instance_prompt": None, "dataset_name": listed, "caption_column": "c"},
    ):
        assert dream(train_batch_size=4, **changes).metric("loss") == pytest.approx(expected, rel=1e-6), changes

    unread = dream(train_batch_size=4, instance_data_dir=folder)
    assert re.search(r"not read without --external_captions.\n  \S+/old_lace \(1\).txt, ", unread.stdout)
    assert unread.metric("loss") != pytest.approx(expected, rel=1e-5)
    assert "the_lazy_dog.png has no caption" in dream(instance_data_dir=folder, instance_prompt=None, status=2).stderr


def test_exports_on_the_way_hold_the_weights_of_their_step(dream, tmp_path):
    def single_file(run):
        return load_file(run.output / "single_file.safetensors")

    exports = {"save_starting_step": 2, "save_n_steps": 3, "Session_dir": tmp_path / "keep"}
    run = dream(ranks=2, train_batch_size=1, max_train_steps=6, learning_rate=1e-3, **exports)
    assert sorted(path.name for path in (tmp_path / "keep").iterdir()) == [
        f"{run.output.name}_step_{step}.safetensors" for step in (2, 5)
    ]
    shorter = dream(ranks=2, train_batch_size=1, max_train_steps=2, learning_rate=1e-3, output_single_file=True)
    np.testing.assert_equal(
        load_file(tmp_path / "keep" / f"{run.output.name}_step_2.safetensors"), single_file(shorter)
    )


def test_a_second_run_inside_its_data_set_leaves_nothing_of_the_first_to_pass_for_its_own(
    dream, tiny_sd1, subject, tmp_path
):
    model = shutil.copytree(tiny_sd1, tmp_path / "model")
    scheduler = model / "scheduler/scheduler_config.json"
    scheduler.write_text(scheduler.read_text().replace("{", '{"lambda_min_clipped": -Infinity,', 1))
    data = shutil.copytree(subject, tmp_path / "data")
    output = data / "out"
    place = {
        "pretrained_model_name_or_path": model,
        "instance_data_dir": None,
        "dataset_name": data,
        "output_dir": output,
    }

    dream(**place, placeholder_token="<x>", initializer_token="dog", output_single_file=True)
    table = "text_model.embeddings.token_embedding.weight"
    exported = load_file(output / "single_file.safetensors")[f"cond_stage_model.transformer.{table}"]
    assert len(exported) == len(load_file(output / "text_encoder/model.safetensors")[table]) - 1

    assert "Samples: 4." in dream(**place).stdout
    earlier = {"learned_embeds.safetensors", "single_file.safetensors"}
    assert {path.name for path in (output / "superseded-1").iterdir()} >= earlier | {"unet", "model_index.json"}
    assert not earlier & {path.name for path in output.iterdir()}


def test_the_text_encoder_of_an_earlier_phase_is_taken(dream, tmp_path):
    first = dream(train_text_encoder=True, learning_rate=0.01, output_dir=tmp_path / "first")
    weights = "text_encoder/model.safetensors"
    shutil.copytree(tmp_path / "first" / "text_encoder", tmp_path / "second" / "text_encoder_trained")
    second = dream(train_only_unet=True, train_text_encoder=True, output_dir=tmp_path / "second", max_train_steps=0)
    assert "--train_only_unet freezes it" in second.stdout
    assert "Saved" in first.stdout
    np.testing.assert_equal(load_file(tmp_path / "second" / weights), load_file(tmp_path / "first" / weights))
    assert not (dream(skip_save_text_encoder=True, max_train_steps=0).output / weights).exists()


@pytest.mark.parametrize(
    ("family", "trainer", "rank", "script", "rate"),
    [
        ("sd2", "train_dreambooth", None, "train_dreambooth.py", 5e-6),
        ("sd1", "train_dreambooth", 2, "train_dreambooth_lora.py", 5e-4),
        ("flux", "train_dreambooth", 2, "train_dreambooth_lora_flux.py", 1e-4),
        ("sd1", "examples/dreambooth/train_dreambooth_lora_sdxl.py", None, "train_dreambooth_lora_sdxl.py", 1e-4),
    ],
)
def test_defaults_follow_the_script_or_else_the_family_and_mode(dream, tiny, family, trainer, rank, script, rate):
    run = dream(pretrained_model_name_or_path=tiny(family), trainer=trainer, rank=rank, max_sequence_length=8)
    assert f"defaults of diffusers' {script}." in run.stdout
    assert run.metric("lr") == [rate]
    assert (run.output / LORA).exists() == ("lora" in script)


def test_the_flags_that_trade_precision_or_disk_for_memory_take_effect(dream):
    def run(**changes):
        return dream(**{"learning_rate": 0.001, "max_train_steps": 3, "center_crop": True, **changes})

    exact = run().metric("loss")
    on_disk = run(offload_optimizer_device="nvme")
    assert on_disk.metric("loss") == pytest.approx(exact, rel=1e-4)
    assert (on_disk.output / "nvme").is_dir()
    eight_bits = run(use_8bit_adam=True).metric("loss")
    assert eight_bits == run(optimizer_state="8bit").metric("loss") != exact
    assert eight_bits == pytest.approx(exact, rel=0.02)
    rounded = run(rank=2, fp8_base=True, image_interpolation_mode="bilinear", max_train_steps=1).metric("loss")
    assert rounded != pytest.approx(exact[:1], rel=1e-5)
    assert rounded == pytest.approx(exact[:1], rel=0.2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pretrained_model_name_or_path": None}, "--pretrained_model_name_or_path is missing"),
        # Before the model is looked for, which might take a download.
        ({"pretrained_model_name_or_path": "a/b", "instance_data_dir": None}, "nothing to train on"),
        ({"with_prior_preservation": True, "class_prompt": "dog"}, "needs --class_data_dir"),
        ({"rank": 0}, "--rank must be at least 1"),
        ({"rank": 4, "lora_alpha": 0}, "--lora_alpha must be above 0"),
        ({"rank": 4, "lora_dropout": 1}, "--lora_dropout must be below 1"),
        ({"lora_alpha": 8}, "--lora_alpha needs --rank"),
        ({"fp8_base": True}, "--fp8_base needs --rank"),
        ({"rank": 4, "lora_layers": "to_q, to_z"}, "to_z"),
        ({"masked_loss": True}, "needs --conditioning_data_dir"),
        ({"placeholder_token": "<a>"}, "needs --initializer_token"),
        ({"rank": 4, "placeholder_token": "a", "initializer_token": "dog"}, "already"),
        ({"enable_bucket": True, "bucket_reso_steps": 12}, "--bucket_reso_steps must be a multiple of 8"),
        ({"tokenizer_max_length": 225}, "chunks of 75, such as 227"),
        ({"clip_skip": 9}, "--clip_skip must be at most"),
        ({"weighting_scheme": "cosmap"}, "is for FLUX.*--snr_gamma"),
        ({"optimizer": "lion"}, "lion is not supported. Choose AdamW, Adafactor or Prodigy"),
        ({"optimizer": "prodigy", "use_adafactor": True}, "contradict"),
        ({"optimizer": "prodigy", "prodigy_decouple": "maybe"}, "Pass True or False"),
        ({"do_edm_style_training": True}, "not supported.*--snr_gamma"),
        ({"use_8bit_adam": True, "optimizer_state": "fp32"}, "contradict"),
        ({"train_text_encoder": True, "skip_save_text_encoder": True}, "would throw away"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(dream, changes, message):
    run = dream(status=2, **changes)
    assert re.search(message, run.stderr), run.stderr
    assert not (run.output / "metrics.jsonl").exists()


def test_each_flag_without_effect_gets_one_line(dream):
    idle = {
        "class_prompt": "dog",
        "cache_latents": True,
        "local_rank": -1,
        "prodigy_decouple": "True",
        "guidance_scale": 1,
        "logit_mean": 1,
        "text_encoder_lr": 1,
        "min_bucket_reso": 16,
        "upcast_before_saving": True,
        "validation_epochs": 2,
    }
    run = dream(max_train_steps=0, **idle)
    assert sorted(re.findall(r"^note: --(\w+) has no effect: ", run.stdout, re.MULTILINE)) == sorted(idle)


@pytest.mark.parametrize("seed", range(4))
def test_steps_hold_one_shape_class_and_an_epoch_shows_every_sample(parts, seed):
    random = np.random.default_rng(seed)
    classes = (10 * random.integers(0, 4, 30)).tolist()
    batch = int(random.integers(2, 12))
    steps = parts("order", classes=classes, batch=batch, seed=seed, epochs=2)
    length = sum(-(-classes.count(shape) // batch) for shape in set(classes))
    assert len(steps) == 2 * length
    assert all(len({classes[sample] for sample in step}) == 1 for step in steps)
    for epoch in (steps[:length], steps[length:]):
        assert {sample for step in epoch for sample in step} == set(range(30))
    assert steps[:length] != steps[length:]
