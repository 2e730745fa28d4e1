"""Runs a saved model in dt, and in diffusers or transformers, on the same inputs."""

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import tiny_flux

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CLASSES = {
    "transformer": diffusers.FluxTransformer2DModel,
    "controlnet": diffusers.FluxControlNetModel,
    "vae": diffusers.AutoencoderKL,
    "clip": transformers.CLIPTextModel,
    "t5": transformers.T5EncoderModel,
}
COMPONENTS = {"transformer": "transformer", "vae": "vae", "clip": "text_encoder", "t5": "text_encoder_2"}

# The most that a tensor's error may be, relative to its norm. dt fuses some steps that the libraries round between, so
# in 16 bits the two differ by the roundings (2^-8 in bf16, 2^-11 in fp16) of all layers.
TOLERANCES = {"fp32": 2e-5, "bf16": 4e-2, "fp16": 5e-3}


def make_inputs(model):
    """A batch of two. No two sides are equal, so that a transposition shows."""
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    if model == "vae":
        return {"pixels": normal(2, 3, 32, 48).tanh(), "noise": normal(2, 4, 4, 6)}
    if model == "t5":  # Longer than the largest distance that has a bucket of its own.
        return {"ids": torch.randint(100, (2, 150), generator=generator)}
    if model == "clip":
        ids = torch.randint(3, 100, (2, 77), generator=generator)
        ids[0, 9:] = ids[1, 40:] = 200  # The end token, as padding too.
        ids[1, 5] = 201  # A token added after it.
        return {"ids": ids}
    return {
        "latents": normal(2, 4, 6, 10),
        "condition": normal(2, 4, 6, 10),
        "direction": normal(2, 15, 16),
        "text": normal(2, 7, tiny_flux.TRANSFORMER["joint_attention_dim"]),
        "pooled": normal(2, tiny_flux.TRANSFORMER["pooled_projection_dim"]),
        "timestep": torch.tensor([0.137, 0.9]),
        "guidance": torch.tensor([3.5, 3.5]),
    }


def run_dt(probe, scratch, model, folder, inputs=None, **request):
    """The model's outputs by name or, in a hollow run, the device's peak in bytes."""
    save_file(inputs or make_inputs(model), scratch / "inputs.safetensors")
    files = {name: scratch / f"{name}.safetensors" for name in ("inputs", "outputs")}
    peak = probe("run", model=model, folder=folder, **files, **request)
    if request.get("hollow"):
        return peak
    return {name: tensor.clone() for name, tensor in load_file(files["outputs"]).items()}


def load_reference(model, folder, dtype="fp32", **options):
    """`model` is a name or a class. Insists that the folder holds every parameter, and nothing else."""
    loaded, report = CLASSES.get(model, model).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return torch.nn.Module.to(loaded, DTYPES[dtype])


def pack(latents):
    return diffusers.FluxPipeline._pack_latents(latents, *latents.shape)


def flux_arguments(module, inputs):
    rows, columns = (side // 2 for side in inputs["latents"].shape[2:])
    return {
        "hidden_states": pack(inputs["latents"]).to(module.dtype),
        "encoder_hidden_states": inputs["text"].to(module.dtype),
        "pooled_projections": inputs["pooled"].to(module.dtype),
        "timestep": inputs["timestep"],
        "guidance": inputs["guidance"] if module.config.guidance_embeds else None,
        "img_ids": diffusers.FluxPipeline._prepare_latent_image_ids(1, rows, columns, "cpu", torch.float32),
        "txt_ids": torch.zeros(inputs["text"].shape[1], 3),
        "return_dict": False,
    }


@torch.no_grad()
def run_reference(model, module, inputs=None):
    inputs = inputs or make_inputs(model)
    if model == "transformer":
        (tokens,) = module(**flux_arguments(module, inputs))
        return {"velocity": diffusers.FluxPipeline._unpack_latents(tokens, *inputs["latents"].shape[2:], 1)}
    if model == "vae":
        shift, scale = module.config.shift_factor or 0, module.config.scaling_factor
        posterior = module.encode(inputs["pixels"].to(module.dtype)).latent_dist
        return {
            "moments": posterior.parameters,
            "latents": (posterior.mean + posterior.std * inputs["noise"].to(module.dtype) - shift) * scale,
            "pixels": module.decode((inputs["noise"] / scale + shift).to(module.dtype)).sample,
        }
    output = module(inputs["ids"])
    return {"states": output.last_hidden_state} | ({"pooled": output.pooler_output} if model == "clip" else {})


def run_reference_controlnet(controlnet, base):
    inputs = make_inputs("controlnet")
    condition = inputs["condition"].requires_grad_()
    doubles, singles = controlnet(
        controlnet_cond=pack(condition).to(controlnet.dtype),
        **flux_arguments(controlnet, inputs),
    )
    (prediction,) = base.requires_grad_(False)(
        controlnet_block_samples=doubles, controlnet_single_block_samples=singles, **flux_arguments(base, inputs)
    )
    (prediction * inputs["direction"]).sum().backward()
    return (
        {"prediction": prediction, "gradient.condition": condition.grad}
        | {f"double.{i}": residual for i, residual in enumerate(doubles or [])}
        | {f"single.{i}": residual for i, residual in enumerate(singles or [])}
        | {f"gradient.{name}": value.grad for name, value in controlnet.named_parameters() if value.grad is not None}
    )


def relative_error(actual, expected):
    difference = (actual.double() - expected.detach().double()).norm()
    return (difference / expected.detach().double().norm()).item() if difference != 0 else 0.0


def assert_match(actual, expected, tolerance=TOLERANCES["fp32"]):
    def layout(tensors):
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    assert layout(actual) == layout(expected)
    errors = {name: relative_error(actual[name], tensor) for name, tensor in expected.items()}
    assert not {name: error for name, error in errors.items() if not error <= tolerance}
