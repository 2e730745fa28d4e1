"""Model and LoRA files as other programs write them: each gives what its plain twin does."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.files import write_files
from support.hub_cache import lay_out
from support.loras import changes_in
from support.probe import InputError
from test_results import assert_equal, published_in_small, tensors

V_YAML = 'model:\n  params:\n    parameterization: "v"\n'
SGM_YAML = "model: {params: {denoiser_config: {params: {scaling_config: {target: sgm.denoiser_scaling.%s}}}}}"
V_TENSOR = {"v_pred": torch.empty(0)}


@pytest.fixture
def marked(formats, tiny_sdxl, tmp_path):
    """Opens a single file of SDXL that has these marks."""
    file = tmp_path / "my.model.safetensors"
    formats("open", model=tiny_sdxl, to_file=file)
    state = {key: value.clone() for key, value in load_file(file).items()}

    def open_with(header=None, extra=None, yaml=None, **request):
        save_file(state | (extra or {}), file, header)
        write_files(tmp_path, {"my.model.yaml": yaml} if yaml else {})
        return formats("open", model=file, config=tiny_sdxl, **request)

    return open_with


@pytest.mark.parametrize(
    ("marks", "kind", "source"),
    [
        ({"extra": V_TENSOR}, "v_prediction", "the tensor v_pred"),
        ({"header": {"modelspec.predict_key": "v"}}, "v_prediction", "modelspec.predict_key in the header"),
        ({"header": {"modelspec.prediction_type": "V-Prediction"}}, "v_prediction", "modelspec.prediction_type"),
        ({"header": {"ss_v_parameterization": "True"}}, "v_prediction", "ss_v_parameterization"),
        ({"yaml": V_YAML}, "v_prediction", "my.model.yaml"),
        ({"yaml": V_YAML.replace("\n", "\r\n").encode("utf-16")}, "v_prediction", "my.model.yaml"),
        ({"yaml": SGM_YAML % "VScaling"}, "v_prediction", "my.model.yaml"),
        ({"yaml": SGM_YAML % "EpsScaling"}, "epsilon", "my.model.yaml"),
        ({"yaml": "model: {params: {timesteps: 1000}}"}, "epsilon", "which has no parameterization"),
        ({}, "epsilon", "scheduler_config.json"),
    ],
)
def test_any_mark_says_what_is_predicted(marked, marks, kind, source):
    opened = marked(**marks)
    assert opened["scheduler"]["prediction_type"] == kind
    line, _, overridden = opened["prediction"].partition(" That overrides: ")
    assert line.startswith(f"Prediction type: {kind}, from ")
    assert source in line
    assert overridden.endswith("scheduler_config.json says epsilon.") == (kind != "epsilon")


@pytest.mark.parametrize(
    ("marks", "complaint"),
    [
        ({"header": {"modelspec.predict_key": "epsilon"}, "extra": V_TENSOR}, "says epsilon; the tensor v_pred"),
        ({"header": {"modelspec.prediction_type": "epsilon"}, "yaml": V_YAML}, "yaml says v_prediction"),
        ({"yaml": V_YAML.replace('"v"', "x0")}, "says x0"),
        ({"yaml": "model: [\n"}, "says nothing readable"),
        ({"yaml": "\n"}, "says nothing, since it is empty"),
    ],
)
def test_only_the_flag_settles_doubtful_marks(marked, marks, complaint):
    with pytest.raises(InputError, match=f"{complaint}.*--prediction_type"):
        marked(**marks)
    opened = marked(**marks, prediction_type="epsilon")
    assert opened["scheduler"]["prediction_type"] == "epsilon"
    assert "from --prediction_type. That overrides: " in opened["prediction"]


def negated(folder, start=""):
    return {start + key: -value for key, value in tensors(folder).items()}


def test_a_files_own_encoders_are_used_and_a_borrowed_one_is_named(formats, tiny_sdxl, tmp_path):
    file, start = tmp_path / "model.safetensors", "conditioner.embedders.0.transformer."
    formats("open", model=tiny_sdxl, to_file=file)
    rest = {key: value.clone() for key, value in load_file(file).items() if not key.startswith(start)}

    def open_with(state):
        save_file(rest | state, file)
        return " ".join(formats("open", model=file, config=tiny_sdxl, to_folder=tmp_path / "back")["notes"])

    assert "has no text_encoder" not in open_with(negated(tiny_sdxl / "text_encoder", start))
    assert_equal(tensors(tmp_path / "back/text_encoder"), negated(tiny_sdxl / "text_encoder"))
    assert f"has no text_encoder: taken from {tiny_sdxl}." in open_with({})
    with pytest.raises(InputError, match=r"keys that dt does not know.*--clip_l"):
        open_with(negated(tiny_sdxl / "text_encoder", start + "wrapped."))


def test_lone_files_stand_for_parts(formats, tiny_flux, tiny_sdxl, tmp_path):
    formats("open", model=tiny_flux, to_file=tmp_path / "flux.safetensors")
    for model, folder, parts in (
        (tmp_path / "flux.safetensors", tiny_flux, {"clip_l": "text_encoder", "t5xxl": "text_encoder_2", "ae": "vae"}),
        (tiny_sdxl, tiny_sdxl, {"clip_g": "text_encoder_2"}),
    ):
        files = {flag: tmp_path / f"{flag}.safetensors" for flag in parts}
        for flag, part in parts.items():
            save_file(negated(folder / part), files[flag])
        formats("open", model=model, config=folder, to_folder=tmp_path / folder.name, **files)
        for part in parts.values():
            assert_equal(tensors(tmp_path / folder.name / part), negated(folder / part))

    clip, t5 = tmp_path / "clip_l.safetensors", tmp_path / "t5xxl.safetensors"
    for request, complaint in (
        ({"model": tiny_sdxl, "t5xxl": t5}, "--t5xxl is for another family"),
        ({"model": tiny_flux, "clip_l": t5}, "--clip_l: .* holds no text_encoder"),
        ({"model": tiny_flux, "t5xxl": clip}, "--t5xxl: .* lacks"),
        ({"model": tiny_flux, "ae": clip, "vae": clip}, "both name the vae"),
        ({"model": clip}, "only a text encoder"),
        ({"model": tmp_path / "flux.safetensors", "clip_l": clip}, "has no vae, text_encoder_2.*--t5xxl and --ae"),
    ):
        with pytest.raises(InputError, match=complaint):
            formats("open", **request)


def test_any_vocabulary_of_the_kind_serves_a_whole_checkpoint(formats, tiny_sdxl, tiny_sd2, tiny_flux, tmp_path):
    def ids(**request):
        opened = formats("open", **request)
        return opened["tokenizer"], opened["tokenizer_2"]

    folder, file = shutil.copytree(tiny_sdxl, tmp_path / "model"), tmp_path / "model.safetensors"
    published_in_small("sdxl", folder, vocabulary=len(json.loads((folder / "tokenizer/vocab.json").read_text())))
    formats("open", model=folder, to_file=file)
    save_file({key: value.clone() for key, value in load_file(file).items()}, file)  # It loses its marks.
    expected = ids(model=folder)
    assert expected[0] != expected[1], "the two pad differently"
    bare = write_files(
        tmp_path / "bare", {n: (folder / "tokenizer" / n).read_bytes() for n in ("vocab.json", "merges.txt")}
    )
    for tokenizers in (bare, folder, tiny_sd2, tiny_flux):
        assert ids(model=file, tokenizer=tokenizers) == expected

    lay_out(tmp_path / "hub", "a/language-model", tiny_flux / "tokenizer_2")
    with pytest.raises(InputError, match="--tokenizer_name"):
        ids(model=file)
    snapshot = lay_out(tmp_path / "hub", "someone/painter", tiny_sd2)
    assert ids(model=file) == expected
    opened = formats("open", model=file, to_folder=tmp_path / "back")
    assert f"the tokenizer_2 is taken from {snapshot}/tokenizer." in opened["notes"]
    assert "from the default of SDXL" in opened["prediction"]
    assert ids(model=tmp_path / "back") == expected

    formats("open", model=tiny_flux, to_file=file)
    settings = shutil.copytree(tiny_flux, tmp_path / "settings", ignore=shutil.ignore_patterns("tokenizer*"))
    shutil.copytree(tiny_flux / "tokenizer_2", bare, dirs_exist_ok=True)
    assert ids(model=file, config=settings, tokenizer=bare) == ids(model=tiny_flux) == ids(model=file, config=settings)


@pytest.mark.parametrize(
    ("ending", "by_row"), [("scale_weight", False), ("weight_scale", False), ("scale_weight", True)]
)
def test_scaled_fp8_is_multiplied_out(formats, tiny_flux, tmp_path, ending, by_row):
    scaled, twin = tmp_path / "scaled.safetensors", tmp_path / "twin.safetensors"
    formats("open", model=tiny_flux, to_file=twin)
    plain = {key: value.clone() for key, value in load_file(twin).items()}
    state = plain | {"scaled_fp8": torch.empty(0, dtype=torch.float8_e4m3fn)}
    for key in [key for key, value in plain.items() if value.dim() == 2]:
        scale = (plain[key].abs().amax(1, keepdim=True) if by_row else plain[key].abs().max()) / 448
        state[key] = (plain[key] / scale).to(torch.float8_e4m3fn)
        state |= {key.removesuffix("weight") + ending: scale, key.replace("weight", "scale_input"): torch.ones(())}
        plain[key] = state[key].float() * scale
    for file, contents in ((scaled, state), (twin, plain)):
        save_file(contents, file)
        formats("open", model=file, config=tiny_flux, to_folder=tmp_path / file.stem)
    assert_equal(tensors(tmp_path / "scaled/transformer"), tensors(tmp_path / "twin/transformer"))


Q = "down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q"
KOHYA_Q = "lora_unet_input_blocks_3_1_transformer_blocks_0_attn1_to_q"


@pytest.mark.parametrize(
    ("down", "up", "alpha", "header", "scale"),
    [
        (KOHYA_Q + ".lora_down.weight", KOHYA_Q + ".lora_up.weight", 1, None, 0.25),
        (f"base_model.model.{Q}.lora_A.weight", f"base_model.model.{Q}.lora_B.weight", None, None, 1),
        (f"unet.{Q}.lora_A.weight", f"unet.{Q}.lora_B.weight", None, {"unet.lora_alpha": 8}, 2),
        (
            f"unet.{Q}.lora_A.weight",
            f"unet.{Q}.lora_B.weight",
            None,
            {"unet.lora_alpha": 8, "unet.use_rslora": True},
            4,
        ),
        (f"unet.{Q}.lora.down.weight", f"unet.{Q}.lora.up.weight", None, {"unet.alpha_pattern": {"to_q": 2}}, 0.5),
    ],
)
def test_a_lora_is_read_at_its_strength(formats, tiny_sdxl, tmp_path, down, up, alpha, header, scale):
    state = {down: torch.randn(4, 32).half(), up: torch.randn(32, 4).half()}
    state |= {KOHYA_Q + ".alpha": torch.tensor(alpha)} if alpha else {}
    save_file(state, tmp_path / "lora.safetensors", header and {"lora_adapter_metadata": json.dumps(header)})
    formats("open", model=tiny_sdxl, lora=tmp_path / "lora.safetensors", to_lora=tmp_path / "back.safetensors")
    expected = {f"unet.{Q}": scale * state[up].float() @ state[down].float()}
    torch.testing.assert_close(changes_in(tmp_path / "back.safetensors"), expected)


def test_pefts_own_folder_has_its_alpha_in_its_config(formats, tiny_sdxl, tmp_path):
    down, up, file = torch.randn(4, 32), torch.randn(32, 4), tmp_path / "adapter_model.safetensors"
    save_file({f"base_model.model.{Q}.lora_A.weight": down, f"base_model.model.{Q}.lora_B.weight": up}, file)
    with pytest.raises(InputError, match=r"alpha is in adapter_config\.json"):
        formats("open", model=tiny_sdxl, lora=file)
    peft.LoraConfig(r=4, lora_alpha=12, target_modules=["to_q"]).save_pretrained(tmp_path)
    for start in (file, tmp_path):
        formats("open", model=tiny_sdxl, lora=start, to_lora=tmp_path / "back.safetensors")
        torch.testing.assert_close(changes_in(tmp_path / "back.safetensors"), {f"unet.{Q}": 3 * up @ down})


def test_a_lora_on_a_joined_layer_reaches_each_of_its_parts(formats, tiny_flux, tmp_path):
    down, up, start = torch.randn(2, 32), torch.randn(96, 2), "diffusion_model.double_blocks.1.img_attn.qkv.lora_"
    save_file({start + "A.weight": down, start + "B.weight": up}, tmp_path / "lora.safetensors")
    formats("open", model=tiny_flux, lora=tmp_path / "lora.safetensors", to_lora=tmp_path / "back.safetensors")
    names = [f"transformer.transformer_blocks.1.attn.to_{letter}" for letter in "qkv"]
    expected = dict(zip(names, (up @ down).chunk(3), strict=True))
    torch.testing.assert_close(changes_in(tmp_path / "back.safetensors"), expected)


@pytest.mark.parametrize(
    ("shapes", "complaint"),
    [
        ({KOHYA_Q + ".hada_w1_a": (32, 4)}, "no part of a LoRA"),
        ({KOHYA_Q + ".lora_down.weight": (4, 32)}, "do not fit its weight"),
        ({KOHYA_Q + ".lora_down.weight": (4, 31), KOHYA_Q + ".lora_up.weight": (32, 4)}, "do not fit its weight"),
        (
            {
                KOHYA_Q + ".lora_down.weight": (4, 32),
                KOHYA_Q + ".lora_up.weight": (32, 4),
                KOHYA_Q + ".dora_scale": (1, 32),
            },
            "a DoRA that scales the inputs",
        ),
        ({"lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight": (4, 32)}, "layers that this model lacks"),
    ],
)
def test_no_tensor_of_a_lora_is_passed_over(formats, tiny_sdxl, tmp_path, shapes, complaint):
    save_file({key: torch.ones(shape) for key, shape in shapes.items()}, tmp_path / "lora.safetensors")
    with pytest.raises(InputError, match=complaint):
        formats("open", model=tiny_sdxl, lora=tmp_path / "lora.safetensors")
