"""dt's ControlNet trainer beside a plain one on diffusers and accelerate."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pipelines
from runs import write_data

from suite import ROOT
from suite.contender import ENDLESS, Contender, check_agreement, race, running
from suite.figures import BenchError, Figure, ratios
from suite.setting import Setting, peer, program

#: The peer has met every pair, and cached its latents, after as many steps.
PAIRS = 4


def write_inputs(setting: Setting) -> dict[str, object]:
    """Returns the flags that both trainers take. The transformer has the size of bench_step's."""
    model, rows = setting.scratch / "pipeline", setting.scratch / "data/metadata.jsonl"
    if setting.tiny:
        model = ROOT / "examples/train_controlnet/demo/base"
    elif not model.exists():
        pipeline = pipelines.flux(narrower=4)
        pipeline["transformer"] |= {"num_layers": 3, "num_single_layers": 6}
        pipeline["text_encoder_2"] |= {"num_layers": 4}
        pipelines.write_weights(pipeline, model)
    write_data(rows.parent)
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:PAIRS]))
    return {
        "pretrained_model_name_or_path": model,
        "jsonl_for_train": rows,
        "resolution": 32 if setting.tiny else 128,
        "max_sequence_length": 4 if setting.tiny else 32,
        "num_double_layers": 1 if setting.tiny else 2,
        "num_single_layers": 0,
        "mixed_precision": "bf16",
        "learning_rate": 1e-4,
        "max_grad_norm": 1,
        "guidance_scale": 3.5,
        "seed": 42,
        "device": setting.device,
    }


def enter_both(setting: Setting, flags: dict[str, object]) -> tuple[Contender, Contender]:
    """Neither finds anything cached."""
    if "diffusers" not in setting.peers:
        raise BenchError("this row has no peer but diffusers, which --peers leaves out.")
    folder = Path(tempfile.mkdtemp(dir=setting.scratch))
    own = flags | {"output_dir": folder, "cache_dir": folder / "cache", "report_to": "none", "train_batch_size": 1}
    own |= {"max_train_steps": ENDLESS, "checkpointing_steps": ENDLESS, "lr_scheduler": "constant"}
    own |= {"offload_param_device": "cpu", "offload_optimizer_device": "cpu", "weight_cache": 0}
    command = [program("dt_launch"), "train_controlnet_flux.py", *(f"--{name}={value}" for name, value in own.items())]
    variables = {**setting.variables, "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    return (
        Contender("dt, paged", command, variables, folder, folder / "metrics.jsonl"),
        Contender("diffusers, resident", [*peer("controlnet"), json.dumps(flags, default=str)], variables, folder),
    )


def compare_steps(setting: Setting, precision: str, goal: float) -> Iterator[Figure]:
    both = ours, theirs = enter_both(setting, write_inputs(setting) | {"mixed_precision": precision})
    with running(both):
        race(both, setting.rounds, warm_up=PAIRS)
    yield from (Figure(f"{contender.name}: step", contender.seconds, "s") for contender in both)
    yield from check_agreement(ours, [theirs], 2 * PAIRS)
    yield Figure("dt's step against diffusers'", ratios(ours.seconds, theirs.seconds), at_most=goal)


def controlnet(setting: Setting) -> Iterator[Figure]:
    """A fully paged ControlNet step on one rank, beside diffusers' resident one"""
    return compare_steps(setting, "bf16", 1.0)


def controlnet_fp32(setting: Setting) -> Iterator[Figure]:
    """The same in fp32"""
    return compare_steps(setting, "no", 0.9)


def start(setting: Setting) -> Iterator[Figure]:
    """The time from the command to the end of step 1, beside that of diffusers with accelerate"""
    flags = write_inputs(setting)
    own_seconds, their_seconds = [], []
    for _ in range((setting.rounds + 1) // 2):
        both = ours, theirs = enter_both(setting, flags)
        with running(both):
            own_seconds.append(ours.turn() * len(ours.steps))
            their_seconds.append(theirs.turn() * len(theirs.steps))
        check_agreement(ours, [theirs], 1)
    yield Figure("dt: time to step 1", own_seconds, "s")
    yield Figure("diffusers: time to step 1", their_seconds, "s")
    yield Figure("dt's time to step 1 against diffusers'", ratios(own_seconds, their_seconds), at_most=0.5)
