"""Checkpoints as a user of dt_launch meets them."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

BENCH = Path(__file__).parents[2] / "bench"
sys.path.append(str(BENCH))

from tiny_run import WEIGHTS, TinyRun, checkpoint_steps, metrics  # noqa: E402

COLUMNS = ("step", "loss", "lr", "grad_norm")
# The seed chooses three of the five pairs before the task exists, and an epoch is two steps.
COURSE = {"max_train_steps": 6, "checkpointing_steps": 2, "lr_scheduler": "cosine", "lr_warmup_steps": 2}
COURSE |= {"max_train_samples": 3, "seed": None, "adam_epsilon": 1e-4}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyRun(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def whole(tiny):
    """Six steps on two ranks, with a seed of dt's choosing. Shared: copy it before changing it."""
    tiny.run(tiny.folder / "whole", 2, **COURSE)
    return tiny.folder / "whole"


@pytest.fixture
def output(whole, tmp_path):
    return Path(shutil.copytree(whole, tmp_path / "out"))


def zero_4_kib(file):
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(bytes(4096))


def wait_for(condition, job):
    deadline = time.monotonic() + 300
    while not condition():
        assert job.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_latest_passes_over_damage_and_gives_the_uninterrupted_run(tiny, whole, output):
    zero_4_kib(max((output / "checkpoint-6").glob("*.safetensors")))
    zero_4_kib(output / "checkpoint-4" / "dt_checkpoint.json")
    (output / WEIGHTS).unlink()
    (output / ".checkpoint-8.partial-0123").mkdir()
    said = tiny.run(output, 2, resume_from_checkpoint="latest", checkpoints_total_limit=2, **COURSE)
    assert said.count("is passed over") == 2
    assert "after step 2" in said
    assert "changed" not in said
    assert metrics(output, *COLUMNS) == metrics(whole, *COLUMNS)
    assert (output / WEIGHTS).read_bytes() == (whole / WEIGHTS).read_bytes()
    assert checkpoint_steps(output) == [4, 6]
    assert checkpoint_steps(output / "superseded-1") == [4, 6]
    assert not list(output.glob(".*"))


def test_one_rank_continues_from_a_path_and_draws_the_pictures_that_are_due(tiny, whole, tmp_path):
    flags = {**COURSE, **tiny.validation(), "validation_steps": 4, "zero_stage": 0}
    tiny.run(tmp_path, resume_from_checkpoint=f"{whole}/checkpoint-4/", **flags)
    np.testing.assert_allclose(metrics(tmp_path, *COLUMNS), metrics(whole, *COLUMNS), rtol=1e-4)
    for name, expected in load_file(whole / WEIGHTS).items():
        np.testing.assert_allclose(load_file(tmp_path / WEIGHTS)[name], expected, atol=1e-6)
    assert sorted(path.name for path in (tmp_path / "validation").iterdir()) == ["loss.svg", "step-4", "step-6"]


def test_the_advised_command_exports_the_weights_that_the_shards_hold(tiny, whole, tmp_path):
    tiny.run(tmp_path, resume_from_checkpoint=whole / "checkpoint-4", **{**COURSE, "max_train_steps": 0})
    manifest = json.loads((whole / "checkpoint-4" / "dt_checkpoint.json").read_text())
    shards = [load_file(whole / "checkpoint-4" / shard["name"]) for shard in manifest["shards"]]
    exported = load_file(tmp_path / WEIGHTS)
    assert exported.keys() == load_file(whole / WEIGHTS).keys()
    for name, values in exported.items():
        key = f"weights/0/0/{name}"
        pieces = [shards[shard][f"{key}@{begin}"] for shard, begin, _, _ in manifest["tensors"][key]["pieces"]]
        np.testing.assert_array_equal(np.concatenate(pieces), values.ravel())


