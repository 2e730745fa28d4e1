"""Runs of both trainers on the demo's base model, which take a second or two."""

import json
import random
import shutil
import signal
from pathlib import Path

from jobs import BIN, Job, eventually
from PIL import Image
from safetensors.torch import load_file, save_file

BASE = Path(__file__).parents[2] / "examples/train_controlnet/demo/base"
ENDLESS = {"max_train_steps": 10**6, "checkpointing_steps": 10**6}


def write_images(folder, seed=0, caption="red"):
    """Four images, and beside the folder a list of them as pairs."""
    folder.mkdir(exist_ok=True)
    source = random.Random(seed)
    for i in range(4):
        Image.frombytes("RGB", (32, 32), source.randbytes(3 * 32 * 32)).save(folder / f"{i}.png")
    rows = [{"image": str(file), "conditioning_image": str(file), "text": caption} for file in sorted(folder.iterdir())]
    folder.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def changed_base(folder, change, only="", part="transformer"):
    """A copy of the base, with `change` applied to each tensor of the part whose name holds `only`."""
    shutil.copytree(BASE, folder)
    (file,) = (folder / part).glob("*.safetensors")
    save_file({name: change(value) if only in name else value for name, value in load_file(file).items()}, file)
    return folder


class DemoRun:
    """One output folder. A flag's value is True for a switch, or None to leave the flag out."""

    def __init__(self, trainer, ranks, folder):
        self.trainer, self.ranks, self.images, self.output = trainer, ranks, folder / "images", folder / "out"
        write_images(self.images)

    def command(self, **changes):
        flags = {"pretrained_model_name_or_path": BASE, "output_dir": self.output, "device": "cpu", "seed": 1}
        flags |= {"resolution": 32, "max_sequence_length": 4, "train_batch_size": 1, "lr_warmup_steps": 0}
        if self.trainer == "train_controlnet":
            flags |= {"jsonl_for_train": self.images.with_suffix(".jsonl"), "num_double_layers": 1}
            flags |= {"num_single_layers": 0}
        else:
            flags |= {"instance_data_dir": self.images, "instance_prompt": "red", "rank": 1, "center_crop": True}
        words = [BIN / "dt_launch", "--num_processes", self.ranks, self.trainer]
        for name, value in (flags | changes).items():
            words += [] if value is None else [f"--{name}"] if value is True else [f"--{name}", value]
        return words

    def run(self, status=0, through=(), **changes):
        with Job(*through, *self.command(**changes)) as job:
            assert job.finish() == status, job.output
            return job.output

    def run_with(self, event, status=0, **changes):
        """Holds a run still after its first step, while `event` happens. Returns what it printed."""
        with Job(*self.command(**{"max_train_steps": 60} | changes)) as job:
            self.await_step(1, job)
            job.signal_all(signal.SIGSTOP)
            assert not list(self.output.rglob("config.json")), "the run ended too soon"
            event()
            job.signal_all(signal.SIGCONT)
            assert job.finish() == status, job.output
            return job.output

    def validation(self):
        """The flags for one quick image."""
        flags = {"validation_prompt": "red", "validation_inference_steps": 1, "num_validation_images": 1}
        return flags | ({"validation_image": self.images / "0.png"} if self.trainer == "train_controlnet" else {})

    def steps(self):
        file = self.output / "metrics.jsonl"
        return file.read_text().count("\n") if file.exists() else 0

    def await_step(self, step, job):
        eventually(lambda: self.steps() >= step or job.process.poll() is not None, lambda: job.output)
        assert job.process.poll() is None, job.output

    def checkpoints(self):
        return sorted(int(path.name.removeprefix("checkpoint-")) for path in self.output.glob("checkpoint-*"))

    def results(self):
        return list(self.output.glob("*.safetensors"))
