"""Each family and mode trains as diffusers does, and diffusers opens the result and draws the same image."""

import io

import diffusers
import numpy as np
import peft
import pytest
import torch
from launching import launch
from PIL import Image
from reference_captions import encode_caption
from reference_families import (
    CLASS_IMAGES,
    ControlNetReference,
    DreamBoothReference,
    GrownTable,
    clips,
    is_flux,
    is_sdxl,
    open_pipeline,
)
from reference_trainer import derive
from rows import write_rows
from safetensors.torch import load_file
from support.images import random_image
from support.tiny_flux import TRANSFORMER
from torch.nn.functional import pad

SIDE, STEPS, SAMPLING_STEPS = 64, 3, 4
COMMON = {
    "resolution": SIDE,
    "train_batch_size": 2,
    "max_train_steps": STEPS,
    "seed": 11,
    "learning_rate": 0.02,
    # Far above most gradients, so that a weight's change follows its gradient's size, and not only its sign.
    "adam_epsilon": 0.01,
    "max_grad_norm": 0.5,
    "validation_prompt": "a red <toy>, it's!",
    "num_validation_images": 1,
    "validation_inference_steps": SAMPLING_STEPS,
}
# The same global batch, in other ways.
TWO_RANKS = {"ranks": 2, "train_batch_size": 1}
ACCUMULATED = {"train_batch_size": 1, "gradient_accumulation_steps": 2}
PAGED = {
    "device": "sim",
    "gradient_checkpointing": True,
    "offload_param_device": "cpu",
    "offload_optimizer_device": "cpu",
}

PRIOR = {
    "with_prior_preservation": True,
    "class_prompt": "the lazy dog",
    "num_class_images": 3,
    "prior_loss_weight": 0.7,
}
TEXT = {"train_text_encoder": True, "text_encoder_lr": 0.05}
TOKENS = {"placeholder_token": ["<toy>", "<other>"], "initializer_token": ["circle", "zebra"], "embedding_lr": 0.1}
BUCKETS = {"enable_bucket": True, "bucket_reso_steps": 16}
BUCKET = (80, 48)
FLUX = {"max_sequence_length": 24}


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    """Three wide images with alpha and captions, and a mask for each in masks/."""
    folder = tmp_path_factory.mktemp("subject")
    (folder / "images").mkdir()
    (folder / "masks").mkdir()
    for i, size in enumerate([(100, 60), (83, 50), (121, 70)]):
        image = random_image(*size, seed=i)
        image.putalpha(Image.radial_gradient("L").resize(size))
        image.save(folder / "images" / f"{i}.png")
        (folder / "images" / f"{i}.txt").write_text(["<toy> square!", "old <other> lace", "the <toy> and a fox"][i])
        random_image(3, 2, seed=i).convert("L").resize(size).save(folder / "masks" / f"{i}.png")
    return folder


def run_dt(programs, output, script, flags, layout):
    changes = {name: value for name, value in layout.items() if name != "ranks"}
    return launch(programs / "dt_launch", output, flags | changes, layout.get("ranks", 1), trainer=script)


def effective_weights(pipeline):
    """By part and name, with any LoRA merged into its layer, and any added rows into their table."""
    weights = {}
    for part, model in pipeline.components.items():
        if not isinstance(model, torch.nn.Module):
            continue
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.merge()
        own = {
            name.replace(".base_layer", ""): value for name, value in model.named_parameters() if "lora_" not in name
        }
        for name, table in model.named_modules():
            if isinstance(table, GrownTable):
                del own[f"{name}.known.weight"], own[f"{name}.rows"]
                own[f"{name}.weight"] = table.weight
        weights |= {f"{part}.{name}": value.detach().clone() for name, value in own.items()}
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.unmerge()
    return weights


