"""A FLUX transformer trained at stage 3: its step and memory beside the peers', and how they grow."""

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path

from suite.contender import ENDLESS, Contender, check_agreement, fastest, race, running
from suite.figures import BenchError, Figure, ratios
from suite.setting import Command, Setting, deepspeed_variables, mpirun, output_of, peer, program

TINY: Command = ["--heads", 1, "--double_blocks", 1, "--single_blocks", 1, "--side", 2, "--text_tokens", 4]
#: FLUX.1-dev's width, and its tokens at 512 pixels.
WIDE: Command = ["--heads", 24, "--double_blocks", 1, "--single_blocks", 2, "--side", 32, "--text_tokens", 512]
COMPARED_STEPS = 8
NEEDED_GIB = 14


def rank_count(setting: Setting) -> int:
    """The peers cannot share a GPU."""
    if setting.device == "cpu":
        return 2
    import torch

    if not torch.cuda.is_available():
        raise BenchError("this Python's torch cannot use a GPU. Install one that suits the driver.")
    return min(2, torch.cuda.device_count())


def enter(setting: Setting, name: str, ranks: int, command: Command, **variables: str) -> Contender:
    on_cpu = setting.device == "cpu"
    threads = 1 if on_cpu else max(len(os.sched_getaffinity(0)) // ranks, 1)
    variables |= {**setting.variables, "OMP_NUM_THREADS": str(threads)}
    return Contender(name, [*mpirun(ranks, bind=on_cpu), *command], variables, setting.scratch)


def enter_dt(
    setting: Setting, name: str, ranks: int, offload: bool, flags: Command, precision: str = "bf16"
) -> Contender:
    tier = "cpu" if offload else "none"
    placement = {"DT_ZERO_STAGE": "3", "DT_OFFLOAD_OPTIMIZER_DEVICE": tier, "DT_OFFLOAD_PARAM_DEVICE": tier}
    placement["DT_MIXED_PRECISION"] = precision
    command = [program("bench_step"), "--json", "--steps", ENDLESS, *flags]
    return enter(setting, name, ranks, command, DT_DEVICE=setting.device, DT_STALL_TIMEOUT="0", **placement)


def bytes_per_parameter(setting: Setting, contender: Contender, goal: float | None = None) -> Iterator[Figure]:
    count = contender.steps[0]["parameters"]
    yield Figure(
        f"{contender.name}: a rank's peak for a parameter", [contender.peak_host_bytes() / count], "bytes", goal
    )
    if setting.device != "cpu":
        peak = max(step["peak_device_bytes"] for step in contender.steps)
        yield Figure(f"{contender.name}: the same on the GPU", [peak / count], "bytes")


def require_memory() -> None:
    available = int(re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0]) / 2**20
    if available < NEEDED_GIB:
        raise BenchError(
            f"the contenders wait side by side in {NEEDED_GIB} GiB of memory, and {available:.1f} GiB is available. "
            "Free some, or name one of --peers."
        )


def heat(
    setting: Setting, offload: bool, shortcuts: bool = True, precision: str = "bf16", sizes: Command = ()
) -> Iterator[Figure]:
    """`precision` is a value of --mixed_precision."""
    if not setting.tiny and {"fsdp2", "deepspeed"} <= set(setting.peers):
        require_memory()
    flags, ranks, model = TINY if setting.tiny else sizes, rank_count(setting), setting.scratch / "transformer"
    output_of([program("bench_step"), "--save", model, *flags])
    suffix = (", offloaded" if offload else "") + (", fp32" if precision == "no" else "")

    def enter_peer(name: str, kind: str, count: int, **variables: str) -> Contender:
        command = [*peer("transformer"), kind, model, setting.device, f"--mixed_precision={precision}"]
        command += ["--offload"] if offload else []
        return enter(setting, name, count, command, **variables)

    own_name, own_flags = ("dt", flags) if shortcuts else ("dt, paged", [*flags, "--no_shortcuts"])
    ours = enter_dt(setting, own_name + suffix, ranks, offload, own_flags, precision)
    peers = [enter_peer(f"FSDP2{suffix}", "fsdp2", ranks)] if "fsdp2" in setting.peers else []
    if "deepspeed" in setting.peers:
        peers.append(enter_peer(f"ZeRO-3{suffix}", "deepspeed", ranks, **deepspeed_variables(setting.device)))
    floor_name = f"LibTorch, forward and backward alone{suffix}"
    floor = enter_dt(setting, floor_name, ranks, offload, [*flags, "--bare"], precision)
    everyone = [ours, *peers, floor]
    with running(everyone):
        race(everyone, setting.rounds)
        yield from (Figure(f"{contender.name}: step", contender.seconds, "s") for contender in everyone)
        yield from bytes_per_parameter(setting, ours, 9 if shortcuts and setting.device == "cpu" else None)
        for contender in peers:
            yield from bytes_per_parameter(setting, contender)
    if peers:
        for figure in check_agreement(ours, peers, COMPARED_STEPS):
            yield dataclasses.replace(figure, name=figure.name + suffix)
        best = fastest(peers)
        yield Figure(f"{ours.name}: step against the faster peer's", ratios(ours.seconds, best.seconds), at_most=0.5)
        yield Figure(f"{floor.name}: against that peer's", ratios(floor.seconds, best.seconds))
    if "diffusers" in setting.peers and not offload:
        # After the others, beside which it would take 3 GiB more.
        plain = enter_peer("PyTorch, one plain process", "plain", 1)
        with running([plain]):
            race([plain], setting.rounds)
        yield Figure(f"{plain.name}: step", plain.seconds, "s")


