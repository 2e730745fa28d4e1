"""What the tests of the archive and of the wheel share."""

import io
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

ROOT = Path(__file__).parents[2]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
HINTS = ("DT_PYTHON", "DT_TORCH_DIR", "VIRTUAL_ENV", "CONDA_PREFIX", "CMAKE_PREFIX_PATH", "PYTHONPATH")

SCRIPT = """
import accelerate, ctypes, dt_runtime, json, os, sys, torch
accelerator = accelerate.Accelerator()
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.5))
accelerator.backward(model(torch.tensor([3.0 * accelerator.process_index - 1])).sum())
optimizer.step()
probe_path = getattr(ctypes.CDLL(dt_runtime._C.__file__), "_ZN2dt4comm4nccl10probe_pathEv", None)
if probe_path:
    probe_path.restype = ctypes.c_char_p
print(json.dumps({
    "weight": round(model(torch.ones(1)).item(), 4),
    "stand_in": isinstance(accelerator, dt_runtime.Accelerator),
    "package": os.path.dirname(dt_runtime.__file__),
    "python": sys.prefix,
    "library_path": os.environ.get("LD_LIBRARY_PATH"),
    "probe": probe_path and probe_path().decode(),
}) + "\\n", end="")
"""


def run(*command, cwd=None, status=0, **variables):
    """Gives standard output, or all output with its spacing evened out if the command is to fail."""
    inherited = {name: value for name, value in os.environ.items() if name not in HINTS}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else " ".join((done.stdout + done.stderr).split())


def make_environment(folder):
    """A virtual environment that has the packages of this one, without a second copy of them."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "shared.pth").write_text("".join(f"{path}\n" for path in sys.path if path.endswith("-packages")))
    return packages


def other_torch(folder, version):
    """As much of a torch package as dt looks at before it loads one."""
    (folder / "share/cmake/Torch").mkdir(parents=True)
    (folder / "share/cmake/Torch/TorchConfigVersion.cmake").write_text(f'set(PACKAGE_VERSION "{version}")\n')
    (folder / "__init__.py").touch()
    return folder


def check_trains_controlnet(launcher, folder, **variables):
    """On parquet, which takes dt_parquet and its libraries."""
    picture = io.BytesIO()
    Image.effect_noise((32, 32), 64).save(picture, "PNG")
    image = {"bytes": picture.getvalue(), "path": "a.png"}
    (folder / "data").mkdir()
    rows = [{"image": image, "conditioning_image": image, "text": "a red circle"}] * 4
    pq.write_table(pa.Table.from_pylist(rows), folder / "data/train.parquet")
    flags = [
        f"--pretrained_model_name_or_path={ROOT}/examples/train_controlnet/demo/base",
        *("--train_data_dir=data", "--cache_dir=cache", "--output_dir=output", "--resolution=32"),
        *("--train_batch_size=1", "--max_train_steps=2", "--num_double_layers=1", "--num_single_layers=0"),
    ]
    run(*MPIRUN, launcher, "train_controlnet", *flags, cwd=folder, **variables)
    steps = [json.loads(line) for line in (folder / "output/metrics.jsonl").read_text().splitlines()]
    assert [(step["step"], step["grad_norm"] > 0) for step in steps] == [(1, True), (2, True)]


def check_runs_a_script(launcher, folder, *, package, python, programs, **variables):
    """The ranks' gradients are -1 and 2, so only their mean takes both weights to -0.5."""
    (folder / "train.py").write_text(SCRIPT)
    output = run(*MPIRUN, launcher, "--zero_stage=3", "train.py", cwd=folder, LD_LIBRARY_PATH="/mine", **variables)
    probe = programs / "dt_nccl_probe"
    expected = {"weight": -0.5, "stand_in": True, "package": str(package), "python": str(python)}
    expected |= {"library_path": "/mine", "probe": str(probe) if probe.exists() else None}
    assert [json.loads(line) for line in output.splitlines() if line.startswith("{")] == [expected] * 2