def assert_same_change(actual, expected, start):
    """Tensor by tensor, to 0.2% of how far training moved it, beyond what fp32 rounds away."""
    assert actual.keys() == expected.keys()
    wrong = {}
    for name, value in expected.items():
        error, moved = (actual[name] - value).norm(), (value - start[name]).norm()
        if not error <= 2e-3 * moved + 1e-6 * value.norm() + 1e-7:
            wrong[name] = (error.item(), moved.item())
    assert not wrong, f"{len(wrong)} of {len(expected)} differ"


def assert_trains_alike(run, reference, result):
    """Returns the reference's weights after and before training."""
    start = effective_weights(reference.pipeline)
    for name, expected in reference.train().items():
        assert run.metric(name) == pytest.approx(expected, rel=2e-4), name
    end = effective_weights(reference.pipeline)
    moved = {name.split(".")[0] for name in end if (end[name] - start[name]).norm() > 1e-4 * end[name].norm()}
    assert len(moved) == 1 + len(clips(result)) * bool(
        reference.flags.keys() & {"train_text_encoder", "placeholder_token"}
    ), "a part's change is too small to compare"
    assert_same_change(effective_weights(result), end, start)
    return end, start


def draw(pipeline, prompt, seed, **more):
    more |= FLUX if is_flux(pipeline) else {}
    generator = torch.Generator("cpu").manual_seed(seed)
    return pipeline(
        prompt, height=SIDE, width=SIDE, num_inference_steps=SAMPLING_STEPS, generator=generator, **more
    ).images[0]


def assert_draws_alike(run, pipeline, sampler, prompt=COMMON["validation_prompt"], **more):
    if not is_flux(pipeline):
        pipeline.scheduler = getattr(diffusers, sampler).from_config(pipeline.scheduler.config)
    expected = np.asarray(draw(pipeline, prompt, COMMON["seed"], **more))
    assert expected.std() > 10, "the image shows nothing"
    assert np.abs(run.image(STEPS, "0-0") - expected).max() <= 2


@pytest.mark.parametrize(
    ("family", "script", "changes", "layout"),
    [
        ("sd1", "train_controlnet.py", {"proportion_empty_prompts": 0.4}, {}),
        ("sd2", "train_controlnet.py", {"snr_gamma": 1.0}, TWO_RANKS),
        (
            "sdxl",
            "train_controlnet_sdxl.py",
            {"crops_coords_top_left_h": 3, "crops_coords_top_left_w": 9, "noise_offset": 0.3},
            PAGED,
        ),
    ],
    ids=["sd1", "sd2", "sdxl"],
)
def test_controlnet(programs, tiny, data, tmp_path, family, script, changes, layout):
    random_image(SIDE, SIDE, seed=5).save(tmp_path / "edges.png")
    flags = COMMON | changes
    flags |= {
        "pretrained_model_name_or_path": tiny(family),
        "jsonl_for_train": data / "metadata.jsonl",
        "validation_image": tmp_path / "edges.png",
    }
    run = run_dt(programs, tmp_path / "run", script, flags, layout)
    controlnet, report = diffusers.ControlNetModel.from_pretrained(run.output, output_loading_info=True)
    assert not any(report.values())
    result = open_pipeline(tiny(family), flags, controlnet=controlnet)
    assert_trains_alike(run, ControlNetReference(script, flags), result)
    assert_draws_alike(run, result, "UniPCMultistepScheduler", image=Image.open(tmp_path / "edges.png"))


def run_dreambooth(programs, base, subject, tmp_path, script, changes, layout):
    flags = COMMON | {"pretrained_model_name_or_path": base, "instance_data_dir": subject / "images"} | changes
    if not flags.get("external_captions"):
        flags["instance_prompt"] = "the photo of <toy>!"
    if flags.get("masked_loss"):
        flags["conditioning_data_dir"] = subject / "masks"
    if flags.get("with_prior_preservation"):
        flags["class_data_dir"] = tmp_path / "class"
        flags["class_data_dir"].mkdir()
        random_image(50, 77, seed=9).save(flags["class_data_dir"] / "tall.png")
    run = run_dt(programs, tmp_path / "run", script, flags, layout)
    if flags.get("with_prior_preservation"):
        assert_class_images_are_the_pipelines(flags)
    return run, DreamBoothReference(script, flags, BUCKET if flags.get("enable_bucket") else None)


