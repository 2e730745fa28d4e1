"""The UNet, its ControlNet, and what training adds to CLIP and the VAE compute what the libraries compute."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from diffusers import ControlNetModel, UNet2DConditionModel
from safetensors.torch import load_file
from support.files import edit_json
from support.parity import TOLERANCES, assert_match, load_reference, make_inputs, run_dt, run_reference
from support.probe import InputError, Probe
from support.tiny_flux import randomize

# A gradient has been through every layer twice, and some are sums that nearly cancel.
GRADIENTS = {"fp32": 5 * TOLERANCES["fp32"], "fp16": 6 * TOLERANCES["fp16"], "bf16": 6 * TOLERANCES["bf16"]}
UNET_LORA = {"r": 3, "lora_alpha": 5, "target_modules": ["to_k", "attn1.to_q", "to_out.0", "ff.net.2", "time_emb_proj"]}


def unet_inputs(folder, sides=(7, 10), batch=2):
    """Halving the default sides twice rounds one up at once, and the other later."""
    config = json.loads((folder / "config.json").read_text())
    pooled = (config.get("projection_class_embeddings_input_dim") or 1) - 6 * (
        config.get("addition_time_embed_dim") or 0
    )
    generator = torch.Generator().manual_seed(1)
    shapes = {
        "latents": (4, *sides),
        "direction": (4, *sides),
        "condition": (3, 8 * sides[0], 8 * sides[1]),
        "text": (77, config["cross_attention_dim"]),
        "pooled": (pooled,),
    }
    return {name: torch.randn((batch, *shape), generator=generator) for name, shape in shapes.items()} | {
        "timestep": torch.tensor([3.0, 981.0])[:batch],
        "time_ids": torch.tensor([[700.0, 1033, 5, 0, 56, 80], [64, 80, 0, 17, 56, 80]])[:batch],
    }


def plain_name(name):
    """As dt names it: without peft's name for the adapter."""
    return name.replace(".default", "").replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def trained(module, prefix=""):
    return {prefix + plain_name(name): value for name, value in module.named_parameters() if value.requires_grad}


def gradients(module, prefix=""):
    return {f"gradient.{name}": value.grad for name, value in trained(module, prefix).items() if value.grad is not None}


def add_lora(module, options, prefix=""):
    """Returns its random weights, as the probe's inputs."""
    peft.inject_adapter_in_model(peft.LoraConfig(**options), module)
    generator = torch.Generator().manual_seed(4)
    with torch.no_grad():
        for value in trained(module).values():
            noise = 0.1 * torch.randn(value.shape, generator=generator)
            value.copy_(noise if value.dim() == 2 else value + noise)
    module.train()
    torch.manual_seed(0)  # The probe seeds dropout so too.
    return {name: value.detach() for name, value in trained(module, "lora." + prefix).items()}


def run_unet(unet, inputs, controlnet=None):
    text = inputs["text"].clone().requires_grad_()
    arguments = {
        "sample": inputs["latents"].to(unet.dtype),
        "timestep": inputs["timestep"],
        "encoder_hidden_states": text.to(unet.dtype),
        "added_cond_kwargs": {"text_embeds": inputs["pooled"], "time_ids": inputs["time_ids"]},
        "return_dict": False,
    }
    if controlnet:
        condition = inputs["condition"].to(unet.dtype)
        down, mid = controlnet(**arguments, controlnet_cond=condition)
        arguments |= {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
    (prediction,) = unet(**arguments)
    (prediction * inputs["direction"]).sum().backward()
    return {"prediction": prediction, "gradient.text": text.grad} | gradients(controlnet or unet)


def save_random_controlnet(base, folder):
    unet = load_reference(UNet2DConditionModel, base)
    randomize(ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 8, 8, 12)), 2).save_pretrained(
        folder
    )
    return folder


@pytest.mark.parametrize(
    ("family", "dtype", "recompute"),
    [
        ("sd1", "fp32", False),
        ("sd2", "fp32", True),
        ("sdxl", "fp32", True),
        ("sd1", "fp16", True),
        ("sdxl", "bf16", False),
    ],
)
def test_unet_and_its_gradients(probe, tiny, tmp_path, family, dtype, recompute):
    folder = tiny(family) / "unet"
    inputs = unet_inputs(folder)
    expected = run_unet(load_reference(UNet2DConditionModel, folder, dtype), inputs)
    actual = run_dt(probe, tmp_path, "unet", folder, inputs, dtype=dtype, recompute=recompute)
    assert_match(actual, expected, GRADIENTS[dtype])