def test_a_changed_course_is_noted(tiny, output):
    changes = {"train_batch_size": 3, "max_train_samples": 4, "max_train_steps": 5, "learning_rate": 0.5, "seed": 1}
    said = tiny.run(output, resume_from_checkpoint="checkpoint-4", **{**COURSE, **changes})
    for words in ("--seed is 1", "is 3, and was 2", "4 samples, and had 3", "schedule's length has changed"):
        assert words in said
    assert metrics(output, "step", "lr")[4:] == [(5, pytest.approx(0.25 * (1 + math.cos(2 * math.pi / 3))))]
    assert checkpoint_steps(output) == [2, 4]


def test_without_a_sound_checkpoint_nothing_starts_or_changes(tiny, whole, output):
    for step in (2, 4, 6):
        min((output / f"checkpoint-{step}").glob("*.safetensors")).unlink()
    assert "no checkpoint there is sound" in tiny.run(output, status=2, resume_from_checkpoint="latest", **COURSE)
    assert "checkpoint-2 to checkpoint-6" in tiny.run(output, status=2, resume_from_checkpoint="checkpoint-3", **COURSE)
    assert checkpoint_steps(output) == [2, 4, 6]
    assert metrics(output, *COLUMNS) == metrics(whole, *COLUMNS)


def test_a_fresh_run_keeps_the_folders_checkpoints_holds_its_lock_and_answers_signals(tiny, whole, output, tmp_path):
    log = tmp_path / "log"
    job = tiny.start(output, log, max_train_steps=10**6, checkpointing_steps=10**6, checkpoints_total_limit=2)
    try:
        wait_for(lambda: "superseded-1" in log.read_text(), job)
        job.send_signal(signal.SIGUSR1)
        wait_for(lambda: "--max_train_steps 0" in log.read_text(), job)
        job.send_signal(signal.SIGSTOP)  # It would only burn time while the second run waits for the lock.
        assert f"another run, process {job.pid} " in tiny.run(output, status=2, max_train_steps=1)
        job.send_signal(signal.SIGTERM)
        job.send_signal(signal.SIGCONT)
        assert job.wait(timeout=300) == 128 + signal.SIGTERM, log.read_text()
    finally:
        job.kill()
    assert len(checkpoint_steps(output)) == 2
    assert checkpoint_steps(output)[-1] == len(metrics(output, "step"))
    assert checkpoint_steps(output / "superseded-1") == [2, 4, 6]
    assert metrics(output / "superseded-1", *COLUMNS) == metrics(whole, *COLUMNS)


def test_a_signal_to_one_rank_saves_and_stops_all(tiny, tmp_path):
    log = tmp_path / "log"
    job = tiny.start(
        tmp_path, log, 2, max_train_steps=10**6, checkpointing_steps=10**6, resume_from_checkpoint="latest"
    )
    try:
        wait_for(lambda: metrics(tmp_path, "step"), job)
        ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        os.kill(int(ranks[-1]), signal.SIGINT)
        assert job.wait(timeout=300) == 128 + signal.SIGINT, log.read_text()
    finally:
        job.terminate()
    assert checkpoint_steps(tmp_path) == [len(metrics(tmp_path, "step"))]
    assert "holds no checkpoint, so training starts from the beginning" in log.read_text()
    assert log.read_text().count("stopped by SIGINT") == 1


@pytest.mark.parametrize("steps", [3, 50])
def test_gradients_that_are_never_finite_stop_the_run_with_the_samples_named(tiny, whole, tmp_path, steps):
    shutil.copy(whole / "config.json", tmp_path)
    save_file({name: math.nan * value for name, value in load_file(whole / WEIGHTS).items()}, tmp_path / WEIGHTS)
    flags = {"controlnet_model_name_or_path": tmp_path, "num_double_layers": None, "num_single_layers": None}
    said = tiny.run(tmp_path / "out", status=1, max_train_steps=steps, **flags)
    last_words = said.partition(f"Steps 1 to {min(steps, 10)} took ")[2]
    assert all(f"{sample}.png" in last_words for sample in range(5)), said
    assert not (tmp_path / "out" / WEIGHTS).exists()


def test_kills_at_random_moments_lose_nothing():
    done = subprocess.run(
        [sys.executable, BENCH / "kills.py", "--kills", "3"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
