"""Loops without accelerate, any optimizer, frameworks, and checkpoints that go both ways. The reference has no dt."""

import json
import shutil
from pathlib import Path

import pytest
import torch

SCRIPTS = Path(__file__).with_name("scripts")
OPTIMIZERS = ["sgd", "adafactor", "muon", "prodigy", "schedulefree", "lion"]
LOOPS = ["with_a_scaler", "with_bare_parameters", "with_lbfgs"]
# The model's weights alone take 3 MiB.
SMALL_GPU = ["--device", "sim", "--device_memory", "2MiB", "--bucket_size", "64KiB"]
# Muon orthogonalises in bf16 and Lion takes signs, so a last bit of a gradient may change a whole element's update.
TOLERANCES = {"muon": 3e-2, "lion": 3e-2}


def error_of(actual, expected):
    """The distance of the final weights, relative to how far training moved them."""
    (_, got), (start, wanted) = actual, expected
    return ((got - wanted).norm() / (wanted - start).norm()).item()


@pytest.fixture(scope="module")
def plain_loops(python, tmp_path_factory):
    file = tmp_path_factory.mktemp("loops") / "plain.pt"
    python(SCRIPTS / "loops.py", file, "cpu", *OPTIMIZERS, *LOOPS, PYTHONPATH="")
    return torch.load(file)


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.long)])
def test_any_optimizer_and_loop_trains_a_model_larger_than_the_gpu(
    ranks, dt_launch, plain_loops, tmp_path, record_property
):
    words = [SCRIPTS / "loops.py", tmp_path / "dt.pt", "cuda", *OPTIMIZERS, *LOOPS[:2]]
    dt_launch(*words, ranks=ranks, flags=SMALL_GPU)
    errors = {name: error_of(result, plain_loops[name]) for name, result in torch.load(tmp_path / "dt.pt").items()}
    record_property("errors", errors)
    assert all(error < TOLERANCES.get(name, 1e-4) for name, error in errors.items()), errors


def test_loops_on_the_cpu(dt_launch, plain_loops, tmp_path):
    dt_launch("--device", "cpu", SCRIPTS / "loops.py", tmp_path / "dt.pt", "cpu", *LOOPS, ranks=2)
    errors = {name: error_of(result, plain_loops[name]) for name, result in torch.load(tmp_path / "dt.pt").items()}
    assert all(error < 1e-4 for error in errors.values()), errors


def test_a_run_of_which_dt_takes_nothing_stops_at_its_first_step(dt_launch, tmp_path):
    done = dt_launch("--device", "sim", SCRIPTS / "loops.py", tmp_path / "dt.pt", "cpu", "sgd", status=2)
    assert "dt has taken nothing over: none of SGD's parameters is on cuda" in done.stderr


def test_a_script_may_end_right_after_a_backward(dt_launch):
    said = dt_launch("--device", "sim", SCRIPTS / "abrupt_end.py").stdout
    assert said.splitlines()[-2:] == ["freed", "ending"]


def test_a_program_gets_the_variables_of_torchrun_and_accelerate(dt_launch):
    flags = ["--num_processes", 2, "--mixed_precision", "bf16", "--gradient_accumulation_steps", 3]
    names = (
        "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE ACCELERATE_MIXED_PRECISION ACCELERATE_GRADIENT_ACCUMULATION_STEPS"
    )
    done = dt_launch("/bin/sh", "-c", "echo " + " ".join(f"${name}" for name in names.split()), flags=flags)
    assert sorted(done.stdout.splitlines()) == ["0 0 2 2 bf16 3", "1 1 2 2 bf16 3"]


def test_checkpoints_go_both_ways_and_older_ones_load(python, dt_launch, tmp_path):
    def plain(*words):
        python(SCRIPTS / "resume.py", *words, tmp_path / "weights.pt", PYTHONPATH="")
        return torch.load(tmp_path / "weights.pt")

    def under_dt(*words, ranks=1):
        dt_launch("--device", "cpu", SCRIPTS / "resume.py", *words, tmp_path / "weights.pt", ranks=ranks)
        return torch.load(tmp_path / "weights.pt")

    expected = plain("save", tmp_path / "accelerate")
    torch.testing.assert_close(under_dt("load", tmp_path / "accelerate"), expected)
    torch.testing.assert_close(under_dt("save", tmp_path / "dt", ranks=2), expected)
    torch.testing.assert_close(plain("load", tmp_path / "dt"), expected)
    # This folder is as release 0.1.0 lays it out: only the engine's checkpoint has AdamW's moments.
    torch.testing.assert_close(under_dt("load", Path(__file__).with_name("save-state-1")), expected)


@pytest.fixture(scope="module")
def smollm(python, programs):
    fetch = """if True:
        from huggingface_hub import snapshot_download
        files = ["*.json", "model.safetensors"]
        print(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files, ignore_patterns="*/*"))
    """
    return python("-c", fetch, HF_HUB_OFFLINE="0", HF_HUB_CACHE=str(programs.parent / "hub")).stdout.strip()


@pytest.mark.parametrize(
    ("framework", "real"),
    [
        ("trainer", False),
        ("lightning", False),
        *[pytest.param(framework, True, marks=pytest.mark.long) for framework in ("trainer", "trl", "lightning")],
    ],
)
def test_a_framework_matches_its_own_ddp_straight_and_resumed(
    framework, real, request, python, dt_launch, tmp_path, record_property
):
    words = [SCRIPTS / "frameworks.py", framework, request.getfixturevalue("smollm") if real else "tiny"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 2]
    checkpoint = "checkpoint-2.ckpt" if framework == "lightning" else "checkpoint-2"
    try:
        python(*torchrun, *words, tmp_path / "plain", PYTHONPATH="")
        assert "paged True" in dt_launch("--device", "cpu", *words, tmp_path / "dt", ranks=2).stdout
        dt_launch("--device", "cpu", *words, tmp_path / "resumed", "--resume", tmp_path / "dt" / checkpoint, ranks=2)
        references = {"dt": "plain", "resumed": "plain"}
        if framework == "lightning":  # It shuffles anew after a resume, so it is compared with its own, from dt's file.
            python(*torchrun, *words, tmp_path / "again", "--resume", tmp_path / "dt" / checkpoint, PYTHONPATH="")
            references["resumed"] = "again"
        results = {name: torch.load(tmp_path / name / "weights.pt") for name in {*references, *references.values()}}
        errors = {name: error_of(results[name], results[reference]) for name, reference in references.items()}
        record_property("errors", errors)
        assert max(errors.values()) < 1e-3, errors
    finally:
        shutil.rmtree(tmp_path)  # The real model's checkpoints take gigabytes.


def test_trainers_deepspeed_config_goes_through_the_launcher(dt_launch, tmp_path):
    config = tmp_path / "deepspeed.json"
    words = ["--device", "cpu", SCRIPTS / "frameworks.py", "trainer", "tiny", tmp_path, "--deepspeed", config]
    config.write_text(json.dumps({"zero_optimization": {"stage": 2}, "train_batch_size": "auto"}))
    assert "stage 2 paged True" in dt_launch(*words, flags=[]).stdout
    config.write_text(json.dumps({"zero_optimization": {"stage": 2, "zero_quantized_weights": True}}))
    assert "zero_quantized_weights" in dt_launch(*words, flags=[], status=2).stderr