def step(setting: Setting) -> Iterator[Figure]:
    """Stage 3 on two ranks, without offload: time and memory beside FSDP2's and DeepSpeed's"""
    return heat(setting, offload=False)


def offload(setting: Setting) -> Iterator[Figure]:
    """The same with weights and optimizer offloaded"""
    return heat(setting, offload=True)


def paged(setting: Setting) -> Iterator[Figure]:
    """The row offload with the CPU's shortcuts off, so that dt pages, gathers and packs as on a GPU"""
    import torch

    # Elsewhere LibTorch's bf16 products are up to a hundred times as slow, and would be all that any contender does.
    has_bf16 = setting.device != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return heat(setting, offload=True, shortcuts=False, precision="bf16" if has_bf16 else "no")


def wide(setting: Setting) -> Iterator[Figure]:
    """The row offload on three blocks of FLUX's own size, for --device cuda and 48 GiB of host memory"""
    if setting.device == "cpu" and not setting.tiny:
        raise BenchError("this row would take hours on a CPU. Pass --device cuda.")
    return heat(setting, offload=True, sizes=WIDE)


def scaling(setting: Setting) -> Iterator[Figure]:
    """Cost as the parameters grow tenfold, and memory from 1 to 8 ranks"""
    setting = dataclasses.replace(setting, device="cpu")

    # With so few tokens, nearly all is the runtime's.
    def enter_model(depth: int, ranks: int) -> Contender:
        sizes = ["--heads", 1 if setting.tiny else 4, "--double_blocks", depth, "--single_blocks", 2 * depth]
        return enter_dt(setting, f"dt of depth {depth}", ranks, True, [*sizes, "--side", 2, "--text_tokens", 4])

    held, whole = {}, {}
    for ranks in (1, 2, 4, 8):
        models = small, large = enter_model(1, ranks), enter_model(11, ranks)
        with running(models):
            race(models, setting.rounds if ranks == 2 else 0)
            peaks = [model.peak_host_bytes() for model in models]
        few, many = (model.steps[0]["parameters"] for model in models)
        whole[ranks], held[ranks] = peaks[1] / many, large.steps[-1]["held_bytes"] / many
        if ranks == 2:
            yield from (
                Figure(f"parameters of {model.name}", [model.steps[0]["parameters"] / 1e6], "M") for model in models
            )
            each = [ratio * few / many for ratio in ratios(large.seconds, small.seconds)]
            yield Figure("time for a parameter, large against small", each, at_most=1.1)
            yield Figure("memory for a parameter, large against small", [whole[2] * few / peaks[0]], at_most=1.1)
    for ranks, peak in whole.items():
        yield Figure(f"a rank's peak for a parameter, of {ranks}", [peak], "bytes")
        yield Figure(f"of that, weights, gradients, state and buffers, of {ranks}", [held[ranks]], "bytes")
        yield Figure(f"the rest: activations and the heap, of {ranks}", [(peak - held[ranks]) * many / 2**20], "MiB")
    yield Figure("8 ranks' peak against an eighth of one rank's", [8 * whole[8] / whole[1]], at_most=1.1)
    yield Figure("the same for what the engine holds", [8 * held[8] / held[1]], at_most=1.1)
