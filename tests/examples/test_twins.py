"""A folder and a command line as other trainers' users have them train as their plain twins do, and the run says so."""

import json
import re
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pytest
from launching import launch
from PIL import Image
from rows import read_rows, write_rows
from safetensors.numpy import load_file
from support.files import write_files
from support.images import image_bytes

SVG = "{http://www.w3.org/2000/svg}"
IMAGES = {"a": image_bytes(0, size=(32, 32)), "b": image_bytes(1, size=(60, 36)), "c": image_bytes(2, size=(32, 32))}
MASK = image_bytes(3, size=(32, 32))


@pytest.fixture(scope="module", params=["train_dreambooth", "train_controlnet"])
def trainer(request):
    return request.param


@pytest.fixture(scope="module")
def run(programs, tiny_sd1, trainer, tmp_path_factory):
    common = {"pretrained_model_name_or_path": tiny_sd1, "train_batch_size": 2, "seed": 5, "learning_rate": 0.01}
    common |= {"enable_bucket": True, "bucket_reso_steps": 8, "adam_epsilon": 1e-4}

    def start(flags, ranks=1, status=0):
        return launch(programs / "dt_launch", tmp_path_factory.mktemp("run"), common | flags, ranks, status, trainer)

    return start


@pytest.fixture(scope="module")
def kohya(trainer, tmp_path_factory):
    """The flags for a folder with repeats, masks beside their images, and captions in several dialects."""
    files = {"2_sks dog/a.png": IMAGES["a"], "1_sks toy/b.png": IMAGES["b"], "1_sks toy/c.png": IMAGES["c"]}
    conditions = write_files(tmp_path_factory.mktemp("conditions"), files)
    files |= {"2_sks dog/a.tags": "[trigger] on grass", "1_sks toy/b.tags": "the fox,\r\n犬".encode("shift_jis")}
    files |= {"2_sks dog/a-masklabel.png": MASK, "rejects/d.png": MASK}
    flags = {"train_data_dir": write_files(tmp_path_factory.mktemp("img"), files), "instance_prompt": "sks dog"}
    flags |= {"caption_extension": ".tags", "text_encoding": "shift_jis", "resolution": "32,32", "xformers": True}
    flags |= {"max_train_epochs": 2, "min_snr_gamma": 5}
    if trainer == "train_controlnet":
        return flags | {"conditioning_data_dir": conditions}
    return flags | {"network_dim": 2, "network_alpha": 1, "masked_loss": True, "flip_aug": True}


@pytest.fixture(scope="module")
def brought(run, kohya, trainer):
    as_one_file = "output_kohya_format" if trainer == "train_dreambooth" else "output_single_file"
    return run(kohya | {"save_every_n_epochs": 1, "lr_scheduler": "linear", as_one_file: True})


def test_it_trains_as_its_plain_twin(run, brought, trainer, tmp_path):
    Image.new("L", (32, 32), 255).save(tmp_path / "white.png")
    write_files(tmp_path, {f"{name}.png": data for name, data in IMAGES.items()} | {"mask.png": MASK})
    samples = [("a", "mask", "sks dog on grass")] * 2 + [("b", "white", "the fox, 犬"), ("c", "white", "sks dog")]
    rows = [{"image": f"{name}.png", "mask": f"{mask}.png", "text": text} for name, mask, text in samples]
    write_rows(tmp_path / "metadata.jsonl", rows)
    flags = {"dataset_name": tmp_path, "caption_column": "text", "resolution": 32, "num_train_epochs": 2}
    flags |= {"snr_gamma": 5, "lr_scheduler": "linear", "conditioning_image_column": "image"}
    if trainer == "train_dreambooth":
        flags |= {"rank": 2, "lora_alpha": 1, "masked_loss": True, "random_flip": True}
        flags |= {"conditioning_image_column": "mask"}
    twin = run(flags)
    for name in ("loss", "grad_norm"):
        assert len(twin.metric(name)) == 6
        assert brought.metric(name) == pytest.approx(twin.metric(name), rel=1e-5), name


def test_captions_in_an_encoding_that_is_not_named_stop_the_run(run, kohya):
    assert re.search(r"b\.tags: .*--text_encoding", run(kohya | {"text_encoding": None}, status=2).stderr)


def test_the_start_describes_the_run(brought, trainer):
    start = brought.stdout.split("This run fits")[0]
    learner = "a LoRA of rank 2 and alpha 1 on the unet" if trainer == "train_dreambooth" else "a new ControlNet"
    for pattern in [
        r"Images: 3, from .*\n  1 in .*2_sks dog/, with repeats 2",
        r'Captions from caption files: 2 of 3\. .*a\.png has "sks dog on grass"',
        r"subfolders are passed over.*\n  .*/rejects\n",
        r"Images in each bucket: 2 of 32x32, 1 of 40x24\.",
        f"Training: {learner}",
        r"rate of 0\.01\. Schedule: linear\. Epochs: 2\.\nSamples: 4\. Steps: 6,",
        "ends the run after step 6.*--max_train_steps",
        "warm-up of 500 steps outlasts the run, so the rate reaches only 1%",
    ]:
        assert re.search(pattern, start), start
    assert max(brought.metric("lr")) == pytest.approx(0.01 * 0.01)
    assert re.search(r"Expected time: about \d+ seconds more", brought.stdout)
    assert "computes in fp32" not in start


