"""What bench_step does, on diffusers' FLUX: under FSDP2, under DeepSpeed, or in one plain process.

mpirun starts the ranks, so that they are bound to cores as dt's are.
"""

import argparse
import itertools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

ADAMW: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
MAX_GRAD_NORM = 1.0
RANK, RANKS = (int(os.environ.get(f"OMPI_COMM_WORLD_{name}", default)) for name, default in (("RANK", 0), ("SIZE", 1)))

#: What runs the forward, and what takes its loss through backward and the update, and returns the gradient's norm.
Trainer = tuple[Callable[..., Any], Callable[[Any], float]]


def plain(model: Any, device: torch.device, offload: bool) -> Trainer:
    weights = list(model.to(device).parameters())
    masters = [weight.detach().float() for weight in weights]
    gradients = [torch.zeros_like(master) for master in masters]
    for master, gradient in zip(masters, gradients, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(masters, fused=True, **ADAMW)

    def finish(loss: Any) -> float:
        loss.backward()
        torch._foreach_copy_(gradients, [weight.grad for weight in weights])
        model.zero_grad()
        norm = torch.nn.utils.clip_grad_norm_(masters, MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        return float(norm)

    return model, finish


def fsdp2(model: Any, device: torch.device, offload: bool) -> Trainer:
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (RANKS,)),
        "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=model.dtype, reduce_dtype=model.dtype),
        "offload_policy": fsdp.CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else fsdp.OffloadPolicy(),
    }
    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    for block in blocks:  # One at a time, so that the whole model is never in fp32.
        fsdp.fully_shard(block.float(), **options)
    for parameter in model.parameters():
        if parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()
    fsdp.fully_shard(model, **options)
    for earlier, later in itertools.pairwise(blocks):
        earlier.set_modules_to_forward_prefetch([later])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def finish(loss: Any) -> float:
        loss.backward()
        norm: Any = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return float(norm.full_tensor())

    return model, finish


def zero3(model: Any, device: torch.device, offload: bool) -> Trainer:
    import deepspeed  # type: ignore[import-not-found]

    # Its all-reduce over shared memory serves inference alone, and would take a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Small parameters stay gathered, as with Hugging Face's "auto".
    width = model.inner_dim
    zero = {
        "stage": 3,
        "overlap_comm": True,
        "contiguous_gradients": True,
        "reduce_bucket_size": 2**24,
        "stage3_param_persistence_threshold": 10 * width,
    }
    if offload:
        zero |= {name: {"device": "cpu", "pin_memory": True} for name in ("offload_param", "offload_optimizer")}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": model.dtype == torch.bfloat16},
        "gradient_clipping": MAX_GRAD_NORM,
        # Offloaded, this is DeepSpeed's CPU Adam. Otherwise it is PyTorch's fused one, which needs no CUDA compiler.
        "optimizer": {"type": "AdamW", "params": ADAMW | ({} if offload else {"torch_adam": True, "fused": True})},
        "zero_optimization": zero,
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    def finish(loss: Any) -> float:
        engine.backward(loss)
        engine.step()
        return float(engine.get_global_grad_norm())

    return engine, finish


def join_ranks(device: torch.device) -> None:
    os.environ.update(RANK=str(RANK), LOCAL_RANK=str(RANK), WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, f"file://{os.environ['TMPDIR']}/ranks", rank=RANK, world_size=RANKS)


def main() -> None:
    trainers = {"plain": plain, "fsdp2": fsdp2, "deepspeed": zero3}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=trainers)
    parser.add_argument("folder", type=Path, help="what bench_step --save wrote")
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--offload", action="store_true")
    parser.add_argument("--mixed_precision", choices=["bf16", "no"], default="bf16")
    arguments = parser.parse_args()
    dtype = torch.bfloat16 if arguments.mixed_precision == "bf16" else torch.float32
    device = torch.device("cpu") if arguments.device == "cpu" else torch.device("cuda", RANK)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if arguments.trainer == "deepspeed":
        __import__("deepspeed")
    model_class: Any = diffusers.FluxTransformer2DModel
    idle_bytes = 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    if arguments.trainer in ("fsdp2", "deepspeed"):
        join_ranks(device)
    model = model_class.from_pretrained(arguments.folder, torch_dtype=dtype).train()
    parameters = model.num_parameters()
    forward, finish = trainers[arguments.trainer](model, device, arguments.offload)
    data = load_file(arguments.folder / "batches.safetensors", str(device))
    image_ids = data.pop("image_ids")
    text_ids = image_ids.new_zeros(data["text"].shape[1], 3)
    for turn in itertools.count(RANK):
        batch = {name: values[turn % len(values)][None].to(dtype) for name, values in data.items()}
        (velocity,) = forward(
            hidden_states=batch["image"],
            encoder_hidden_states=batch["text"],
            pooled_projections=batch["pooled"],
            timestep=batch["timestep"],
            img_ids=image_ids,
            txt_ids=text_ids,
            return_dict=False,
        )
        loss = torch.nn.functional.mse_loss(velocity.float(), batch["target"].float())
        step = {"grad_norm": finish(loss), "loss": loss.item(), "parameters": parameters, "idle_bytes": idle_bytes}
        step["peak_device_bytes"] = torch.cuda.max_memory_reserved() if device.type == "cuda" else 0
        if RANK == 0:
            print(json.dumps(step), flush=True)


if __name__ == "__main__":
    main()
