"""Each model computes what diffusers or transformers computes."""

import diffusers
import pytest
import torch
import transformers
from support.parity import (
    CLASSES,
    COMPONENTS,
    DTYPES,
    TOLERANCES,
    assert_match,
    flux_arguments,
    load_reference,
    make_inputs,
    pack,
    relative_error,
    run_dt,
    run_reference,
    run_reference_controlnet,
)
from support.probe import InputError
from support.tiny_flux import CLIP, T5, TRANSFORMER, VAE, randomize

pytestmark = pytest.mark.filterwarnings("ignore:`FluxPosEmbed` is deprecated")  # By diffusers' own ControlNet.


def save_random(model, folder, **changes):
    if model == "clip":
        module = transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=202, **CLIP | changes))
    elif model == "t5":
        module = transformers.T5EncoderModel(transformers.T5Config(vocab_size=100, **T5 | changes))
    else:
        module = CLASSES[model](**(VAE if model == "vae" else TRANSFORMER) | changes)
    randomize(module, seed=2).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("model", COMPONENTS)
def test_outputs(probe, tiny_flux, tmp_path, model, dtype):
    folder = tiny_flux / COMPONENTS[model]
    expected = run_reference(model, load_reference(model, folder, dtype))
    assert_match(run_dt(probe, tmp_path, model, folder, dtype=dtype), expected, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("transformer", {"guidance_embeds": False, "out_channels": 8}),
        ("transformer", {"num_single_layers": 0, "axes_dims_rope": (0, 8, 8)}),
        ("vae", {"use_quant_conv": True, "use_post_quant_conv": True, "shift_factor": None, "layers_per_block": 2}),
        ("vae", {"mid_block_add_attention": False, "block_out_channels": (4, 12, 8, 16), "sample_size": (32, 48)}),
        ("clip", {"hidden_act": "gelu", "eos_token_id": 200, "layer_norm_eps": 0.01}),
        ("t5", {"feed_forward_proj": "relu", "layer_norm_epsilon": 0.01}),
        ("t5", {"feed_forward_proj": "gated-silu", "relative_attention_num_buckets": 14}),
        ("t5", {"relative_attention_max_distance": 40}),
    ],
    ids=str,
)
def test_other_settings(probe, tmp_path, model, changes):
    folder = save_random(model, tmp_path / model, **changes)
    assert_match(run_dt(probe, tmp_path, model, folder), run_reference(model, load_reference(model, folder)))


def test_guidance_is_rounded_in_bf16_as_diffusers_rounds_it(probe, tiny_flux, tmp_path):
    folder = tiny_flux / "transformer"
    inputs = make_inputs("transformer") | {"timestep": torch.tensor([0.125, 0.5])}  # Exact in bf16, times 1000 too.
    actual = run_dt(probe, tmp_path, "transformer", folder, inputs, dtype="bf16")["velocity"]
    in_fp32 = load_reference("transformer", folder)

    def error_from(guidance):
        expected = run_reference("transformer", in_fp32, inputs | {"guidance": torch.full((2,), guidance)})
        return relative_error(actual, expected["velocity"])

    assert error_from(3.504) < TOLERANCES["bf16"] < error_from(3.5) / 2


def test_positions_stay_exact_in_bf16(probe, tiny_flux, tmp_path):
    """bf16 cannot count past 256."""
    folder = tiny_flux / "transformer"
    latents = torch.randn((2, 4, 2, 1100), generator=torch.Generator().manual_seed(3))
    inputs = make_inputs("transformer") | {"latents": latents}
    actual = pack(run_dt(probe, tmp_path, "transformer", folder, inputs, dtype="bf16")["velocity"])
    module = load_reference("transformer", folder, "bf16")
    arguments = flux_arguments(module, inputs)
    with torch.no_grad():
        (exact,) = module(**arguments)
        (rounded,) = module(**arguments | {"img_ids": arguments["img_ids"].bfloat16()})
    assert relative_error(actual, exact) < relative_error(actual, rounded)