def test_a_deeper_unet(probe, tiny_sdxl, tmp_path):
    config = UNet2DConditionModel.load_config(tiny_sdxl / "unet") | {"layers_per_block": 2, "norm_eps": 0.01}
    unet = randomize(UNet2DConditionModel.from_config(config | {"block_out_channels": (8, 16, 24)}))
    unet.save_pretrained(tmp_path / "theirs")
    inputs = unet_inputs(tmp_path / "theirs", (8, 8))
    assert_match(
        run_dt(probe, tmp_path, "unet", tmp_path / "theirs", inputs), run_unet(unet, inputs), GRADIENTS["fp32"]
    )


@pytest.mark.parametrize(("family", "recompute"), [("sd1", True), ("sd2", False), ("sdxl", True)])
def test_controlnet_and_its_gradients(probe, tiny, tmp_path, family, recompute):
    base = tiny(family) / "unet"
    folder = save_random_controlnet(base, tmp_path / "controlnet")
    inputs = unet_inputs(base)
    unet, controlnet = load_reference(UNet2DConditionModel, base), load_reference(ControlNetModel, folder)
    request = {"recompute": recompute, "base": {"folder": base, "recompute": recompute}}
    actual = run_dt(probe, tmp_path, "unet", folder, inputs, **request)
    assert_match(actual, run_unet(unet, inputs, controlnet), GRADIENTS["fp32"])


def test_a_controlnet_for_another_family_is_refused(probe, tiny_sd1, tiny_sd2, tmp_path):
    folder = save_random_controlnet(tiny_sd1 / "unet", tmp_path / "controlnet")
    with pytest.raises(InputError, match='"cross_attention_dim" is 20 in the one and 24'):
        run_dt(probe, tmp_path, "unet", folder, unet_inputs(folder), base={"folder": tiny_sd2 / "unet"})


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_controlnet_starts_as_from_unet_does(probe, tiny, tmp_path, family):
    def start(seed):
        probe("start_unet_controlnet", folder=tiny(family) / "unet", seed=seed, to=tmp_path / str(seed))
        return load_reference(ControlNetModel, tmp_path / str(seed)).state_dict()

    ours, other = start(1), start(2)
    theirs = ControlNetModel.from_unet(load_reference(UNet2DConditionModel, tiny(family) / "unet")).state_dict()
    stem = {name for name in theirs if name.startswith("controlnet_cond_embedding") and "conv_out" not in name}
    assert {name for name in theirs if not torch.equal(ours[name], theirs[name])} == stem
    for name in stem:
        bound = theirs[name.replace("bias", "weight")].abs().max()
        assert 0.6 * bound < ours[name].abs().max() < 1.05 * bound
        assert not torch.equal(ours[name], other[name])


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ({}, "fp32"),
        ({}, "bf16"),  # The adapters stay in fp32.
        ({"use_dora": True}, "fp32"),
        ({"lora_dropout": 0.3, "target_modules": ["to_q", "to_out.0"]}, "fp32"),
        ({"lora_dropout": 0.3, "target_modules": ["to_q", "to_out.0"], "use_dora": True}, "fp32"),
    ],
    ids=str,
)
def test_unet_lora_matches_peft(probe, tiny_sdxl, tmp_path, changes, dtype):
    folder = tiny_sdxl / "unet"
    unet = load_reference(UNet2DConditionModel, folder)
    inputs = unet_inputs(folder) | add_lora(unet, UNET_LORA | changes)
    expected = run_unet(unet, inputs)
    actual = run_dt(probe, tmp_path, "unet", folder, inputs, lora=UNET_LORA | changes, dtype=dtype, recompute=True)
    assert_match({name: value.float() for name, value in actual.items()}, expected, GRADIENTS[dtype])


