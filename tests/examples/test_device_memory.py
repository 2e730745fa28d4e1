"""Planning, and a model much larger than the simulated GPU."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.tiny_flux import TRANSFORMER, VAE, randomize

WEIGHTS = "diffusion_pytorch_model.safetensors"
GPU_BYTES = 12 << 20


def plan_of(run):
    return json.loads((run.output / "plan.json").read_text())


@pytest.fixture(scope="module")
def large(tiny_flux, tmp_path_factory):
    """The flags of a short run on a pipeline whose transformer alone is over four times the GPU."""
    folder = shutil.copytree(tiny_flux, tmp_path_factory.mktemp("large") / "flux")
    sizes = {"num_attention_heads": 8, "num_layers": 12, "num_single_layers": 28}
    randomize(diffusers.FluxTransformer2DModel(**{**TRANSFORMER, **sizes})).save_pretrained(folder / "transformer")
    assert (folder / "transformer" / WEIGHTS).stat().st_size > 4 * GPU_BYTES
    return {
        "pretrained_model_name_or_path": folder,
        "max_sequence_length": 16,
        "bucket_size": "256KiB",
        "num_validation_images": 1,
        "train_batch_size": 1,
    }


@pytest.fixture(scope="module")
def on_gpu(train, large, tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace") / "new folder" / "trace.json"
    return train(
        **large, ranks=2, device="sim", device_memory=GPU_BYTES, offload_optimizer_device="cpu", trace=trace
    ), trace


def test_it_trains_and_validates_within_the_budget_as_on_the_cpu(train, large, on_gpu):
    run, _ = on_gpu
    on_cpu = train(**large, ranks=2, device="cpu", zero_stage=0, offload_param_device="none")
    assert run.metric("loss") == pytest.approx(on_cpu.metric("loss"), rel=1e-6)
    torch.testing.assert_close(load_file(run.output / WEIGHTS), load_file(on_cpu.output / WEIGHTS), rtol=0, atol=1e-6)
    assert np.abs(run.image(4, "sheet") - on_cpu.image(4, "sheet")).max() <= 1

    plan = plan_of(run)
    peak = max(run.metric("peak_device_bytes"))
    assert plan["fits"]
    assert 0.8 * GPU_BYTES < peak <= plan["peak_device_bytes"] <= 1.05 * peak
    assert plan["peak_device_bytes"] + plan["device_reserve_bytes"] <= GPU_BYTES
    assert list(plan["phases"]) == ["encoding", "loading", "training", "sampling", "decoding", "saving"]


def test_a_roomy_gpu_holds_everything_and_takes_a_step_at_once(train):
    run = train(device="sim", gradient_accumulation_steps=2, dry_run=True)
    choices = plan_of(run)["choices"]
    assert choices["offload_param_device"] == choices["offload_optimizer_device"] == "none"
    assert (choices["micro_batch"], choices["gradient_accumulation_steps"], choices["recompute"]) == (4, 1, False)
    assert {path.name for path in run.output.iterdir()} <= {"plan.json", "cache"}


def test_what_the_user_fixed_is_kept(train):
    fixed = {"zero_stage": 1, "offload_param_device": "cpu", "offload_activation_device": "cpu"}
    run = train(**fixed, device="sim", micro_batch_size=1, weight_cache=0, dry_run=True, ranks=2)
    choices = plan_of(run)["choices"]
    assert fixed.items() <= choices.items()
    assert (choices["micro_batch"], choices["gradient_accumulation_steps"], choices["recompute"]) == (1, 2, True)
    assert not any(choices["weight_cache"].values())


def test_a_resumed_run_keeps_the_choices_that_bear_on_rounding(train):
    common = {"device": "sim", "gradient_accumulation_steps": 2, "validation_prompt": None, "validation_image": None}
    first = train(**common, micro_batch_size=1, offload_optimizer_device="cpu", checkpointing_steps=3)
    resumed = train(**common, resume_from_checkpoint=first.output / "checkpoint-3")
    assert plan_of(resumed)["choices"]["micro_batch"] == 1
    assert (resumed.output / WEIGHTS).read_bytes() == (first.output / WEIGHTS).read_bytes()


def test_checkpoints_that_will_fill_the_disk_are_foreseen(train):
    run = train(max_train_steps=2_000_000_000, checkpointing_steps=1, dry_run=True)
    assert "--checkpoints_total_limit" in run.stdout
    run = train(max_train_steps=2_000_000_000, checkpointing_steps=1, checkpoints_total_limit=2, dry_run=True)
    assert "warning" not in run.stdout


def test_a_batch_that_is_too_large_is_split(train, large):
    run = train(**large | {"train_batch_size": 64}, device="sim", device_memory=GPU_BYTES, dry_run=True)
    choices = plan_of(run)["choices"]
    assert 1 < choices["micro_batch"] < 64
    assert choices["micro_batch"] * choices["gradient_accumulation_steps"] == 64


def test_validation_may_need_more_than_a_step(train, large, tmp_path):
    folder = shutil.copytree(large["pretrained_model_name_or_path"], tmp_path / "flux")
    randomize(diffusers.AutoencoderKL(**{**VAE, "block_out_channels": (96, 96, 8, 8)})).save_pretrained(folder / "vae")
    changes = {"pretrained_model_name_or_path": folder, "max_train_steps": 3, "validation_steps": 2}
    run = train(**{**large, **changes}, device="sim", device_memory=GPU_BYTES * 2)
    assert run.metric("peak_device_bytes")[1] > 0.8 * GPU_BYTES * 2  # The cache had filled the GPU.
    assert run.image(2, "sheet").any()
    assert "ran out" not in run.stderr

    # At this size the VAE alone is too much for the GPU.
    run = train(**{**large, **changes}, resolution=1024, device="sim", device_memory="1GiB", dry_run=True)
    assert plan_of(run)["choices"]["tradeoffs"]["decode_tile"] == 512
    assert "decodes images in tiles of 512 pixels" in run.stdout


def test_the_trace_shows_every_lane_of_every_rank(on_gpu):
    events = json.loads(on_gpu[1].read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    lanes = ["compute", "upload", "download", "collective", "host worker", "host waits"]
    assert {(span["pid"], span["cat"]) for span in spans} == {(process, lane) for process in (1, 2) for lane in lanes}
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)
    assert sum(span["name"] == "the gradient norm" for span in spans) == 2 * 4


@pytest.mark.parametrize(
    ("changes", "flag", "remedy"),
    [
        ({"device_memory": "1MiB"}, "device_memory", "--mixed_precision bf16"),
        ({"device_memory": GPU_BYTES, "offload_param_device": "none"}, "device_memory", "--offload_param_device cpu"),
        ({"device_memory": GPU_BYTES, "host_memory": "100MiB"}, "host_memory", "--optimizer_state 8bit"),
    ],
    ids=["device", "fixed by the user", "host"],
)
def test_a_run_that_cannot_fit_is_refused_with_the_least_that_would_do(train, large, changes, flag, remedy):
    run = train(**large, **changes, device="sim", status=3)
    assert plan_of(run)["fits"] is False
    assert not (run.output / "metrics.jsonl").exists()
    assert remedy in run.stderr
    assert "--update_in_backward --max_grad_norm 0" in run.stderr
    least = re.search(rf"least that would do is --{flag} (\d+MiB)", run.stderr)[1]
    assert plan_of(train(**large, **changes | {flag: least}, device="sim", dry_run=True))["fits"]


def test_full_size_flux_is_planned_for_a_6_gib_gpu_from_its_configs(tmp_path):
    bench = Path(__file__).parents[2] / "bench/fitting/measure.py"
    command = [sys.executable, bench, "table", "--only", "FLUX ControlNet 6", "--scratch", tmp_path]
    row = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[1]
    gpu, host, device_peak, host_peak, disk = map(float, re.findall(r"([\d.]+) GiB", row))
    assert device_peak < gpu == 6
    # The optimizer alone takes 18.8 GiB, so part of the 22.2 GiB of frozen weights must be read in every step.
    assert 18.8 < host_peak < host == 32
    assert disk > 18.8 + 22.2 - 32


def test_a_dry_run_traces_the_steps_that_it_rehearsed(train, large, tmp_path):
    trace = tmp_path / "trace.json"
    run = train(**large, ranks=2, device="sim", device_memory=GPU_BYTES, trace=trace, dry_run=True)
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {span["cat"] for span in spans} >= {"compute", "upload"}
    ends = sorted(span["ts"] + span["dur"] for span in spans if span["name"] == "the gradient norm")
    assert len(ends) == 3
    assert (ends[2] - ends[1]) / 1e6 == pytest.approx(plan_of(run)["seconds_per_step"], rel=0.05)


def test_a_trace_that_cannot_be_written_is_refused_at_the_start(train, data):
    run = train(ranks=2, trace=data / "a.png" / "trace.json", status=2)
    assert run.stderr.count("--trace cannot write") == 1
