"""Plans for a mid-size FLUX, beside what LibTorch's real allocator then does. bench/run stand_in has the full size."""

import flux_weights
import pipelines
import pytest

FLAGS = "--resolution 512 --mixed_precision bf16 --num_double_layers 1 --num_single_layers 0 --host_memory 16GiB"


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """Half of FLUX.1-dev's widths and a few of its layers, but the whole VAE."""
    pipeline = pipelines.flux(narrower=2) | {"vae": pipelines.flux()["vae"]}
    pipeline["transformer"] |= {"num_layers": 4, "num_single_layers": 8}
    pipeline["text_encoder_2"]["num_layers"] = pipeline["text_encoder"]["num_hidden_layers"] = 2
    return pipelines.write_weights(pipeline, tmp_path_factory.mktemp("flux"), flux_weights.shapes_of, sparse=True)


@pytest.fixture(scope="module")
def crowded(train, flux):
    """No budget is given, and weights and activations want more than the GPU has."""
    flags = f"{FLAGS} --train_batch_size 4 --num_validation_images 4"
    card = {"memory_mib": 2900, "thin_host": 1, "workspace_mib": 4096}
    return lambda **changes: train(flux, flags=flags, card=card | changes)


def test_a_plan_holds_and_is_close_with_expandable_segments(crowded):
    run = crowded()
    (reserved,) = run.count("peak_device_bytes")
    assert run.count("out_of_memory_errors") == [0]
    assert run.plan["peak_device_bytes"] == pytest.approx(reserved, rel=0.05)
    assert 0 < run.count("largest_workspace_bytes")[0] <= run.plan["device_reserve_bytes"] / 2


def test_a_plan_holds_without_them(crowded):
    run = crowded(virtual_memory=0)
    assert run.count("out_of_memory_errors") == [0]
    assert 0.8 * run.plan["device_memory"] < run.count("peak_device_bytes")[0] <= run.plan["device_memory"]


def test_bf16_before_ampere_is_counted_whatever_card_is_named(train, flux):
    run = train(flux, flags=f"{FLAGS} --card rtx-4090", card={"capability": 75, "memory_mib": 4096, "thin_host": 1})
    assert run.count("out_of_memory_errors") == [0]
    # The VAE's widest convolution unfolds 256 channels at 9 offsets of every pixel.
    assert run.plan["phases"]["decoding"]["peak_device_bytes"] > 256 * 9 * 512 * 512 * 2
    assert run.stderr.count("Pass --mixed_precision fp16") == 1
