"""Scripts written for accelerate give its results under dt_launch. The reference is accelerate in one process."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

SCRIPTS = Path(__file__).with_name("scripts")
# Relative for losses and norms; for weights, relative to how far training moved them; levels of 255 for images.
TOLERANCES = {
    "no": {"loss": 1e-5, "norm": 1e-4, "weights": 1e-4, "picture": 2},
    "fp16": {"loss": 1e-3, "norm": 1e-2, "weights": 2e-2, "picture": 6},
    # The image is sampled with guidance, which magnifies bf16's rounding. The fp32 cases check it tightly.
    "bf16": {"loss": 5e-3, "norm": 2e-2, "weights": 5e-2, "picture": 40},
}
SMALL_CARD = 14 << 20


@pytest.fixture(scope="module")
def with_accelerate(python, tmp_path_factory):
    @functools.cache
    def result(script, *words):
        folder = tmp_path_factory.mktemp("accelerate")
        python(SCRIPTS / script, "--output_dir", folder, *words, PYTHONPATH="", CUDA_VISIBLE_DEVICES="")
        return folder

    yield result
    result.cache_clear()


def record(folder):
    return json.loads((folder / "record.json").read_text())


def flat(weights):
    return np.concatenate([weights[name].ravel().astype(np.float32) for name in sorted(weights)])


def compare(record_property, actual, expected, precision, start, file="trained.safetensors", first_step=0):
    """`start` gives the weights before training, from those after it."""
    errors = {}
    for name in ("loss", "norm"):
        wanted = np.array([step[name] for step in record(expected)["steps"][first_step:]])
        errors[name] = np.abs(np.array([step[name] for step in record(actual)["steps"]]) / wanted - 1).max()
    got, wanted = load_file(actual / file), load_file(expected / file)
    assert got.keys() == wanted.keys()
    errors["weights"] = np.linalg.norm(flat(got) - flat(wanted)) / np.linalg.norm(flat(wanted) - flat(start(wanted)))
    if (expected / "picture.npy").exists():
        errors["picture"] = np.abs(
            np.load(actual / "picture.npy").astype(int) - np.load(expected / "picture.npy")
        ).max()
    record_property("errors", {name: float(error) for name, error in errors.items()})
    assert all(error <= TOLERANCES[precision][name] for name, error in errors.items()), errors


@pytest.mark.parametrize(
    ("adapter", "precision", "ranks", "device"),
    [
        ("boft", "no", 2, "sim"),
        ("lora", "bf16", 1, "cpu"),
        pytest.param("boft", "no", 1, "cpu", marks=pytest.mark.long),
        pytest.param("lora", "bf16", 2, "cpu", marks=pytest.mark.long),
    ],
)
def test_two_phases_with_added_tokens(
    dt_launch, with_accelerate, tiny_sd1, tmp_path, record_property, adapter, precision, ranks, device
):
    words = ["--model", tiny_sd1, "--adapter", adapter, "--mixed_precision", precision]
    dt_launch(
        *["--device", device, "--bucket_size", "16KiB", "--weight_cache", 0, SCRIPTS / "concepts.py"],
        *["--output_dir", tmp_path, *words],
        ranks=ranks,
    )
    expected = with_accelerate("concepts.py", *words)
    encoder = load_file(tiny_sd1 / "text_encoder" / "model.safetensors")
    table = next(value for name, value in encoder.items() if "token_embedding" in name)

    def start(trained):
        untouched = {name: value for name, value in trained.items() if "lora_A" in name}  # Random, and barely moved.
        fresh = {name: np.full_like(value, "boft_s" in name) for name, value in trained.items()}
        return fresh | untouched | {"table": np.concatenate([table, table[3:5]])}

    compare(record_property, tmp_path, expected, precision, start)
    assert np.array_equal(load_file(tmp_path / "trained.safetensors")["table"][:-2], table)
    for file in ("adapter/adapter_model.safetensors", "text_encoder/model.safetensors"):
        assert flat(load_file(tmp_path / file)) == pytest.approx(
            flat(load_file(expected / file)), abs=1e-5 if precision == "no" else 3e-3
        )
    assert list((tmp_path / "logs").glob("events.*"))


@pytest.fixture(scope="module")
def wider_sdxl(tiny_sdxl, tmp_path_factory):
    import diffusers
    import torch
    from support import tiny_sd

    folder = shutil.copytree(tiny_sdxl, tmp_path_factory.mktemp("wider") / "sdxl")
    torch.manual_seed(0)
    sizes = {"block_out_channels": (32, 64, 160), "transformer_layers_per_block": (1, 1, 4)}
    diffusers.UNet2DConditionModel(**tiny_sd.UNET["sdxl"] | sizes).save_pretrained(folder / "unet")
    return folder


def ones(trained):
    return {name: np.ones_like(value) for name, value in trained.items()}


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
def test_merging_loras(dt_launch, with_accelerate, wider_sdxl, tmp_path, record_property, ranks):
    dt_launch("--device", "cpu", SCRIPTS / "merge.py", "--model", wider_sdxl, "--output_dir", tmp_path, ranks=ranks)
    compare(record_property, tmp_path, with_accelerate("merge.py", "--model", wider_sdxl), "no", ones)


def test_merging_loras_in_fp16_on_a_card_smaller_than_the_frozen_weights(
    dt_launch, with_accelerate, wider_sdxl, tmp_path, record_property
):
    dt_launch(
        *["--device", "sim", "--device_memory", SMALL_CARD, "--bucket_size", "256KiB", SCRIPTS / "merge.py"],
        *["--model", wider_sdxl, "--output_dir", tmp_path, "--mixed_precision", "fp16"],
    )
    assert record(tmp_path)["frozen_bytes"] > 1.5 * SMALL_CARD
    # On the CPU accelerate has no fp16.
    compare(record_property, tmp_path, with_accelerate("merge.py", "--model", wider_sdxl), "fp16", ones)


@pytest.fixture(scope="module")
def t5(python, programs):
    """The pretrained t5-small, kept in the build folder."""
    fetch = """if True:
        import sys
        from huggingface_hub import snapshot_download
        try:
            files = ["model.safetensors", "*.json", "spiece.model"]
            print(snapshot_download("google-t5/t5-small", allow_patterns=files, ignore_patterns="onnx/*"))
        except Exception as error:
            print(error, file=sys.stderr)
    """
    done = python("-c", fetch, HF_HUB_OFFLINE="0", HF_HUB_CACHE=str(programs.parent / "hub"))
    if not done.stdout:
        pytest.skip(f"t5-small could not be downloaded: {done.stderr[-300:]}")
    return Path(done.stdout.strip())


@pytest.fixture(scope="module")
def tuned_t5(with_accelerate, t5):
    folder = with_accelerate("translate.py", "--model", t5)
    yield folder
    shutil.rmtree(folder)  # A gigabyte.


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.long)])
def test_fine_tuning_t5_and_resuming(dt_launch, t5, tuned_t5, tmp_path, record_property, ranks):
    pretrained = load_file(t5 / "model.safetensors")
    check = functools.partial(
        compare,
        record_property,
        expected=tuned_t5,
        precision="no",
        start=lambda trained: {name: pretrained[name] for name in trained},
        file="model/model.safetensors",
    )
    try:
        words = ["--device", "cpu", SCRIPTS / "translate.py", "--model", t5, "--output_dir"]
        dt_launch(*words, tmp_path / "whole", ranks=ranks)
        check(actual=tmp_path / "whole")
        dt_launch(*words, tmp_path / "resumed", "--resume", tmp_path / "whole" / "state", ranks=ranks)
        check(actual=tmp_path / "resumed", first_step=1)
    finally:
        shutil.rmtree(tmp_path)  # Gigabytes.
