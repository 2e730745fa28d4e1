"""What the link to the GPU carries in a full-size step, and what that costs a script."""

import json
import re
import sys
from collections.abc import Iterator

import pipelines
from runs import GIB, flux_controlnet, launch, write_data

import scripts
from suite.figures import Figure
from suite.setting import Setting, output_of, program

# The trainer computes the base's modulation for this many steps at once.
WINDOW = 24
FIRST_STEPS = 3


def link_bytes(setting: Setting) -> Iterator[Figure]:
    """The bytes of a full-size FLUX ControlNet's step over the link of a stand-in GPU of 24 GiB"""
    model = pipelines.write_weights(pipelines.flux(), setting.scratch / "flux", sparse=True)
    run = flux_controlnet(model, write_data(setting.scratch / "pairs")) | {"device": "cuda", "card": "rtx-4090"}
    run |= {"host_memory": "128GiB", "validation_prompt": None, "validation_image": None}
    log = setting.scratch / "cuda.log"
    for name, place in {"as planned": None, "with no activations on the host": "none"}.items():
        totals = []
        for steps in (FIRST_STEPS, FIRST_STEPS + WINDOW):
            flags = run | {"max_train_steps": steps, "offload_activation_device": place}
            launch(flags, setting.scratch / "run", scripts.stand_in(24, log))
            totals.append(max(map(json.loads, log.read_text().splitlines()), key=lambda end: end.get("kernels", 0)))
        for way, goal in {"uploaded": 30, "downloaded": None}.items():
            moved = totals[1][f"{way}_bytes"] - totals[0][f"{way}_bytes"]
            yield Figure(f"{name}: {way} in a step", [moved / WINDOW / GIB], "GiB", at_most=goal)


def modelled_script(setting: Setting) -> Iterator[Figure]:
    """The modelled step of a LoRA script for Qwen-Image on an RTX 4090, against one with memory for everything"""
    script = [scripts.SCRIPT, "Qwen-Image", setting.scratch / "Qwen-Image"]
    output_of([sys.executable, *script, 0], {})
    resident = ["--device_memory", "1024GiB", "--offload_param_device", "none", "--offload_optimizer_device", "none"]
    seconds = []
    for flags in ([], resident):
        words = ["--dry_run", "--dry_run_steps", 5, "--card", "rtx-4090", "--host_memory", "128GiB", *flags, *script, 9]
        plan = output_of([program("dt_launch"), *words], {"DT_PYTHON": sys.executable})
        seconds.append(float(re.findall(r"^  training .* (\S+)$", plan, re.MULTILINE)[0]))
    yield Figure("step", seconds[:1], "s")
    yield Figure("step against a GPU with memory for everything", [seconds[0] / seconds[1]], at_most=1.1)
