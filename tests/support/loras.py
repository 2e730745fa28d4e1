"""Reads a LoRA file with diffusers' keys as the simplest reader does: up times down, whatever the header says."""

import re

from safetensors.torch import load_file

DOWN = re.compile(r"\.(lora_A|lora\.down|lora_linear_layer\.down)\.weight$")


def changes_in(file):
    tensors = load_file(file)
    downs = {key: found for key in tensors if (found := DOWN.search(key))}
    return {
        key[: found.start()]: tensors[
            key[: found.start()] + found[0].replace("_A", "_B").replace("down", "up")
        ].flatten(1)
        @ tensors[key].flatten(1)
        for key, found in downs.items()
    }
