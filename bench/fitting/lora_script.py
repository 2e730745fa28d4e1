"""An ordinary accelerate script that trains a LoRA for one of three large transformers, on random latents.

usage: lora_script.py NAME FOLDER STEPS, where STEPS is 0 to write the model into FOLDER as sparse files of zeros
"""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import Accelerator
from peft import LoraConfig

SHARDS = 9
CLASSES = {
    "Qwen-Image": "QwenImageTransformer2DModel",
    "FLUX.2": "Flux2Transformer2DModel",
    "Wan": "WanTransformer3DModel",
}


def write_sparse(kind: Any, folder: Path) -> None:
    with torch.device("meta"):
        model = kind()
    model.save_config(folder)
    tensors, index = list(model.state_dict().items()), {}
    for shard in range(SHARDS):
        header, size, file_name = {}, 0, f"shard-{shard}.safetensors"
        for name, tensor in tensors[shard * len(tensors) // SHARDS : (shard + 1) * len(tensors) // SHARDS]:
            header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [size, size + 2 * tensor.numel()]}
            size += 2 * tensor.numel()
            index[name] = file_name
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file_name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + size)
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )


def batch(name: str, config: Any, device: torch.device) -> dict[str, Any]:
    """One image of 1024 pixels, or 33 frames of 480 x 832, with 512 tokens of text."""

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    if name == "Wan":
        return {"hidden_states": noise(1, 16, 9, 60, 104), "encoder_hidden_states": noise(1, 512, config.text_dim)}
    inputs = {
        "hidden_states": noise(1, 4096, config.in_channels),
        "encoder_hidden_states": noise(1, 512, config.joint_attention_dim),
    }
    if name == "Qwen-Image":
        return inputs | {"img_shapes": [[(1, 64, 64)]], "encoder_hidden_states_mask": torch.ones(1, 512, device=device)}
    return inputs | {"img_ids": noise(4096, 4), "txt_ids": noise(512, 4), "guidance": noise(1)}


def train(name: str, kind: Any, folder: Path, steps: int) -> None:
    accelerator = Accelerator(mixed_precision="bf16")
    model = kind.from_pretrained(folder, torch_dtype=torch.bfloat16).requires_grad_(False).to(accelerator.device)
    model.add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0", "to_qkv_mlp_proj"]))
    model.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    config = model.config  # A wrapper that prepare returns may have none, or its own.
    model, optimizer = accelerator.prepare(model, optimizer)
    for _ in range(steps):
        start, used = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
        inputs = batch(name, config, accelerator.device)
        prediction = model(**inputs, timestep=torch.rand(1, device=accelerator.device), return_dict=False)[0]
        accelerator.backward(prediction.float().square().mean())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        now = resource.getrusage(resource.RUSAGE_SELF)
        busy = now.ru_utime + now.ru_stime - used.ru_utime - used.ru_stime
        print(f"step: {time.perf_counter() - start:.3f} s, of the processor {busy:.3f} s", flush=True)


if __name__ == "__main__":
    model_name, model_folder, count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    model_class = getattr(diffusers, CLASSES[model_name])
    if count == 0:
        write_sparse(model_class, model_folder)
    else:
        train(model_name, model_class, model_folder, count)
