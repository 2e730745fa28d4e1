"""Whole runs of dt_launch, from a single file and from the Hub."""

import json
import os

import pytest
from PIL import Image
from support.processes import run_program


def train(programs, tmp_path, name, *flags, launcher=(), **variables):
    """Gives the first loss, and what was printed."""
    photos = tmp_path / "photos"
    photos.mkdir(exist_ok=True)
    Image.radial_gradient("L").save(photos / "a.png")
    words = [programs / "dt_launch", *launcher, "train_dreambooth", f"--output_dir={tmp_path / name}", "--device=cpu"]
    words += [f"--instance_data_dir={photos}", "--instance_prompt=a red circle", "--resolution=32", "--seed=1"]
    words += ["--train_batch_size=1", "--max_train_steps=1", *flags]
    done = run_program(words, **variables)
    return json.loads((tmp_path / name / "metrics.jsonl").read_text())["loss"], done.stdout + done.stderr


@pytest.mark.parametrize(
    "family", [pytest.param("sd1", marks=pytest.mark.long), "sd2", pytest.param("sdxl", marks=pytest.mark.long), "flux"]
)
def test_a_single_file_and_its_folder_give_the_same_first_loss(formats, programs, tiny, tmp_path, family):
    folder, file = tiny(family), tmp_path / "model.safetensors"
    formats("open", model=folder, to_file=file)
    model, config = "--pretrained_model_name_or_path", "--pretrained_config_name_or_path"
    expected, _ = train(programs, tmp_path, "folder", model, folder, "--rank=2")
    assert train(programs, tmp_path, "file", model, file, config, folder, "--rank=2")[0] == expected


def test_two_ranks_download_track_and_upload(hub, programs, tiny_sd1, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    hub.publish("owner/base", tiny_sd1)
    flags = ["--pretrained_model_name_or_path=owner/base", "--use_auth_token", "--tracker_project_name=dogs"]
    flags += ["--push_to_hub", f"--hub_token={hub.token}", "--output_single_file", "--checkpointing_steps=1"]
    flags += ["--validation_prompt=a dog", "--num_validation_images=1", "--validation_inference_steps=2"]
    variables = {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "hub")}
    variables |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    loss, printed = train(programs, tmp_path, "out", *flags, launcher=["--num_processes=2"], **variables)

    assert printed.count("files of owner/base into") == 1
    uploaded = {name.split("/")[0] for name in hub.repositories["someone/out"]}
    assert uploaded == {*os.listdir(tiny_sd1), "README.md", "single_file.safetensors", "validation"}
    assert 'base_model: "owner/base"' in hub.repositories["someone/out"]["README.md"].decode()
    logs = tmp_path / "out" / "logs" / "dogs"
    events = EventAccumulator(str(logs)).Reload()
    assert events.Scalars("loss")[0].value == pytest.approx(loss)
    assert events.Tags()["images"] == ["validation/0-0"]
    assert not any(hub.token.encode() in file.read_bytes() for file in logs.iterdir())
