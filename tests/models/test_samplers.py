"""The noise schedule and the samplers follow diffusers' schedulers."""

import json

import diffusers
import pytest
import torch
from diffusers.training_utils import compute_snr
from support.parity import relative_error, run_dt
from support.probe import InputError

CLASSES = [
    f"{name}Scheduler" for name in ("UniPCMultistep", "DPMSolverMultistep", "DDPM", "PNDM", "DDIM", "EulerDiscrete")
]
SD1 = {
    "_class_name": "PNDMScheduler",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "clip_sample": False,
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
    "steps_offset": 1,
}
VELOCITY = {"prediction_type": "v_prediction"}
CONFIGS = {
    "sd1": SD1,
    "sd2": SD1 | VELOCITY,
    "sdxl": SD1 | {"timestep_spacing": "leading"},
    "linspace": SD1 | {"timestep_spacing": "linspace", "set_alpha_to_one": True},
    "zero snr": SD1 | VELOCITY | {"timestep_spacing": "trailing", "rescale_betas_zero_snr": True},
    "karras": SD1 | {"use_karras_sigmas": True, "timestep_spacing": "leading"},
    "defaults": {"skip_prk_steps": True},
    "cosine": SD1 | VELOCITY | {"beta_schedule": "squaredcos_cap_v2", "timestep_spacing": "leading"},
    "listed": SD1 | {"num_train_timesteps": 200, "trained_betas": [0.001 + t / 5000 for t in range(200)]},
}
# diffusers works out coefficients in fp32, and its Euler step subtracts latents of up to 4096 from each other.
TOLERANCE = 3e-4
TIMESTEPS = torch.tensor([0, 150])


def sample_in_dt(probe, folder, config, name, steps, **request):
    (folder / "scheduler_config.json").write_text(json.dumps(config))
    generator = torch.Generator().manual_seed(0)
    inputs = {
        "noise": torch.stack([torch.randn((2, 24), generator=generator) for _ in range(52)]),
        "alpha_bars": request.pop("alpha_bars", torch.ones(2)),
    }
    return inputs["noise"], run_dt(probe, folder, "sampler", folder, inputs, steps=steps, **{"class": name}, **request)


def sample_in_diffusers(config, name, steps):
    # The Stable Diffusion pipeline turns DDIM's clipping off.
    scheduler = getattr(diffusers, name).from_config(
        config | ({"clip_sample": False} if name == "DDIMScheduler" else {})
    )
    scheduler.set_timesteps(steps)
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn((2, 24), generator=generator) * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        x = scheduler.scale_model_input(latents, timestep)
        output = 0.7 * x + (x + timestep / 40).sin() / 4
        more = {"generator": generator} if name == "DDPMScheduler" else {}
        latents = scheduler.step(output, timestep, latents, **more).prev_sample
    return latents


@pytest.mark.parametrize(
    ("config", "name"),
    [(config, name) for config in CONFIGS for name in CLASSES if (config, name) != ("zero snr", "PNDMScheduler")],
)
def test_samplers(probe, tmp_path, config, name):
    for steps in (1, 2, 3, 7, 16, 25, 50):
        if (config, steps) == ("karras", 50):  # Two steps then share a timestep, which derails diffusers' count.
            continue
        _, outputs = sample_in_dt(probe, tmp_path, CONFIGS[config], name, steps)
        assert relative_error(outputs["latents"], sample_in_diffusers(CONFIGS[config], name, steps)) < TOLERANCE, steps


@pytest.mark.parametrize("name", CLASSES)
def test_samplers_on_an_accelerator(accelerator, tmp_path, name):
    device, probe = accelerator
    _, outputs = sample_in_dt(probe, tmp_path, SD1, name, 5, device=device)
    assert relative_error(outputs["latents"], sample_in_diffusers(SD1, name, 5)) < TOLERANCE


@pytest.mark.parametrize("config", ["sd1", "zero snr", "defaults", "cosine", "listed"])
def test_the_schedule_of_training(probe, tmp_path, config):
    scheduler = diffusers.DDPMScheduler.from_config(CONFIGS[config])
    alpha_bars = scheduler.alphas_cumprod
    noise, outputs = sample_in_dt(
        probe, tmp_path, CONFIGS[config], "DDPMScheduler", 1, alpha_bars=alpha_bars[TIMESTEPS]
    )
    velocity = scheduler.config.prediction_type == "v_prediction"
    snr = compute_snr(scheduler, torch.arange(len(alpha_bars)))
    expected = torch.stack([alpha_bars, snr, snr.clamp_max(5) / (snr + velocity)], 1)
    torch.testing.assert_close(outputs["figures"], expected, rtol=3e-4, atol=1e-9)
    torch.testing.assert_close(outputs["noisy"], scheduler.add_noise(noise[0], noise[1], TIMESTEPS))
    target = scheduler.get_velocity(noise[0], noise[1], TIMESTEPS) if velocity else noise[1]
    torch.testing.assert_close(outputs["target"], target)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("DDPMScheduler", "_class_name", "EDMEulerScheduler"),
        ("DDPMScheduler", "prediction_type", "sample"),
        ("DDPMScheduler", "beta_schedule", "sigmoid"),
        ("DDPMScheduler", "beta_end", 1.5),
        ("DDPMScheduler", "trained_betas", [0.1]),
        ("DDPMScheduler", "variance_type", "learned_range"),
        ("DDIMScheduler", "thresholding", True),
        ("DDIMScheduler", "steps_offset", 900),
        ("PNDMScheduler", "skip_prk_steps", False),
        ("EulerDiscreteScheduler", "timestep_spacing", "random"),
        ("DPMSolverMultistepScheduler", "algorithm_type", "sde-dpmsolver++"),
        ("UniPCMultistepScheduler", "solver_order", 3),
    ],
    ids=str,
)
def test_an_unsupported_setting_is_refused_by_name(probe, tmp_path, name, field, value):
    with pytest.raises(InputError, match=f'scheduler_config.json: "{field}"'):
        sample_in_dt(probe, tmp_path, SD1 | {field: value}, name, 2)


@pytest.mark.parametrize("steps", [0, 1000])
def test_impossible_steps_are_refused(probe, tmp_path, steps):
    with pytest.raises(InputError, match=f"in {steps} steps"):
        sample_in_dt(probe, tmp_path, SD1, "DDIMScheduler", steps)