def test_lora_starts_as_peft_starts_it(probe, tiny_sd1, tmp_path):
    options = UNET_LORA | {"use_dora": True}

    def start(name, seed):
        probe("start_lora", folder=tiny_sd1 / "unet", lora=options, seed=seed, to=tmp_path / name)
        return load_file(tmp_path / name)

    ours, again, other = start("a", 1), start("b", 1), start("c", 2)
    unet = load_reference(UNet2DConditionModel, tiny_sd1 / "unet")
    theirs = trained(peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights="gaussian", **options), unet))
    downs = [name for name in theirs if "lora_A" in name]
    assert_match(ours, theirs | {name: again[name] for name in downs})
    deviations = [torch.cat([weights[name].flatten() for name in downs]).std().item() for weights in (ours, theirs)]
    assert deviations[0] == pytest.approx(deviations[1], rel=0.05)
    assert len({weights[name][0, 0].item() for name in downs for weights in (ours, other)}) == 2 * len(downs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["to_q", "o_k"]}, r'"o_k" names no layer.*to_k, to_out\.0'),
        ({"target_modules": ["proj_in"]}, "not a linear layer"),
    ],
)
def test_a_bad_lora_is_refused(probe, tiny_sd1, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        probe("start_lora", folder=tiny_sd1 / "unet", lora=UNET_LORA | changes, seed=0, to=tmp_path / "lora")


def run_clip(clip, inputs):
    output = clip(inputs["ids"], attention_mask=inputs.get("mask"), output_hidden_states=True)
    pooled = clip.text_model(inputs["ids"], attention_mask=inputs.get("mask")).pooler_output
    outputs = {
        "states": output.last_hidden_state,
        "pooled": pooled,
        "penultimate": output.hidden_states[-2],
        "projected": output.text_embeds,
    }
    sum(value.sin().sum() for value in outputs.values()).backward()
    return outputs | gradients(clip)


def assert_same_clip(actual, expected):
    """A key's bias shifts all scores alike, so its gradient is rounding error alone."""
    assert_match(
        *({name: value for name, value in both.items() if "k_proj.bias" not in name} for both in (actual, expected)),
        GRADIENTS["fp32"],
    )


@pytest.mark.parametrize("mode", ["whole", "masked", "lora"])
def test_clip_with_projection_and_its_gradients(probe, tiny_sdxl, tmp_path, mode):
    folder = tiny_sdxl / "text_encoder_2"
    clip = load_reference(transformers.CLIPTextModelWithProjection, folder)
    inputs, request = make_inputs("clip"), {"recompute": mode != "whole"}
    if mode == "masked":
        inputs["mask"] = (torch.arange(77) < torch.tensor([[10], [41]])).long()
    if mode == "lora":
        request["lora"] = {"r": 2, "lora_alpha": 2, "target_modules": ["q_proj", "out_proj", "text_projection"]}
        inputs |= add_lora(clip, request["lora"])
    assert_same_clip(run_dt(probe, tmp_path, "trained_clip", folder, inputs, **request), run_clip(clip, inputs))


@pytest.mark.parametrize("spare_rows", [0, 1, 5])
def test_added_tokens_train_alone_and_are_saved_in_one_table(probe, tiny_sdxl, tmp_path, spare_rows):
    folder = tiny_sdxl / "text_encoder_2"
    table = load_reference(transformers.CLIPTextModelWithProjection, folder).get_input_embeddings().weight.detach()
    first = len(table) - spare_rows
    saved = shutil.copytree(folder, tmp_path / "saved")
    edit_json(saved / "config.json", vocab_size=max(len(table), first + 2))
    probe("add_rows", folder=folder, first_id=first, initializers=[[7], [8, 9]], to=saved / "model.safetensors")
    clip = load_reference(transformers.CLIPTextModelWithProjection, tmp_path / "saved")
    rows = torch.stack([table[7], table[8:10].mean(0)])
    assert torch.equal(clip.get_input_embeddings().weight, torch.cat([table[:first], rows, table[first + 2 :]]))

    inputs = make_inputs("clip") | {"added.weight": rows}
    inputs["ids"][0, 2:6] = torch.tensor([first + 1, first, first + 1, len(table) - 1])
    clip.requires_grad_(False).get_input_embeddings().requires_grad_()
    expected = run_clip(clip, inputs)
    expected["gradient.weight"] = expected.pop("gradient.text_model.embeddings.token_embedding.weight")[first:][:2]
    assert_match(run_dt(probe, tmp_path, "trained_clip", folder, inputs, first_id=first, recompute=True), expected)


@pytest.mark.parametrize("tile", [32, 64, 70, 200])
def test_vae_tiles(probe, tiny_sd1, tmp_path, tile):
    vae = load_reference("vae", tiny_sd1 / "vae")
    vae.enable_tiling()
    vae.tile_sample_min_size, vae.tile_latent_min_size = tile // 32 * 32, tile // 32 * 4
    generator = torch.Generator().manual_seed(1)
    inputs = {
        "pixels": torch.rand((1, 3, 72, 112), generator=generator),
        "noise": torch.randn((1, 4, 9, 14), generator=generator),
    }
    actual = run_dt(probe, tmp_path, "vae", tiny_sd1 / "vae", inputs, tile=tile)
    assert_match(actual, run_reference("vae", vae, inputs))


def test_latent_statistics(probe, tiny_sdxl, tmp_path):
    folder = shutil.copytree(tiny_sdxl / "vae", tmp_path / "theirs")
    statistics = {"latents_mean": [-1.5, 0, 0.25, 2], "latents_std": [8, 0.5, 1, 3.5]}
    edit_json(folder / "config.json", **statistics)
    vae, inputs = load_reference("vae", folder), make_inputs("vae")
    mean, deviation = (torch.tensor(vae.config[name]).view(4, 1, 1) for name in statistics)
    posterior = vae.encode(inputs["pixels"]).latent_dist
    expected = {
        "moments": posterior.parameters,
        "latents": (posterior.mean + posterior.std * inputs["noise"] - mean) * vae.config.scaling_factor / deviation,
        "pixels": vae.decode(inputs["noise"] * deviation / vae.config.scaling_factor + mean).sample,
    }
    assert_match(run_dt(probe, tmp_path, "vae", folder, inputs), expected)


@pytest.mark.parametrize("mode", ["controlnet", "paged lora"])
def test_unet_on_an_accelerator(accelerator, tiny_sdxl, tmp_path, mode):
    device, probe = accelerator
    folder = base = tiny_sdxl / "unet"
    unet, inputs = load_reference(UNet2DConditionModel, base), unet_inputs(base)
    if mode == "controlnet":
        folder = save_random_controlnet(base, tmp_path / "controlnet")
        expected = run_unet(unet, inputs, load_reference(ControlNetModel, folder))
        request = {"base": {"folder": base}}
    else:
        request = {
            "lora": UNET_LORA | {"use_dora": True},
            "engine": {"zero_stage": "3", "offload_param_device": "cpu", "bucket_size": "16KiB"},
        }
        inputs |= add_lora(unet, request["lora"])
        expected = run_unet(unet, inputs)
    actual = run_dt(probe, tmp_path, "unet", folder, inputs, device=device, recompute=True, **request)
    # cuDNN convolves fp32 in TF32, which is as coarse as fp16.
    assert_match(actual, expected, GRADIENTS["fp16" if device == "cuda" else "fp32"])


@pytest.fixture(scope="module")
def hollow(programs, tmp_path_factory):
    """Runs a model on a simulated device that has shapes alone, and gives its peak in bytes."""
    process = Probe(programs / "models_probe")
    scratch = tmp_path_factory.mktemp("hollow")
    yield lambda *arguments, **request: run_dt(process, scratch, *arguments, device="sim", hollow=True, **request)
    process.close()


def test_every_operator_can_be_rehearsed(hollow, tiny_sdxl):
    unet, inputs = tiny_sdxl / "unet", unet_inputs(tiny_sdxl / "unet")
    lora = UNET_LORA | {"use_dora": True, "lora_dropout": 0.1}
    text = make_inputs("clip") | {"mask": torch.ones(2, 77), "added.weight": torch.zeros(2, 24)}
    steps = {"noise": torch.zeros(4, 2, 3), "alpha_bars": torch.ones(2)}
    assert all(
        [
            hollow("unet", unet, inputs, base={"folder": unet}),
            hollow("unet", unet, inputs, lora=lora, recompute=True),
            hollow("trained_clip", tiny_sdxl / "text_encoder_2", text, first_id=600),
            hollow("vae", tiny_sdxl / "vae", tile=32),
            hollow("sampler", tiny_sdxl / "scheduler", steps, steps=3, **{"class": "DDPMScheduler"}),
        ]
    )


@pytest.mark.parametrize(("model", "side", "mebibytes"), [("sd15", 64, 400), ("sdxl", 128, 1000)])
def test_recomputation_bounds_the_activations_at_the_published_sizes(hollow, probe, published, model, side, mebibytes):
    folder = published / model / "unet"
    weights = 2 * sum(torch.Size(shape).numel() for shape in probe("shapes", model="unet", folder=folder).values())
    request = {
        "dtype": "bf16",
        "lora": {"r": 4, "lora_alpha": 4, "target_modules": ["to_q", "to_k", "to_v", "to_out.0"]},
    }
    inputs = unet_inputs(folder, (side, side), batch=1)
    peaks = [(hollow("unet", folder, inputs, recompute=again, **request) - weights) >> 20 for again in (True, False)]
    print(f"{model}: {peaks[0]} MiB with recomputation, {peaks[1]} MiB without")
    assert peaks[0] < mebibytes < peaks[1]
