"""Whole runs from model and LoRA files as other programs leave them, and the files that such runs leave."""

import shutil

import diffusers
import pytest
import torch
from launching import launch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.loras import changes_in

LORA = "pytorch_lora_weights.safetensors"


@pytest.fixture
def run(programs, tmp_path_factory, subject, data):
    def train(model, trainer="train_dreambooth", ranks=1, status=0, **changes):
        flags = {"pretrained_model_name_or_path": model, "resolution": 32, "seed": 1, "max_train_steps": 1}
        flags |= {"train_batch_size": 2 // ranks, "lr_warmup_steps": 0, "learning_rate": 0.01}
        if trainer == "train_dreambooth":
            flags |= {"instance_data_dir": subject, "instance_prompt": "sks dog", "center_crop": True}
        else:
            flags |= {"jsonl_for_train": data / "metadata.jsonl", "num_double_layers": 1, "num_single_layers": 0}
        return launch(programs / "dt_launch", tmp_path_factory.mktemp("run"), flags | changes, ranks, status, trainer)

    return train


def header(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


@pytest.mark.parametrize("trainer", ["train_controlnet", "train_dreambooth"])
def test_lone_files_train_as_their_folder(run, tiny_flux, tmp_path, trainer):
    weights = {part.name: next(part.glob("*.safetensors"), None) for part in tiny_flux.iterdir()}
    settings = shutil.copytree(tiny_flux, tmp_path / "settings", ignore=shutil.ignore_patterns("*.safetensors"))
    lone = {"clip_l": weights["text_encoder"], "t5xxl": weights["text_encoder_2"], "ae": weights["vae"]}
    done = run(weights["transformer"], trainer, pretrained_config_name_or_path=settings, output_name="mine", **lone)
    twin = run(tiny_flux, trainer)
    assert (done.metric("loss"), done.metric("grad_norm")) == (twin.metric("loss"), twin.metric("grad_norm"))
    assert "Prediction type: flow" in done.stdout
    assert load_file(done.output / "mine.safetensors")


@pytest.mark.parametrize("trainer", ["train_controlnet", "train_dreambooth"])
def test_a_marked_file_trains_as_the_flag_does(run, tiny_sdxl, tmp_path, trainer):
    file = shutil.copy(next(tiny_sdxl.glob("unet/*.safetensors")), tmp_path / "unet.safetensors")
    file.with_suffix(".yaml").write_text("model:\n  params:\n    parameterization: v\n")
    done = run(file, trainer, pretrained_config_name_or_path=tiny_sdxl)
    assert done.metric("loss") == run(tiny_sdxl, trainer, prediction_type="v_prediction").metric("loss")
    assert f"Prediction type: v_prediction, from {tmp_path}/unet.yaml." in done.stdout
    assert f"has no vae, text_encoder, text_encoder_2: taken from {tiny_sdxl}." in done.stdout


def test_a_checkpoint_holds_its_lora_and_another_run_starts_from_it(run, tiny_flux):
    first = run(tiny_flux, rank=16, max_train_steps=2, checkpointing_steps=1, output_name="dog", ranks=2)
    result = first.output / LORA
    assert result.read_bytes() == (first.output / "checkpoint-2" / LORA).read_bytes()
    assert result.read_bytes() != (first.output / "checkpoint-1" / LORA).read_bytes()
    assert not list(first.output.glob(".*"))
    pipeline = diffusers.FluxPipeline.from_pretrained(tiny_flux)
    pipeline.load_lora_weights(first.output / "checkpoint-2")
    layer = pipeline.transformer.transformer_blocks[0].attn.to_q
    change = changes_in(result)["transformer.transformer_blocks.0.attn.to_q"]
    assert change.norm() > 0
    torch.testing.assert_close(layer.get_delta_weight(layer.active_adapter[0]), change)
    labels = {"modelspec.architecture": "flux-1-dev/lora", "modelspec.trigger_phrase": "sks dog"}
    labels |= {"ss_base_model_version": "flux1", "ss_network_dim": "16", "ss_network_alpha": "4"}
    assert labels.items() <= header(first.output / "dog.safetensors").items()

    # Nothing is learnt at a rate of 0, so each result is what its run started from.
    for start, flags in [("dog.safetensors", {}), ("checkpoint-2", {"rank": 20, "lora_alpha": 7})]:
        again = run(tiny_flux, network_weights=first.output / start, learning_rate=0, **flags)
        torch.testing.assert_close(changes_in(again.output / LORA), changes_in(result))
    assert "has rank 16, which --rank 4 cannot hold" in run(tiny_flux, network_weights=result, rank=4, status=2).stderr


def test_kohyas_lora_acts_from_step_1_and_keeps_its_convolutions(run, tiny_sd1, tmp_path):
    merged, state, changes = shutil.copytree(tiny_sd1, tmp_path / "merged"), {}, {}
    for part, prefix, layer, rank in [
        ("unet", "lora_unet_", "mid_block.attentions.0.proj_in", 3),
        ("unet", "lora_unet_", "mid_block.attentions.0.transformer_blocks.0.ff.net.2", 2),
        ("text_encoder", "lora_te_", "text_model.encoder.layers.0.mlp.fc1", 1),
    ]:
        (file,) = (merged / part).glob("*.safetensors")
        weights = {key.removeprefix("text_model."): value.clone() for key, value in load_file(file).items()}
        weight = weights[layer.removeprefix("text_model.") + ".weight"]
        down, up = torch.randn(rank, *weight.shape[1:]), torch.randn(len(weight), rank, *weight.shape[2:])
        changes[f"{part}.{layer}"] = up.flatten(1) @ down.flatten(1) * 0.5 / rank
        weight += changes[f"{part}.{layer}"].view_as(weight)
        save_file(weights, file)
        tensors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(0.5)}
        state |= {f"{prefix}{layer.replace('.', '_')}.{name}": value for name, value in tensors.items()}
    save_file(state, tmp_path / "kohya.safetensors")

    flags = {"network_weights": tmp_path / "kohya.safetensors", "learning_rate": 0}
    assert "Add --train_text_encoder" in run(tiny_sd1, status=2, **flags).stderr
    done = run(tiny_sd1, train_text_encoder=True, **flags)
    assert done.metric("loss") == pytest.approx(run(merged, rank=1).metric("loss"), rel=1e-5)
    assert "its 1 convolutions do not learn" in done.stdout
    torch.testing.assert_close(changes_in(done.output / LORA), changes)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tiny_sd1)
    pipeline.load_lora_weights(done.output, weight_name=LORA)
    layer = pipeline.unet.mid_block.attentions[0].proj_in
    loaded = layer.get_delta_weight(layer.active_adapter[0]).flatten(1)
    torch.testing.assert_close(loaded, changes["unet.mid_block.attentions.0.proj_in"])