def assert_class_images_are_the_pipelines(flags):
    files = sorted(flags["class_data_dir"].glob("*.jpg"))
    assert len(files) == flags["num_class_images"] - 1
    pipeline, expected = open_pipeline(flags["pretrained_model_name_or_path"], flags), io.BytesIO()
    actual = Image.open(files[1])
    image = draw(pipeline, flags["class_prompt"], derive(flags["seed"], CLASS_IMAGES, 1))
    image.save(expected, "JPEG", qtables=actual.quantization)
    # A pixel that rounds the other way can change a whole block of a JPEG.
    assert np.abs(np.asarray(actual).astype(int) - np.asarray(Image.open(expected))).mean() < 1


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        (
            "sd1",
            PRIOR
            | {"train_text_encoder": True, "stop_text_encoder_training": 2, "offset_noise": True, "snr_gamma": 0.5},
            {},
        ),
        (
            "sd2",
            TOKENS
            | {"snr_gamma": 1.0, "masked_loss": True, "center_crop": True, "validation_scheduler": "DDPMScheduler"}
            | {"text_encoder_use_attention_mask": True, "tokenizer_max_length": 30, "external_captions": True},
            ACCUMULATED,
        ),
        ("sdxl", PRIOR | TEXT | TOKENS | {"random_flip": True}, TWO_RANKS),
        ("flux", FLUX | PRIOR | TEXT | {"weighting_scheme": "cosmap", "guidance_scale": 1.5, "repeats": 2}, PAGED),
    ],
    ids=["sd1", "sd2", "sdxl", "flux"],
)
def test_dreambooth(programs, tiny, subject, tmp_path, family, changes, layout):
    run, reference = run_dreambooth(programs, tiny(family), subject, tmp_path, "train_dreambooth.py", changes, layout)
    result = open_pipeline(run.output, reference.flags)
    assert_trains_alike(run, reference, result)
    assert_draws_alike(run, result, changes.get("validation_scheduler", "DPMSolverMultistepScheduler"))


def open_lora(folder, lora, flags):
    """`lora` is the folder, or its tensors."""
    pipeline = open_pipeline(flags["pretrained_model_name_or_path"], flags)
    for number in range(len(flags.get("placeholder_token", []))):
        for (clip, tokenizer), end in zip(clips(pipeline), ["", "_2"] if is_sdxl(pipeline) else [""], strict=True):
            file = folder / f"learned_embeds{end}{f'-{number}' if number else ''}.safetensors"
            pipeline.load_textual_inversion(str(file), text_encoder=clip, tokenizer=tokenizer)
    pipeline.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors")
    return pipeline


# Prodigy starts from steps of 1e-6 times the rate, and three of those would be too small to compare.
PRODIGY = {"optimizer": "prodigy", "learning_rate": 2e4, "prodigy_beta3": 0.9, "prodigy_use_bias_correction": "False"}


@pytest.mark.parametrize(
    ("changes", "layout"),
    [
        ({"use_adafactor": True}, TWO_RANKS | {"device": "sim", "offload_optimizer_device": "none"}),
        (PRODIGY | TEXT | TOKENS, PAGED),
    ],
    ids=["adafactor", "prodigy"],
)
def test_other_optimizers(programs, tiny, subject, tmp_path, changes, layout):
    changes = changes | {"validation_prompt": None}
    script = "train_dreambooth_lora.py"
    run, reference = run_dreambooth(programs, tiny("sd1"), subject, tmp_path, script, changes, layout)
    assert "rehearsal" not in run.stdout + run.stderr
    assert_trains_alike(run, reference, open_lora(run.output, run.output, reference.flags))