def test_fp16_overflow_is_clipped(probe, tiny_flux, tmp_path):
    module = load_reference("transformer", tiny_flux / "transformer")
    with torch.no_grad():
        for layer in (module.transformer_blocks[0].ff_context.net[2], module.single_transformer_blocks[0].proj_out):
            layer.bias[0] = 60_000
        for layer in (
            module.transformer_blocks[0].norm1_context.linear,
            module.single_transformer_blocks[0].norm.linear,
        ):
            layer.bias[-module.inner_dim] = 8  # That channel's gate.
    module.save_pretrained(tmp_path / "model")
    expected = run_reference("transformer", module.half())
    assert_match(run_dt(probe, tmp_path, "transformer", tmp_path / "model", dtype="fp16"), expected, TOLERANCES["fp16"])


# The base has 5 double and 4 single blocks. It leaves the last of 4 and of 3 residuals unused.
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("doubles", "singles", "dtype"),
    [
        (5, 4, "fp32"),
        (2, 0, "fp32"),
        (4, 3, "fp32"),
        (0, 1, "fp32"),
        (2, 2, "bf16"),
        (2, 2, "fp16"),
    ],
)
def test_controlnet_and_its_gradients(probe, tiny_flux, tmp_path, doubles, singles, dtype, recompute):
    folder = save_random("controlnet", tmp_path / "controlnet", num_layers=doubles, num_single_layers=singles)
    base = tiny_flux / "transformer"
    expected = run_reference_controlnet(
        load_reference("controlnet", folder, dtype), load_reference("transformer", base, dtype)
    )
    request = {"dtype": dtype, "recompute": recompute, "base": {"folder": base, "recompute": recompute}}
    # A gradient has been through both models twice.
    assert_match(run_dt(probe, tmp_path, "controlnet", folder, **request), expected, 2 * TOLERANCES[dtype])


@pytest.mark.parametrize(("dtype", "paged"), [("fp32", False), ("bf16", True)])
@pytest.mark.parametrize("model", CLASSES)
def test_on_an_accelerator(accelerator, tiny_flux, tmp_path, model, dtype, paged):
    device, probe = accelerator
    base = tiny_flux / "transformer"
    if model == "controlnet":
        folder = save_random(model, tmp_path / model, num_layers=2, num_single_layers=1)
        expected = run_reference_controlnet(
            load_reference(model, folder, dtype), load_reference("transformer", base, dtype)
        )
    else:
        folder = tiny_flux / COMPONENTS[model]
        expected = run_reference(model, load_reference(model, folder, dtype))
    request = {"device": device, "dtype": dtype, "recompute": True, "base": {"folder": base}}
    if paged:
        request["engine"] = {"zero_stage": "3", "offload_param_device": "cpu", "bucket_size": "16KiB"}
        parameters = {name for name in expected if name.startswith("gradient.")} - {"gradient.condition"}
        expected = {name: expected[name] for name in expected.keys() - parameters}
    actual = run_dt(probe, tmp_path, model, folder, **request)
    # cuDNN convolves fp32 in TF32, which is as coarse as fp16.
    coarse = (device, model, dtype) == ("cuda", "vae", "fp32")
    assert_match(actual, expected, 2 * TOLERANCES["fp16" if coarse else dtype])


@pytest.mark.parametrize(("doubles", "singles"), [(4, 0), (2, 3)])
def test_controlnet_starts_as_from_transformer_does(probe, tiny_flux, tmp_path, doubles, singles):
    base = tiny_flux / "transformer"
    probe("start_controlnet", folder=base, num_layers=doubles, num_single_layers=singles, to=tmp_path)
    sizes = {name: TRANSFORMER[name] for name in ("attention_head_dim", "num_attention_heads")}
    expected = diffusers.FluxControlNetModel.from_transformer(
        load_reference("transformer", base), num_layers=doubles, num_single_layers=singles, **sizes
    )
    assert_match(load_reference("controlnet", tmp_path).state_dict(), expected.state_dict(), tolerance=0)


def test_controlnet_deeper_than_its_base_is_refused(probe, tiny_flux, tmp_path):
    with pytest.raises(InputError, match=r"no tensor \"transformer_blocks\.5"):
        probe("start_controlnet", folder=tiny_flux / "transformer", num_layers=6, to=tmp_path)


def test_controlnet_for_another_base_is_refused(probe, tiny_flux, tmp_path):
    folder = save_random("controlnet", tmp_path / "controlnet", joint_attention_dim=8)
    with pytest.raises(InputError, match='"joint_attention_dim" is 8 in the one and 24'):
        run_dt(probe, tmp_path, "controlnet", folder, base={"folder": tiny_flux / "transformer"})
