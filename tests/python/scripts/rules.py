"""Trains with Adafactor and Prodigy in many layouts, beside transformers' and prodigyopt's own.

Usage: rules.py FOLDER RANKS. Each layout also resumes the checkpoint of another, which RANKS ranks saved in FOLDER.
"""

import os
import sys
from pathlib import Path

import dt_runtime as dt
import prodigyopt
import pytest
import torch
from transformers.optimization import Adafactor

FOLDER, SAVING_RANKS = Path(sys.argv[1]), sys.argv[2]
# Shards, pieces and the disk's windows cut these within rows, between rows and between matrices.
SHAPES = {
    "matrix": (37, 53),
    "wide": (2, 900),
    "kernels": (16, 9, 3, 3),
    "points": (40, 30, 1, 1),
    "stack": (3, 20, 31),
    "bias": (700,),
    "rare": (24, 40),
    "scalar": (),
    "zeros": (30, 20),
    "large": (300, 901),
}
FIRST_GROUP = ["matrix", "wide", "kernels", "large"]
GROUPS = [FIRST_GROUP, [name for name in SHAPES if name not in FIRST_GROUP]]
DECAYS = [0.1, 0.0]
# The first step is a warmup's, and the gradient of the fifth is not finite.
RATES = [0.0, 0.5, 1.0, 1.0, 1.0, 1.0, 0.7, 0.4]
OVERFLOWS, SAVED_AFTER, MAX_NORM = 4, 4, 4.0
PARTS = 4

SCRIPTS = {"use_bias_correction": True, "safeguard_warmup": True, "d_coef": 30.0, "d0": 1e-3}
COUPLED = {"decouple": False, "beta3": 0.8, "d_coef": 4.0, "d0": 1e-3, "eps": 1e-3}
RULES = {
    "adafactor": (0.02, dt.Adafactor, lambda groups: Adafactor(groups, scale_parameter=False, relative_step=False)),
    "prodigy": (1.0, lambda **own: dt.Prodigy(**SCRIPTS, **own), lambda groups: prodigyopt.Prodigy(groups, **SCRIPTS)),
    "coupled": (1.0, lambda **own: dt.Prodigy(**COUPLED, **own), lambda groups: prodigyopt.Prodigy(groups, **COUPLED)),
}
ON_DEVICE = {"offload_optimizer_device": "none", "offload_param_device": "none"}
ON_DISK = {"offload_optimizer_device": "nvme", "nvme_path": FOLDER}
# Autograd counts the devices at its first backward, so the simulated one comes first.
LAYOUTS = [
    {"device": "sim", "zero_stage": 0, "mixed_precision": "bf16", **ON_DEVICE},
    {"device": "cpu", "bucket_size": "8KiB"},
    {"device": "cpu", "zero_stage": 1, "gradient_accumulation_steps": 2, **ON_DEVICE},
    {"device": "sim", "zero_stage": 2, "mixed_precision": "fp16", "gradient_accumulation_steps": 2},
    {"device": "sim", "bucket_size": "16KiB", "offload_optimizer_device": "none"},
    {"device": "sim", "bucket_size": "4KiB", "offload_optimizer_device": "none", "mixed_precision": "bf16"},
    {"device": "sim", "bucket_size": "8KiB", "mixed_precision": "bf16", "offload_param_device": "nvme", **ON_DISK},
    {"device": "cpu", "bucket_size": "64KiB", "zero_stage": 0, **ON_DISK},
]


def draw(shape, most, seed):
    return torch.randint(-most, most + 1, shape, generator=torch.Generator().manual_seed(seed)).float()


def first_weights():
    weights = {name: draw(shape, 64, 0) / 512 for name, shape in SHAPES.items()}
    weights["zeros"].zero_()
    return {name: torch.nn.Parameter(values) for name, values in weights.items()}


def draw_gradients(step):
    """In parts, for the ranks and micro-batches. Any mean of those is exact in 16 bits, so one reference serves all."""
    gradients = {}
    for name, shape in SHAPES.items():
        if name != "rare" or step in (2, 3, 6):
            rows = 2 ** draw((*shape[:-1], 1)[: len(shape)], 1, 1)
            parts = draw(shape, 3, 2) + draw((PARTS, *shape), 4, 3 + step)
            gradients[name] = parts * rows * 2.0 ** (step % 3 - 10)
    if step == OVERFLOWS:
        gradients["bias"][0, 5] = torch.inf
    return gradients


GRADIENTS = [draw_gradients(step) for step in range(len(RATES))]


def train_reference(rule):
    peak, _, make = RULES[rule]
    weights = first_weights()
    groups = zip(GROUPS, DECAYS, strict=True)
    optimizer = make([{"params": [weights[name] for name in names], "weight_decay": decay} for names, decay in groups])
    for step, rate in enumerate(RATES):
        for name, weight in weights.items():
            weight.grad = GRADIENTS[step][name].mean(0) if name in GRADIENTS[step] else None
        for group in optimizer.param_groups:
            group["lr"] = peak * rate
        if torch.nn.utils.clip_grad_norm_(weights.values(), MAX_NORM).isfinite():
            optimizer.step()
    assert optimizer.param_groups[0].get("d", 1) > 3e-3, "Prodigy's estimate has hardly grown"
    return weights