def convert_small_flux_lora(tensors):
    """diffusers splits a single block's joined layer at the published widths, so each part is padded to its own."""
    width = TRANSFORMER["num_attention_heads"] * TRANSFORMER["attention_head_dim"]
    shares = {"to_q": 1, "to_k": 1, "to_v": 1, "proj_mlp": 4}
    for key in [key for key in tensors if key.endswith("linear1.lora_up.weight")]:
        parts = tensors[key].split([width * share for share in shares.values()])
        tensors[key] = torch.cat([pad(part, (0, 0, 0, len(part) * 3072 // width - len(part))) for part in parts])
    tensors = diffusers.FluxPipeline.lora_state_dict(tensors)
    for key in [key for key in tensors if "single_" in key and "lora_B" in key]:
        tensors[key] = tensors[key][: width * shares[key.split(".")[-3]]]
    return tensors


def weights_from_kohya(folder, flags, family):
    tensors = load_file(folder / "pytorch_lora_weights_kohya.safetensors")
    lengths = {key: tensors.pop(key) for key in list(tensors) if key.endswith(".dora_scale")}
    weights = effective_weights(
        open_lora(folder, convert_small_flux_lora(tensors) if family == "flux" else tensors, flags)
    )
    # diffusers does not read DoRA's row lengths from this format.
    for name, weight in weights.items():
        layer = name.replace("text_encoder.", "te.text_model.").removesuffix(".weight").replace(".", "_")
        if (length := lengths.pop(f"lora_{layer}.dora_scale", None)) is not None:
            weight.mul_(length / weight.norm(dim=1, keepdim=True))
    assert not lengths
    return weights


@pytest.mark.parametrize(
    ("family", "script", "changes", "layout"),
    [
        (
            "sd1",
            "train_dreambooth_lora.py",
            TEXT | TOKENS | {"rank": 3, "lora_alpha": 5, "alpha_mask": True},
            TWO_RANKS,
        ),
        (
            "sd2",
            "train_dreambooth_lora.py",
            PRIOR | TEXT | {"use_dora": True, "lora_layers": "to_v,to_out.0,proj_out"},
            {},
        ),
        (
            "sdxl",
            "train_dreambooth_lora_sdxl.py",
            PRIOR
            | TEXT
            | TOKENS
            | BUCKETS
            | {"snr_gamma": 0.5, "masked_loss": True, "center_crop": True, "random_flip": True},
            PAGED,
        ),
        (
            "flux",
            "train_dreambooth_lora_flux.py",
            FLUX
            | TEXT
            | BUCKETS
            | {"rank": 2, "masked_loss": True, "noise_offset": 0.2, "weighting_scheme": "sigma_sqrt"},
            ACCUMULATED,
        ),
        ("flux", "train_dreambooth_lora_flux.py", FLUX | PRIOR | {"rank": 2}, {}),
        ("flux", "train_dreambooth_lora_flux.py", FLUX | {"rank": 2, "lora_layers": "to_q,norm1.linear"}, {}),
    ],
    ids=["sd1", "sd2", "sdxl", "flux", "flux with precomputed modulation", "flux with a learning modulation"],
)
def test_dreambooth_lora(programs, tiny, subject, tmp_path, family, script, changes, layout):
    changes = changes | {"output_kohya_format": True}
    run, reference = run_dreambooth(programs, tiny(family), subject, tmp_path, script, changes, layout)
    result = open_lora(run.output, run.output, reference.flags)
    end, start = assert_trains_alike(run, reference, result)
    assert_draws_alike(run, result, "DPMSolverMultistepScheduler")
    assert_same_change(weights_from_kohya(run.output, reference.flags, family), end, start)


@pytest.mark.parametrize(
    ("family", "script", "precision", "tolerance"),
    [("sd1", "train_dreambooth.py", "bf16", 0.1), ("sdxl", "train_dreambooth_lora_sdxl.py", "fp16", 0.02)],
)
def test_sixteen_bits_stay_near_diffusers_in_fp32(
    programs, tiny, subject, tmp_path, family, script, precision, tolerance
):
    """The tolerances are some 25 and 40 roundings of the type."""
    changes = TEXT | TOKENS | {"mixed_precision": precision, "max_train_steps": 2}
    run, reference = run_dreambooth(programs, tiny(family), subject, tmp_path, script, changes, PAGED)
    for name, expected in reference.train().items():
        assert run.metric(name) == pytest.approx(expected, rel=tolerance), name


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """Four wide images, as a folder and as a table of pairs. Two have over 75 tokens of tags, with the subject last."""
    folder = tmp_path_factory.mktemp("tagged")
    rows = []
    for i, count in enumerate([2, 40, 9, 64]):
        random_image(100 + i, 60, seed=i).save(folder / f"{i}.png")
        caption = ", ".join(["a fox", *(str(tag % 10) for tag in range(i, i + count)), "the lazy dog"])
        (folder / f"{i}.txt").write_text(caption)
        rows.append({"image": f"{i}.png", "conditioning_image": f"{(i + 1) % 4}.png", "text": caption})
    write_rows(folder / "rows.jsonl", rows)
    return folder


SHUFFLED = {"shuffle_caption": True, "keep_tokens": 1, "caption_dropout_rate": 0.3}
HELD_OUT = {"validation_split": 0.25, "validate_every_n_steps": 1}
NEGATIVE = {"validation_negative_prompt": "old lace"}


@pytest.mark.parametrize(
    ("family", "script", "changes", "layout"),
    [
        (
            "sd1",
            "train_dreambooth_lora.py",
            SHUFFLED | HELD_OUT | NEGATIVE | {"clip_skip": 2, "random_flip": True},
            TWO_RANKS,
        ),
        (
            "sd2",
            "train_dreambooth_lora.py",
            TEXT | {"tokenizer_max_length": 152, "text_encoder_use_attention_mask": True, "caption_dropout_rate": 0.3},
            {},
        ),
        (
            "sdxl",
            "train_controlnet_sdxl.py",
            SHUFFLED | HELD_OUT | NEGATIVE | BUCKETS | {"tokenizer_max_length": 227},
            PAGED,
        ),
        ("flux", "train_dreambooth_lora_flux.py", FLUX | SHUFFLED | HELD_OUT, ACCUMULATED),
    ],
    ids=["sd1", "sd2", "sdxl", "flux"],
)
def test_kohyas_captions_and_held_out_loss(programs, tiny, tagged, tmp_path, family, script, changes, layout):
    flags, more = COMMON | changes | {"pretrained_model_name_or_path": tiny(family)}, {}
    if family == "sdxl":
        more["image"] = random_image(SIDE, SIDE, seed=5)
        more["image"].save(tmp_path / "edges.png")
        flags |= {"jsonl_for_train": tagged / "rows.jsonl", "validation_image": tmp_path / "edges.png"}
    else:
        flags |= {"instance_data_dir": tagged, "external_captions": True}
    flags |= {} if NEGATIVE.keys() <= flags.keys() else {"validation_prompt": None}
    run = run_dt(programs, tmp_path / "run", script, flags, layout)
    if family == "sdxl":
        reference = ControlNetReference(script, flags, BUCKET)
        result = open_pipeline(tiny(family), flags, controlnet=diffusers.ControlNetModel.from_pretrained(run.output))
    else:
        reference = DreamBoothReference(script, flags)
        result = open_lora(run.output, run.output, reference.flags)
    assert_trains_alike(run, reference, result)
    assert ("captions are cut" in run.stdout) == ("tokenizer_max_length" not in flags)
    if flags["validation_prompt"]:
        for prefix, prompt in [("", flags["validation_prompt"]), ("negative_", flags["validation_negative_prompt"])]:
            more[f"{prefix}prompt_embeds"], pooled = encode_caption(clips(result), prompt, flags)
            more |= {} if pooled is None else {f"{prefix}pooled_prompt_embeds": pooled}
        sampler = "UniPCMultistepScheduler" if family == "sdxl" else "DPMSolverMultistepScheduler"
        assert_draws_alike(run, result, sampler, prompt=None, **more)
