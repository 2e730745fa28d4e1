"""`dt_launch --dry_run` for a script."""

import hashlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.images import random_image

EXAMPLE = Path(__file__).parents[2] / "examples/any_transformer/train_lora.py"
SCRIPT = """
import pathlib, socket, sys
import accelerate, huggingface_hub, safetensors.torch, torch

folder, rows, port = pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
accelerator = accelerate.Accelerator()
folder.mkdir(exist_ok=True)
for attempt in (lambda: open("earlier.txt", "a").write("more"), lambda: socket.create_connection(("127.0.0.1", port))):
    try:
        attempt()
    except OSError:
        pass
repository = huggingface_hub.create_repo("mine", exist_ok=True).repo_id
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for step in range(1, 1000):
    chosen = torch.arange(100, device="cuda").ge(90).nonzero()
    assert len(chosen) == 10
    accelerator.backward(model(torch.ones(rows, 1024, device="cuda")).mean())
    optimizer.step()
    optimizer.zero_grad()
    if step == 6:
        with torch.no_grad():
            model(torch.ones(100, 1024, device="cuda"))
        safetensors.torch.save_file(accelerator.get_state_dict(model), folder / "model.safetensors")
        huggingface_hub.upload_folder(repo_id=repository, folder_path=folder)
"""
COPIES_THEN_MULTIPLIES = """
import torch
model, batch = torch.nn.Linear(4, 4).cuda(), torch.empty(4096, 4096, pin_memory=True)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    for _ in range(100):
        x = batch.to("cuda", non_blocking=True)
        x @ x
    model(x[0, :4]).sum().backward()
    optimizer.step()
"""
WITH_FLUXS_OWN_PACKING = """
import runpy, sys, torch
from PIL import Image, ImageOps
del sys.argv[0]
made = runpy.run_path(sys.argv[0])
pipe, image = made["pipe"], ImageOps.fit(Image.open(made["args"].images / "0.png"), (32, 32))
z = pipe.vae.encode(pipe.image_processor.preprocess(image)).latent_dist.mode()
z = (z - pipe.vae.config.shift_factor) * pipe.vae.config.scaling_factor
torch.testing.assert_close(made["latents"][0], pipe._pack_latents(z, *z.shape))
"""


@pytest.fixture
def dry_run(programs, package, stand_in, tmp_path):
    """It also checks that the script's folder and a listening server are left alone."""
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "earlier.txt").write_text("kept")

    def contents():
        return {file: file.is_dir() or hashlib.sha1(file.read_bytes()).digest() for file in tmp_path.rglob("*")}

    def run(*flags, rows=100, status=0, before=(), output="out"):
        earlier = contents()
        with socket.create_server(("127.0.0.1", 0)) as server:
            words = [
                *before,
                programs / "dt_launch",
                "--dry_run",
                *flags,
                "train.py",
                output,
                rows,
                server.getsockname()[1],
            ]
            done = subprocess.run(
                list(map(str, words)), cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False
            )
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()
        if "cannot shield your files, since" in done.stderr or (not before and "forbids namespaces" in done.stderr):
            pytest.skip(done.stderr.splitlines()[0])
        assert done.returncode == status, done.stdout + done.stderr
        assert contents() == earlier
        return done.stdout + done.stderr

    return run


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setenv("DT_PYTHON", sys.executable)


def test_it_reaches_a_validation_and_a_save_and_leaves_nothing(dry_run):
    said = dry_run("--card", "rtx-3060", "--dry_run_steps", 6, "--num_processes", 2)
    assert "This run fits" in said
    assert "saw loading, training, validation, saving and 6 optimizer steps." in said


def test_a_run_that_does_not_fit_is_told_the_least_that_does(dry_run):
    said = dry_run("--device_memory", "2GiB", rows=200_000, status=3)
    least = re.search(r"The least that would do is --device_memory (\S+GiB)", said)[1]
    said = dry_run("--device_memory", least, rows=200_000)
    assert "4 optimizer steps, but no validation or saving. --dry_run_steps" in said


def test_a_step_takes_the_time_of_the_copies_that_it_waits_for(programs, package, stand_in, tmp_path):
    (tmp_path / "train.py").write_text(COPIES_THEN_MULTIPLIES)
    said = subprocess.check_output([programs / "dt_launch", "--dry_run", "--card", "rtx-3060", tmp_path / "train.py"])
    upload, products = 100 * 2**26 / 25e9, 100 * 2 * 4096**3 / 12.7e12
    assert float(re.search(rb"training .* (\S+)\n", said)[1]) == pytest.approx(upload + products, abs=0.01)


def test_without_namespaces_it_may_write_to_one_folder(dry_run, monkeypatch, tmp_path_factory):
    forbid = ["unshare", "-Ur", "sh", "-c", 'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"', "sh"]
    if subprocess.run([*forbid, "true"], check=False).returncode != 0:
        pytest.skip("this system has no user namespace in which to forbid the others")
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(temporary))
    said = dry_run("--card", "t4", "--dry_run_steps", 6, before=forbid, output=temporary / "dt-dry-run-0/out")
    assert "can write only in" in said
    assert not list(temporary.glob("*/*"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "Name one with --card"), (["--device", "cpu"], "Leave --device cpu out"), (["--card", "x"], "choose from")],
)
def test_it_needs_a_gpu_to_plan_for(dry_run, flags, cause):
    assert cause in dry_run(*flags, status=2)


def test_the_example_trains_as_under_accelerate(dt_launch, python, stand_in, tiny_flux, tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(2):
        random_image(40, 32, seed=number).save(tmp_path / f"images/{number}.png")
    words = [EXAMPLE, "--model", tiny_flux, "--images", tmp_path / "images", "--prompt", "a dog", "--rank", 4]
    words += ["--height", 32, "--width", 32, "--steps", 3, "--lr", 1e-2, "--output"]
    python("-c", WITH_FLUXS_OWN_PACKING, *words, tmp_path / "plain", PYTHONPATH="")
    dt_launch("--device", "sim", *words, tmp_path / "dt")
    actual, expected = (load_file(tmp_path / name / "pytorch_lora_weights.safetensors") for name in ("dt", "plain"))
    assert actual.keys() == expected.keys()
    assert all(np.abs(value).max() > 1e-3 for value in expected.values())
    assert all(np.allclose(actual[name], value, atol=2e-4) for name, value in expected.items())
