"""Command lines that users bring, word for word. A flag's last value counts, so SHORT only shortens the run."""

import shlex

import diffusers
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from launching import run_words
from support.hub_cache import lay_out
from support.images import random_image

FLUX_CONTROLNET = """
train_controlnet_flux.py --pretrained_model_name_or_path=black-forest-labs/FLUX.1-dev
  --dataset_name=OWNER/NAME --conditioning_image_column=conditioning_image --image_column=ground_truth_image
  --caption_column=caption --output_dir=./flux --mixed_precision=bf16 --resolution=512 --learning_rate=1e-5
  --max_train_steps=15000 --validation_steps=5 --checkpointing_steps=500
  --validation_image a.png "b c.png" --validation_prompt "texture, bark" "texture, tile"
  --train_batch_size=1 --gradient_accumulation_steps=4 --report_to=wandb
  --num_double_layers=4 --num_single_layers=0 --seed=42 --push_to_hub
"""
DEEPSPEED_DREAMBOOTH = """
--use_deepspeed --zero_stage=2 --gradient_accumulation_steps=1 --offload_param_device=cpu
  --offload_optimizer_device=cpu train_dreambooth.py --pretrained_model_name_or_path=model --use_auth_token
  --instance_data_dir=images --class_data_dir=class --output_dir=out
  --with_prior_preservation --instance_prompt="a photo of sks dog" --class_prompt="a photo of dog"
  --num_class_images=3 --train_batch_size=1
"""
SDXL_LORA = """
--config_file accelerate.yaml train_dreambooth_lora_sdxl.py --enable_xformers_memory_efficient_attention
  --gradient_checkpointing --use_8bit_adam --mixed_precision=fp16
  --pretrained_model_name_or_path=model --instance_data_dir=images --instance_prompt="a sks dog"
  --validation_prompt="a sks dog in snow" --train_batch_size=1 --num_validation_images=2
"""
NOTEBOOK = """
train_dreambooth.py --stop_text_encoder_training=250 --image_captions_filename --train_only_unet
  --save_starting_step=500 --save_n_steps=0 --Session_dir=keep --pretrained_model_name_or_path=model
  --instance_data_dir=images --output_dir=out --captions_dir=captions --instance_prompt= --seed=574824
  --resolution=512 --mixed_precision=fp16 --train_batch_size=1 --gradient_accumulation_steps=1 --use_8bit_adam
  --learning_rate=1e-05 --lr_scheduler=polynomial --lr_warmup_steps=0 --max_train_steps=3000
"""
STEPS = 4
SHORT = f"--resolution=32 --max_train_steps={STEPS} --validation_inference_steps=2"

mainly_on_one_rank = pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
mainly_on_two_ranks = pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.long), 2])


@pytest.fixture
def command(programs, tmp_path, ranks, subject):
    """Runs a command line in a folder that holds images/, and model/ if one is given."""

    def run(line, output, model=None, more="", **options):
        (tmp_path / "images").symlink_to(subject)
        if model:
            (tmp_path / "model").symlink_to(model)
        words = [programs / "dt_launch", f"--num_processes={ranks}", *shlex.split(f"{line} {SHORT} {more}")]
        done = run_words(words, tmp_path / output, cwd=tmp_path, **options)
        assert done.metric("step") == list(range(1, STEPS + 1))
        assert done.metric("grad_norm")[-1] > 0
        assert f"Running {ranks} rank" in done.stdout
        return done

    return run


def assert_only_the_unet_changed(run, model):
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(run.output)
    original = diffusers.StableDiffusionPipeline.from_pretrained(model)
    assert not torch.equal(pipeline.unet.conv_in.weight, original.unet.conv_in.weight)
    assert pipeline.scheduler.config.prediction_type == original.scheduler.config.prediction_type
    for part in ("vae", "text_encoder"):
        torch.testing.assert_close(getattr(pipeline, part).state_dict(), getattr(original, part).state_dict())


@mainly_on_two_ranks
def test_flux_controlnet_from_the_hub(command, tiny_flux, subject, tmp_path):
    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in sorted(subject.iterdir())]
    table = pa.table({"ground_truth_image": cells, "conditioning_image": cells[::-1], "caption": ["bark"] * len(cells)})
    (tmp_path / "rows" / "data").mkdir(parents=True)
    pq.write_table(table, tmp_path / "rows" / "data" / "train-00000-of-00001.parquet")
    lay_out(tmp_path / "hub", "OWNER/NAME", tmp_path / "rows", kind="dataset")
    lay_out(tmp_path / "hub", "black-forest-labs/FLUX.1-dev", tiny_flux)
    for name in ("a.png", "b c.png"):
        random_image(32, 32).save(tmp_path / name)

    line = f"{FLUX_CONTROLNET} --max_sequence_length=16"
    run = command(line, "flux", status=4, HF_HUB_CACHE=str(tmp_path / "hub"), WANDB_MODE="offline")
    assert "was not uploaded: HF_HUB_OFFLINE is set" in run.stdout
    assert "defaults of diffusers' train_controlnet_flux.py" in run.stdout
    controlnet = diffusers.FluxControlNetModel.from_pretrained(run.output)
    assert (len(controlnet.transformer_blocks), len(controlnet.single_transformer_blocks)) == (4, 0)
    assert controlnet.controlnet_blocks[0].weight.abs().max() > 0
    assert run.image(STEPS, "1-1").std() > 0


@mainly_on_two_ranks
def test_dreambooth_under_deepspeed(command, tiny_sd1, tmp_path):
    run = command(DEEPSPEED_DREAMBOOTH, "out", tiny_sd1)
    assert "--use_auth_token has no effect" in run.stdout
    assert len(list((tmp_path / "class").iterdir())) == 3
    assert_only_the_unet_changed(run, tiny_sd1)


@mainly_on_one_rank
def test_sdxl_lora_with_an_accelerate_config(command, tiny_sdxl, tmp_path, ranks):
    config = "distributed_type: MULTI_GPU\ngpu_ids: 1,2\nmixed_precision: fp16\nnum_processes: 2\n"
    (tmp_path / "accelerate.yaml").write_text(config)
    # At 32 pixels the deepest attention has one token, so its queries and keys have no gradient.
    run = command(SDXL_LORA, "lora-dreambooth-model", tiny_sdxl, more="--resolution=64")
    assert run.metric("lr")[-1] == 1e-4
    assert run.image(STEPS, "0-1").std() > 0
    pipeline = diffusers.StableDiffusionXLPipeline.from_pretrained(tiny_sdxl)
    pipeline.load_lora_weights(run.output, weight_name="pytorch_lora_weights.safetensors")
    ups = [weight for name, weight in pipeline.unet.named_parameters() if "lora_B" in name]
    assert ups
    assert all(weight.shape[1] == 4 and weight.abs().max() > 0 for weight in ups)


@mainly_on_one_rank
def test_the_notebook(command, tiny, tmp_path, ranks):
    model = tiny("sd1" if ranks == 1 else "sd2")
    run = command(NOTEBOOK, "out", model)
    for flag in ("stop_text_encoder_training", "save_starting_step", "Session_dir", "captions_dir"):
        assert run.stdout.count(f"note: --{flag} has no effect") == 1
    assert not (tmp_path / "keep").exists()
    assert_only_the_unet_changed(run, model)
