"""Trackers and the upload, read back by their own libraries, and what becomes of a run when they fail."""

import html
import json
import os
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image

TOKEN = ["hub_token", "hf_secret"]


@pytest.fixture
def images(tmp_path):
    folder = tmp_path / "out" / "validation" / "step-3"
    folder.mkdir(parents=True)
    for name in ("0-0", "1-0", "sheet"):
        Image.new("RGB", (12, 8), "red").save(folder / f"{name}.png")
    return folder


def fake_python(formats, tmp_path, script):
    (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "python").chmod(0o755)
    formats("environment", variables={"DT_PYTHON": str(tmp_path / "python")})


def test_tensorboard_reads_a_resumed_run_as_one(formats, images, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    common = {"folder": tmp_path / "out", "tensorboard": True, "project": "../a b", "settings": [["rank", "4"], TOKEN]}
    assert formats("run", last=4, **common) == []
    assert formats("run", first=3, last=5, scale=2.0, images=images, **common) == []

    events = EventAccumulator(str(tmp_path / "out" / "logs" / ".._a b")).Reload()
    losses = [(event.step, event.value) for event in events.Scalars("loss")]
    assert losses == [(step, pytest.approx((1 if step < 3 else 2) / step)) for step in range(1, 6)]
    assert events.Tags()["images"] == ["validation/0-0", "validation/1-0"]
    (event,) = events.Images("validation/1-0")
    assert (event.step, event.width, event.height) == (5, 12, 8)
    assert event.encoded_image_string == (images / "1-0.png").read_bytes()
    assert events.SummaryMetadata("settings").plugin_data.plugin_name == "text"
    assert events.Tensors("settings")[0].tensor_proto.string_val[0].decode().endswith("| rank | 4 |\n")


def wandb_records(file):
    """A run's file is a LevelDB log: a header, and then records in pieces, none of which crosses a block of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, record = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        record += data[place + 7 : place + 7 + length]
        place += 7 + length
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_wandb_keeps_its_run_over_a_resume_and_goes_offline_without_a_key(formats, hub, images, tmp_path):
    common = {"folder": tmp_path / "out", "wandb": True, "settings": [["rank", "4"], TOKEN], "prompts": ["a", "b"]}
    (said,) = formats("run", last=2, scale=0.0, **common)
    assert said.startswith("wandb logs this run in")
    formats("environment", variables={"WANDB_MODE": "online"})
    (said,) = formats("run", first=3, last=4, images=images, **common)
    assert "logs offline" in said

    files = sorted((tmp_path / "out" / "logs").glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert not any(b"hf_secret" in file.read_bytes() for file in files)
    rows = [
        {"/".join([item.key, *item.nested_key]).strip("/"): json.loads(item.value_json) for item in record.history.item}
        for file in files
        for record in wandb_records(file)
        if record.HasField("history")
    ]
    assert [row["_step"] for row in rows] == [1, 2, 3, 4]
    assert [str(row["loss"]).lower() for row in rows] == ["nan", "nan", str(1 / 3), "0.25"]
    assert rows[-1]["validation/captions"] == ["a", "b"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f'exec "{sys.executable}" -S "$@"', "run `pip install"),
        ("exit 1", "ended without an answer"),
        ('echo $$ >> "$0.ids"; exec sleep 1000', "answer"),
    ],
    ids=["absent", "dies", "hangs"],
)
def test_a_client_that_fails_costs_a_line(formats, hub, tmp_path, script, cause):
    fake_python(formats, tmp_path, script)
    if "sleep" in script:
        formats("environment", variables={"DT_SERVICE_TIMEOUT": "0.5"})
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "project").write_text("in the way")
    said = formats("run", folder=tmp_path, last=20_000, tensorboard=True, wandb=True, push_to_hub=True)
    assert sum("TensorBoard's log is given up" in line for line in said) == 1
    assert sum("wandb is given up" in line and cause in line for line in said) == 1
    assert cause in said[-1]
    assert "&& hf upload " in said[-1]
    for process in (tmp_path / "python.ids").read_text().split() if "sleep" in script else []:
        assert not Path("/proc", process).exists()


def test_a_client_sees_no_token_in_its_command_and_nothing_of_mpi(formats, hub, tmp_path):
    fake_python(formats, tmp_path, 'echo "$@" >> "$0.seen"; env >> "$0.seen"')
    formats("environment", variables={"OMPI_COMM_WORLD_SIZE": "2", "PMIX_RANK": "0"})
    formats("run", folder=tmp_path, last=1, push_to_hub=True, token="hf_secret")
    formats("environment", variables={"OMPI_COMM_WORLD_SIZE": "", "PMIX_RANK": ""})
    seen = (tmp_path / "python.seen").read_text()
    assert "huggingface_hub" in seen
    assert not any(text in seen for text in ("hf_secret", "OMPI_", "PMIX_"))


def test_the_result_alone_is_uploaded_and_prompts_stay_text(formats, hub, images, tmp_path):
    folder = tmp_path / "out"
    result = {"pytorch_lora_weights.safetensors", "learned_embeds.safetensors"}
    others = {"checkpoint-1/model.safetensors", "cache/a.safetensors", "me.png", "config.json", "plan.json"}
    for name in result | others:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    prompt = 'a <img src=x> "b": [c](d) `e` 日本 🐕 #f'
    request = {"folder": folder, "last": 3, "push_to_hub": True, "images": images, "base_model": "/home/me/base"}
    request |= {"prompt": prompt, "prompts": ["x\n---\nlicense: y", prompt], "result": sorted(result)}

    said = formats("run", token="hf_wrong", **request)
    assert "hf auth login" in said[-1]
    assert not hub.repositories
    command = shlex.split(said[-1].split("&& ")[1])
    assert command[:6] == ["hf", "upload", "out", str(folder), ".", "--private"]
    later = {str(path.relative_to(folder)) for pattern in command[7::2] for path in folder.glob(pattern)}

    assert formats("run", token=hub.token, **request)[-1] == f"Uploaded the result to {hub.address}/someone/out"
    assert hub.private == {"someone/out"}
    files = hub.repositories["someone/out"]
    assert set(files) == later == result | {"README.md", "validation/step-3/0-0.png", "validation/step-3/1-0.png"}
    _, head, body = files["README.md"].decode().split("---\n")
    fields = yaml.safe_load(head)
    assert set(fields) == {"library_name", "instance_prompt", "tags", "widget"}
    assert fields["instance_prompt"] == fields["widget"][1]["text"] == prompt
    assert prompt in html.unescape(body)
    assert not any(text in body for text in ("<img", "[c]", "`e`", "/home/me"))
    assert 'load_lora_weights("someone/out"' in body


def test_offline_the_command_is_given_and_a_readme_kept(formats, tmp_path):
    folder = tmp_path / "it's here"
    folder.mkdir()
    (folder / "README.md").write_text("mine")
    first, kept, last = formats("run", folder=folder, last=1, push_to_hub=True)
    assert "HF_HUB_OFFLINE" in first
    assert "neither replaced nor uploaded" in kept
    assert "README.md" not in last
    assert shlex.split(last.split("&& ")[1])[2:4] == ["it-s-here", str(folder)]
    assert (folder / "README.md").read_text() == "mine"


def test_a_public_repository_needs_its_flag_and_keeps_its_own_readme(formats, hub, tmp_path):
    (tmp_path / "weights").write_text("new")
    hub.repositories["someone/open"] = {"README.md": b"theirs"}
    request = {"folder": tmp_path, "last": 1, "push_to_hub": True, "hub_model_id": "someone/open", "token": hub.token}
    assert "pass --hub_public" in formats("run", result=["weights"], **request)[-1]
    assert hub.repositories["someone/open"] == {"README.md": b"theirs"}

    formats("run", result=["weights"], hub_public=True, **request)
    assert hub.repositories["someone/open"] == {"README.md": b"theirs", "weights": b"new"}


def follow_advice(hub, line, home):
    """Runs the command that a line ends with, and returns its status."""
    variables = {"HF_ENDPOINT": hub.address, "HF_TOKEN": hub.token, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    variables |= {f"HF_HUB_DISABLE_{name}": "1" for name in ("XET", "TELEMETRY", "UPDATE_CHECK")}
    variables |= {"HF_HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.run(["sh", "-c", line.split("run: ")[1]], env=os.environ | variables, check=False).returncode


@pytest.mark.parametrize("token", ["hf_local", "hf_wrong"])
def test_the_advice_after_a_failed_upload_publishes_nothing(formats, hub, tmp_path, token):
    (tmp_path / "weights").write_text("new")
    hub.repositories["someone/open"] = {"README.md": b"theirs"}
    request = {"folder": tmp_path, "last": 1, "push_to_hub": True, "hub_model_id": "someone/open", "token": token}
    status = follow_advice(hub, formats("run", result=["weights"], **request)[-1], tmp_path / "hf")
    assert hub.repositories.pop("someone/open") == {"README.md": b"theirs"}
    assert (status == 0) == (token == hub.token)
    assert set(hub.repositories) == hub.private == ({"someone/NEW_NAME"} if status == 0 else set())


@pytest.mark.parametrize("by_advice", [False, True])
def test_weights_of_an_earlier_upload_do_not_outlive_their_successors(formats, hub, tmp_path, by_advice):
    new = {"diffusion_pytorch_model.fp16.safetensors": b"new", "unet/diffusion_pytorch_model.safetensors": b"new"}
    old = ["diffusion_pytorch_model.safetensors", "unet/diffusion_pytorch_model.safetensors.index.json"]
    others = {"README.md": b"theirs", "v1/diffusion_pytorch_model.safetensors": b"theirs"}
    (tmp_path / "out/unet").mkdir(parents=True)
    for name, data in new.items():
        (tmp_path / "out" / name).write_bytes(data)
    hub.repositories["someone/out"] = dict.fromkeys([*old, *new], b"old") | others
    hub.private.add("someone/out")
    hub.full = by_advice
    said = formats("run", folder=tmp_path / "out", last=1, push_to_hub=True, token=hub.token, result=list(new))
    hub.full = False
    if by_advice:
        assert follow_advice(hub, said[-1], tmp_path / "hf") == 0
    assert hub.repositories["someone/out"] == new | others


@pytest.mark.parametrize(("spoilt", "works"), [(" {}\r", True), ("{} x", False)])
def test_a_token_is_trimmed_and_never_shown(formats, hub, tmp_path, spoilt, works):
    said = formats("run", folder=tmp_path, last=1, push_to_hub=True, token=spoilt.format(hub.token))
    assert said[-1].startswith("Uploaded") == works
    assert hub.token not in "".join(said)
