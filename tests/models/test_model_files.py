"""Model folders are read in the forms that users have, written as the libraries read them, or clearly refused."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.parity import CLASSES, COMPONENTS, assert_match, load_reference, run_dt, run_reference
from support.probe import InputError
from support.tiny_flux import randomize


@pytest.fixture
def copy_of(tiny_flux, tmp_path):
    return lambda model: shutil.copytree(tiny_flux / COMPONENTS[model], tmp_path / model)


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in remove}))


def edit_weights(folder, edit):
    (file,) = folder.glob("*.safetensors")
    save_file(edit({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


def assert_computes_as_original(probe, tiny_flux, model, folder, **request):
    expected = run_reference(model, load_reference(model, tiny_flux / COMPONENTS[model]))
    assert_match(run_dt(probe, folder.parent, model, folder, **request), expected)


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
@pytest.mark.parametrize("model", ["vae", "t5"])
def test_reads_shards_and_variants(probe, tiny_flux, tmp_path, model, shard_size, variant):
    module = load_reference(model, tiny_flux / COMPONENTS[model])
    folder = tmp_path / model
    if variant:  # Other weights under the plain name must not be taken.
        randomize(load_reference(model, tiny_flux / COMPONENTS[model]), seed=5).save_pretrained(folder)
    module.save_pretrained(folder, max_shard_size=shard_size, variant=variant)
    assert any(folder.glob("*.index.*")) == (shard_size == "20KB")
    assert_computes_as_original(probe, tiny_flux, model, folder, variant=variant or "")


def test_a_component_without_the_variant_is_read_from_its_plain_files(probe, tiny_flux, copy_of):
    assert_computes_as_original(probe, tiny_flux, "clip", copy_of("clip"), variant="fp16")


def older_vae_name(name):
    for now, then in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        name = name.replace(now, then)
    return name


@pytest.mark.parametrize(
    ("model", "rename"),
    [
        ("clip", lambda name: name.removeprefix("text_model.")),
        ("clip", lambda name: "text_model." + name.removeprefix("text_model.")),
        ("t5", lambda name: name.replace("encoder.embed_tokens", "shared")),
        ("t5", lambda name: name.replace("shared", "encoder.embed_tokens")),
        ("vae", older_vae_name),
    ],
)
def test_reads_other_key_names(probe, tiny_flux, copy_of, model, rename):
    folder = copy_of(model)
    unused = {"text_model.embeddings.position_ids": torch.arange(77)}
    edit_weights(folder, lambda weights: {rename(name): tensor for name, tensor in weights.items()} | unused)
    assert_computes_as_original(probe, tiny_flux, model, folder)


@pytest.mark.parametrize("remove", [["feed_forward_proj"], ["dense_act_fn", "is_gated_act"]])
def test_reads_either_way_of_naming_the_t5_activation(probe, tiny_flux, copy_of, remove):
    folder = copy_of("t5")
    edit_config(folder, remove)
    assert_computes_as_original(probe, tiny_flux, "t5", folder)


def test_reads_a_config_saved_on_windows(probe, tiny_flux, copy_of):
    folder = copy_of("vae")
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_computes_as_original(probe, tiny_flux, "vae", folder)


@pytest.mark.parametrize("model", CLASSES)
def test_absent_fields_have_the_classes_defaults(probe, tmp_path, model):
    (tmp_path / "config.json").write_text("{}")
    with torch.device("meta"):
        module = CLASSES[model](CLASSES[model].config_class()) if model in ("clip", "t5") else CLASSES[model]()
    expected = {name.removeprefix("text_model."): list(value.shape) for name, value in module.named_parameters()}
    actual = probe("shapes", model=model, folder=tmp_path)
    assert {name.removeprefix("text_model."): shape for name, shape in actual.items()} == expected


@pytest.mark.parametrize("variant", ["", "bf16"])
def test_diffusers_loads_what_is_saved(probe, tiny_flux, tmp_path, variant):
    source = tiny_flux / "transformer"
    probe("save", model="transformer", folder=source, to=tmp_path, variant=variant)
    saved = load_reference("transformer", tmp_path, variant=variant or None)
    assert_match(
        run_reference("transformer", saved), run_reference("transformer", load_reference("transformer", source))
    )


@pytest.mark.parametrize(
    ("model", "field", "value"),
    [
        ("transformer", "_class_name", "SD3Transformer2DModel"),
        ("transformer", "patch_size", 2),
        ("transformer", "axes_dims_rope", [4, 4, 4]),
        ("transformer", "axes_dims_rope", [3, 5, 8]),
        ("transformer", "num_layers", -1),
        ("transformer", "num_layers", 10**12),
        ("transformer", "num_attention_heads", "2"),
        ("transformer", "guidance_embeds", 1),
        ("transformer", "quantization_config", {"quant_method": "bitsandbytes"}),
        ("controlnet", "num_mode", 10),
        ("controlnet", "conditioning_embedding_channels", 16),
        ("vae", "_class_name", "AutoencoderTiny"),
        ("vae", "act_fn", "relu"),
        ("vae", "down_block_types", ["AttnDownEncoderBlock2D"] * 4),
        ("vae", "up_block_types", ["UpDecoderBlock2D"] * 3),
        ("vae", "block_out_channels", [8, 8, 16, 18]),
        ("vae", "latents_mean", [0.5] * 4),
        ("vae", "scaling_factor", 0),
        ("unet", "_class_name", "UNet2DModel"),
        ("unet", "down_block_types", ["SimpleCrossAttnDownBlock2D"] * 4),
        ("unet", "up_block_types", ["UpBlock2D"] * 3),
        ("unet", "attention_head_dim", 7),
        ("unet", "attention_head_dim", [8, 8]),
        ("unet", "transformer_layers_per_block", [1, [2, 2], 4, 4]),
        ("unet", "transformer_layers_per_block", []),
        ("unet", "only_cross_attention", [False, True, False, False]),
        ("unet", "addition_embed_type", "text"),
        ("unet", "class_embed_type", "projection"),
        ("unet", "time_cond_proj_dim", 256),
        ("unet", "dropout", 0.1),
        ("unet_controlnet", "global_pool_conditions", True),
        ("unet_controlnet", "conditioning_embedding_out_channels", []),
        ("clip", "architectures", ["CLIPVisionModel"]),
        ("clip", "hidden_act", "mish"),
        ("clip", "hidden_size", 21),
        ("t5", "model_type", "umt5"),
        ("t5", "dense_act_fn", "mish"),
        ("t5", "relative_attention_num_buckets", 2),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_file_and_field(probe, tmp_path, model, field, value):
    (tmp_path / "config.json").write_text(json.dumps({field: value}))
    with pytest.raises(InputError, match=f'{tmp_path}/config.json: "{field}"'):
        probe("shapes", model=model, folder=tmp_path)


def rename_weights(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def quantise(weights):
    return weights | {"shared.weight": weights["shared.weight"].to(torch.int8)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "cannot read .*config.json"),
        (lambda folder: (folder / "config.json").write_text('{"d_model": 2'), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").write_text("[]"), "config.json does not hold a JSON object"),
        (rename_weights("notes.txt"), "has no model.safetensors"),
        (rename_weights("pytorch_model.bin"), r"only pickled weights \(pytorch_model.bin\)"),
        (rename_weights("model.bf16-00001-of-00002.safetensors"), "in shards with an index"),
        (lambda folder: edit_config(folder, num_layers=3), 'lack "encoder.block.2'),
        (lambda folder: edit_config(folder, d_ff=8), r"model.safetensors.*wi_0.weight.*\[40, 24\].*\[8, 24\]"),
        (lambda folder: edit_weights(folder, quantise), '"shared.weight" is quantised'),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(probe, tmp_path, copy_of, damage, message):
    folder = copy_of("t5")
    damage(folder)
    with pytest.raises(InputError, match=message):
        run_dt(probe, tmp_path, "t5", folder)


@pytest.mark.parametrize("model", ["transformer", "t5"])
def test_published_indexes_list_exactly_the_parameters(probe, published, model):
    folder = published / "flux1-dev" / COMPONENTS[model]
    (file,) = folder.glob("*.safetensors.index.json")
    index = json.loads(file.read_text())
    shapes = probe("shapes", model=model, folder=folder)
    assert shapes.keys() == index["weight_map"].keys()
    assert sum(map(math.prod, shapes.values())) * torch.bfloat16.itemsize == index["metadata"]["total_size"]


@pytest.mark.parametrize(
    ("model", "folder", "depth", "millions"),
    [
        ("transformer", "flux1-dev/transformer", {}, 11_901),
        ("controlnet_of_base", "flux1-dev/transformer", {"num_layers": 4, "num_single_layers": 0}, 1_442),
        ("controlnet_of_base", "flux1-dev/transformer", {"num_layers": 4, "num_single_layers": 4}, 2_046),
        ("t5", "flux1-dev/text_encoder_2", {}, 4_762),
        ("clip", "flux1-dev/text_encoder", {}, 123),
        ("clip", "sd15/text_encoder", {}, 123),
        ("vae", "flux1-dev/vae", {}, 84),
        ("vae", "sd15/vae", {}, 84),
        ("vae", "sd21/vae", {}, 84),
        ("vae", "sdxl/vae", {}, 84),
        ("clip", "sd21/text_encoder", {}, 340),
        ("clip", "sdxl/text_encoder_2", {}, 695),
        ("unet", "sd15/unet", {}, 860),
        ("unet", "sd21/unet", {}, 866),
        ("unet", "sdxl/unet", {}, 2_567),
        ("controlnet_of_unet", "sd15/unet", {}, 361),
        ("controlnet_of_unet", "sdxl/unet", {}, 1_251),
    ],
)
def test_published_configs_give_the_published_sizes(probe, published, model, folder, depth, millions):
    shapes = probe("shapes", model=model, folder=published / folder, **depth)
    assert round(sum(map(math.prod, shapes.values())) / 1e6) == millions
