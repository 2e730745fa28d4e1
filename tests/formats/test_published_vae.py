"""The latents of real photographs under a published VAE, against diffusers'."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support.images import blended, in_srgb
from support.processes import run_program

SIDE = 256
# The first has an sRGB profile and the second Adobe RGB's, and the others are grey, transparent and plain.
PHOTOS = ["astronaut.png", "rocket.jpg", "camera.png", "horse.png", "coffee.png"]
# The tests' own process has the Hub turned off.
DOWNLOAD = """
import sys, huggingface_hub
for name in ("config.json", "diffusion_pytorch_model.safetensors"):
    huggingface_hub.hf_hub_download("stabilityai/sd-vae-ft-mse", name, local_dir=sys.argv[1])
"""


def as_diffusers_prepares(file):
    image = Image.open(file)
    image = in_srgb(image) if file.name == "rocket.jpg" else blended(image)
    width, height = (int(SIDE * length / min(image.size)) for length in image.size)
    left, top = round((width - SIDE) / 2), round((height - SIDE) / 2)
    image = image.resize((width, height), Image.Resampling.LANCZOS).crop((left, top, left + SIDE, top + SIDE))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1


@pytest.mark.long
def test_photographs_get_diffusers_latents(programs, tiny_sd1, tmp_path):
    package = importlib.util.find_spec("skimage")
    if package is None:
        pytest.skip("the photographs come with scikit-image, which scripts/test --long installs")
    vae = programs.parent / "sd-vae-ft-mse"
    fetch = [sys.executable, "-c", DOWNLOAD, vae]
    if subprocess.run(fetch, env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=False).returncode != 0:
        pytest.skip("stabilityai/sd-vae-ft-mse cannot be downloaded")
    (tmp_path / "photos").mkdir()
    for name in PHOTOS:
        shutil.copy(Path(package.origin).parent / "data" / name, tmp_path / "photos")

    words = [programs / "dt_launch", "train_dreambooth", f"--pretrained_model_name_or_path={tiny_sd1}", "--rank=1"]
    words += [f"--pretrained_vae_model_name_or_path={vae}", f"--instance_data_dir={tmp_path / 'photos'}"]
    words += ["--instance_prompt=a", f"--resolution={SIDE}", "--center_crop", "--max_train_steps=0", "--device=cpu"]
    run_program([*words, f"--output_dir={tmp_path / 'out'}"])

    cached = [load_file(file)["moments"] for file in tmp_path.glob("out/cache/*/latents-*/*/*.safetensors")]
    assert len(cached) == len(PHOTOS)
    model = diffusers.AutoencoderKL.from_pretrained(vae)
    for file in (tmp_path / "photos").iterdir():
        with torch.no_grad():
            expected = model.encode(as_diffusers_prepares(file)).latent_dist.parameters[0]
        error = min(((moments - expected).norm() / expected.norm()).item() for moments in cached)
        print(f"{file.name}: relative error {error:.1e}")
        assert error < 1e-5, file.name