def test_the_end_names_all_that_the_folder_holds(brought, trainer):
    listed = dict(re.findall(r"^  (\S+): (.+)$", brought.stdout.split("The run has left these")[1], re.MULTILINE))
    earlier_export = f"{brought.output.name}-000001.safetensors"
    assert {Path(name).parts[0] for name in listed} | {earlier_export} == {
        path.name for path in brought.output.iterdir()
    }
    assert f"Exported {brought.output / earlier_export}" in brought.stdout
    opener = "load_lora_weights" if trainer == "train_dreambooth" else "ControlNetModel.from_pretrained"
    assert sum(f'{opener}("{brought.output}"' in use for use in listed.values()) == 1
    assert ET.parse(brought.output / "validation/loss.svg").find(f"{SVG}g/{SVG}polyline") is not None


def test_the_export_of_the_last_epoch_is_the_result(brought):
    first, last = (load_file(file) for file in sorted(brought.output.glob("*-00000?.safetensors")))
    (result,) = [*brought.output.glob("*_kohya.safetensors"), *brought.output.glob("single_file.safetensors")]
    np.testing.assert_equal(last, load_file(result))
    assert not all(np.array_equal(first[name], last[name]) for name in last)


def test_varied_captions_and_the_held_out_loss_survive_a_resume_on_other_ranks(run, kohya, tmp_path):
    flags = kohya | {"caption_suffix": ", {old|red} lace, a circle", "enable_wildcard": True, "shuffle_caption": True}
    flags |= {"caption_dropout_rate": 0.2, "validation_split": 0.34, "validate_every_n_steps": 2}
    flags |= {"max_train_epochs": None, "max_train_steps": 5, "checkpointing_steps": 2, "save_every_n_epochs": 2}
    straight = run(flags)
    resume = {"resume_from_checkpoint": straight.output / "checkpoint-2", "train_batch_size": 1, "device": "sim"}
    resumed = run(flags | resume, ranks=2)
    rows, expected = (read_rows(done.output / "metrics.jsonl") for done in (resumed, straight))
    assert [row["step"] for row in rows if "validation_loss" in row] == [2, 4, 5]
    for name in ("loss", "grad_norm", "validation_loss"):
        assert [row.get(name, 0) for row in rows] == pytest.approx([row.get(name, 0) for row in expected], rel=1e-4), (
            name
        )
    (export,), (expected_export,) = (sorted(done.output.glob("*-000002.safetensors")) for done in (resumed, straight))
    for name, tensor in load_file(expected_export).items():
        np.testing.assert_allclose(load_file(export)[name], tensor, atol=1e-4)

    plan = json.loads((resumed.output / "plan.json").read_text())
    assert max(resumed.metric("peak_device_bytes")[2:]) <= plan["peak_device_bytes"]
    assert plan["phases"]["held-out loss"]["seconds"] > 0
    assert re.search(r"Expected time: about .* as modelled for", resumed.stdout)
    assert "note: this run computes in fp32. --mixed_precision bf16" in resumed.stdout
    assert ", and was " not in resumed.stdout.replace(", and was lowest", "")


def test_a_resume_names_other_settings_and_the_cache_tells_them_apart(programs, tiny_sd1, subject, tmp_path):
    def run(folder, **changes):
        flags = {"pretrained_model_name_or_path": tiny_sd1, "instance_data_dir": subject, "instance_prompt": "a dog"}
        flags |= {"resolution": 32, "max_train_steps": 1, "rank": 1, "seed": 1, "cache_dir": tmp_path / "cache"}
        return launch(programs / "dt_launch", tmp_path / folder, flags | changes, trainer="train_dreambooth")

    first = run("first", checkpointing_steps=1)
    assert run("skipped", clip_skip=2).metric("loss") != first.metric("loss")
    changes = {
        "tokenizer_max_length": 152,
        "shuffle_caption": True,
        "caption_dropout_rate": 0.5,
        "validation_split": 0.5,
    }
    changes |= {"keep_tokens": 1, "validation_seed": 2}
    said = run("first", resume_from_checkpoint="latest", max_train_steps=2, resolution="32,32", **changes).stdout
    assert sorted(re.findall(r"^note: --(\w+) is \S+, and was \S+$", said, re.MULTILINE)) == sorted(changes)
    assert "--shuffle_caption has no effect" in said
    assert len(list((tmp_path / "cache").glob("*/text-*"))) == 3


def test_the_plot_puts_each_loss_where_its_axes_say(parts, tmp_path):
    rows = [{"step": step, "loss": 1 / step} for step in range(1, 41)]
    rows[4]["loss"] = None
    for step, loss in {10: 0.3, 20: 0.1, 40: 0.2}.items():
        rows[step - 1]["validation_loss"] = loss
    write_rows(tmp_path / "metrics.jsonl", rows)
    panels = ET.fromstring(parts("plot", metrics=tmp_path / "metrics.jsonl")).findall(f"{SVG}g")
    for panel, key in zip(panels, ["loss", "validation_loss"], strict=True):
        labels = [text for text in panel.iter(f"{SVG}text") if re.fullmatch(r"[\d.e-]+", text.text)]
        points = np.array([corner.split(",") for corner in panel.find(f"{SVG}polyline").get("points").split()], float)
        for column, (axis, anchor, name) in enumerate([("x", "middle", "step"), ("y", "end", key)]):
            ticks = np.array([(t.get(axis), t.text) for t in labels if t.get("text-anchor") == anchor], float)
            values = np.polyval(np.polyfit(*ticks.T, 1), points[:, column])
            expected = [row[name] for row in rows if row.get(key) is not None]
            assert values == pytest.approx(expected, abs=1e-3 * max(expected))
    assert panels[1].find(f"{SVG}text").text.endswith("lowest after step 20")

    write_rows(tmp_path / "long.jsonl", [{"step": step, "loss": 0.5} for step in range(1, 20001)])
    assert len(parts("plot", metrics=tmp_path / "long.jsonl")) < 20000