def prepare(engine, make):
    weights = first_weights()
    groups = [
        dt.ParameterGroup([weights[name] for name in names], make(weight_decay=decay))
        for names, decay in zip(GROUPS, DECAYS, strict=True)
    ]
    optimizer = engine.prepare([dt.TrainedModel(weights)], groups)
    optimizer.set_max_grad_norm(MAX_NORM)
    return weights, optimizer


def set_rates(optimizer, *rates):
    for group, rate in enumerate(rates):
        options = optimizer.options(group)
        options.lr = rate
        optimizer.set_options(options, group)


def take_step(engine, weights, optimizer, step):
    micro_batches = engine.config.gradient_accumulation_steps
    for micro_batch in range(micro_batches):
        loss = 0
        for name, parts in GRADIENTS[step].items():
            own = parts.chunk(engine.world_size)[engine.rank].chunk(micro_batches)[micro_batch].mean(0)
            loss = loss + (weights[name].float() * own.to(engine.device)).sum()
        engine.backward(loss)
        result = optimizer.step()
    assert result.skipped == (step == OVERFLOWS)


def assert_alike(actual, expected, what):
    for name, start in first_weights().items():
        error, moved = (actual[name] - expected[name]).abs().max(), (expected[name] - start).abs().max()
        assert error < 2e-5 * moved, f"{what}: {name} moved by {moved}, and is off by {error}"


def check_layouts(rule, layouts):
    peak, make, _ = RULES[rule]
    expected = train_reference(rule)
    for number, layout in enumerate(layouts):
        with dt.Engine(dt.Config(**layout)) as engine:
            weights, optimizer = prepare(engine, make)
            for step, rate in enumerate(RATES):
                set_rates(optimizer, peak * rate, peak * rate)
                take_step(engine, weights, optimizer, step)
                if step + 1 == SAVED_AFTER:  # The next steps run while it is written.
                    saving = dt.save_checkpoint(engine, FOLDER / f"{rule}-{engine.world_size}-{number}")
            saving.wait()
            assert_alike(engine.weights(weights), expected, f"{rule} in {layout}")

            other = FOLDER / f"{rule}-{SAVING_RANKS}-{max(number - 1, 0)}"
            dt.Checkpoint.open(other, engine).restore(engine)
            for step in range(SAVED_AFTER, len(RATES)):
                set_rates(optimizer, peak * RATES[step], peak * RATES[step])
                take_step(engine, weights, optimizer, step)
            assert_alike(engine.weights(weights), expected, f"{rule} in {layout}, from {other.name}")


def check_adafactors_memory_and_refusals():
    with dt.Engine(dt.Config(device="sim", **ON_DEVICE)) as engine:
        weights, _ = prepare(engine, dt.Adafactor)
        assert 0 < engine.memory().device["optimizer state"] < weights["large"].nbytes / 50
        with pytest.raises(dt.InputError, match="optimizer prodigy, and this run's is adafactor"):
            dt.Checkpoint.open(FOLDER / f"prodigy-{engine.world_size}-0", engine).restore(engine)
        for options, message in [
            (dt.OptimizerOptions(rule="prodigy", state="8bit"), "8-bit state. Leave its `state` at fp32"),
            (dt.OptimizerOptions(rule="adafactor"), "Adafactor has no betas"),
            (dt.Prodigy(beta3=1), "beta3 is 1"),
        ]:
            with pytest.raises(dt.InputError, match=message):
                engine.prepare(first_weights(), options)


def check_prodigys_groups():
    with dt.Engine(dt.Config(device="cpu")) as engine:
        weights, optimizer = prepare(engine, RULES["prodigy"][1])
        take_step(engine, weights, optimizer, 0)
        before = dict(engine.weights(weights))
        set_rates(optimizer, 0, 1)
        take_step(engine, weights, optimizer, 1)
        after = engine.weights(weights)
        assert after["matrix"].equal(before["matrix"])
        assert not after["bias"].equal(before["bias"])
        set_rates(optimizer, 0.5, 1)
        with pytest.raises(dt.InputError, match=r"learning rates 1 and 0\.5"):
            take_step(engine, weights, optimizer, 2)


ALONE = "OMPI_COMM_WORLD_SIZE" not in os.environ
check_layouts("adafactor", LAYOUTS[::3] if ALONE else LAYOUTS)
check_layouts("prodigy", LAYOUTS[::3] if ALONE else LAYOUTS[::2])
check_layouts("coupled", LAYOUTS[4:5] if ALONE else LAYOUTS[1::2])
check_adafactors_memory_and_refusals()
check_prodigys_groups()
