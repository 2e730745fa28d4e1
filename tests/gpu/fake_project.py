"""A copy of the project in which the driver, the tools and the built programs are fakes, mostly shell scripts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MIB = 1 << 20
GIB = 1 << 30

DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
int cuInit(int flags) { return atoi(getenv("CARDS")) ? 0 : 100; }
int cuDeviceGetCount(int* count) { *count = atoi(getenv("CARDS")); return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "%s", getenv("CARD_NAME")); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = atol(getenv("CARD_GIB")) << 30; return 0; }
"""
TOOLS = {
    "nvidia-smi": 'case "$*" in topo*) echo "GPU0 X PHB" ;; *utilization*) echo 81 ;; *) echo 580.65 ;; esac',
    "cmake": 'echo "-- LibTorch: (CUDA and NCCL: ON)"',
    "mpirun": '[ "$1" = --version ] || { shift 6; OMPI_COMM_WORLD_RANK=1 exec "$@"; }',
    "apt-get": "exit 100",
    "sudo": 'exec "$@"',
    "dpkg-query": "exit 1",
}
# The place of distil.py's record is the last argument but one.
DISTIL = """
    for word; do file=$last last=$word; done
    echo '{{"device": "{device}", "loss": [2, {loss}], "norm": [1, 1], "weights": [3, {weight}]}}' >"$file"
"""
PYTHON = f"""
    case "$*" in
    -c*) ;;
    *distil.py*) {DISTIL.format(device="cuda", loss=1, weight=4)} ;;
    *flux_weights.py*) mkdir "$3" ;;
    *lora_script.py*) [ -z "$ACCELERATE_USE_DEEPSPEED" ] && printf 'step: %s s\\n' 9 9 "${{FSDP_VERSION:-1}}" ;;
    *) echo "PASSED tests/examples/test_demo.py::test_it[cuda]" ;;
    esac
"""


def communicate(transport):
    return f'echo "dt: the ranks communicate over {transport}"\n'


def launcher(card_peak=1100 * MIB, card_loss=0.25, fits="true", transport="NCCL 2.28", **script):
    return f"""
        case "$*" in *distil.py*) {DISTIL.format(**{"device": "cuda", "loss": 1, "weight": 4} | script)} exit ;; esac
        case "$*" in *lora_script.py*) printf 'step: %s s\\n' 9 9 1.05; exit ;; esac
        case "$*" in *"--offload_param_device none"*) seconds=0.5 ;; *) seconds=0.75 ;; esac
        [ -z "$OMPI_COMM_WORLD_RANK" ] || seconds=1
        {communicate(transport)}
        peak={1000 * MIB} loss=0.25
        [ "$3" = sim ] || peak={card_peak} loss={card_loss}
        until [ "$1" = --output_dir ]; do shift; done
        mkdir -p "$2"
        touch "$2/result.safetensors"
        echo '{{"fits": {fits}, "peak_device_bytes": {GIB}, "peak_host_bytes": {GIB},' \
            '"seconds_per_step": 2.5, "card": "t4"}}' >"$2/plan.json"
        printf '{{"loss": %s, "seconds": %s, "peak_device_bytes": %s}}\\n' \
            1 9 1 1 9 1 $loss $seconds $peak >"$2/metrics.jsonl"
    """


def passes(*tests):
    return "".join(f'echo "[       OK ] {test} (1 ms)"\n' for test in tests)


PROGRAMS = {
    "comm_cuda_test": passes("Conformance.Sums/Nccl", "Conformance.Sums/SharedCard"),
    "runtime_cuda_test": communicate("NCCL 2.28")
    + passes("Matrix/Parity.Matches/accelerator_stage3", "FusedUpdate.GivesThemAtFullLoad")
    + "echo 'rate of 8bit: 150 G parameters'",
    "dt_launch": launcher(),
    "models_probe": "",
}


class Project:
    def __init__(self, root, driver):
        self.root = root
        for folder in ("scripts", "requirements", "bench/fitting"):
            shutil.copytree(ROOT / folder, root / folder)
        self.torch = self.add_torch("wheels/torch")
        for name, body in TOOLS.items():
            self.script(f"tools/{name}", body)
        for name, body in PROGRAMS.items():
            self.program(name, body)
        self.bench_row("step", "echo 1.13x")
        # With no site-packages, it finds no torch or pytest but those of the test.
        self.script("tools/python3", f'exec "{Path(sys.executable).resolve()}" -S "$@"')
        (root / "meminfo").write_text(f"MemAvailable: {128 << 20} kB\n")
        self.environment = {
            "DT_TEST_MEMINFO": str(root / "meminfo"),
            "PATH": f"{root}/tools:{os.defpath}",
            "PYTHONPATH": str(self.torch.parent),
            "CALLS": str(root / "calls"),
            "LD_LIBRARY_PATH": str(driver.parent),
            "CARDS": "1",
            "CARD_NAME": "Tesla T4",
            "CARD_GIB": "80",
        }

    def add_torch(self, path):
        (self.root / path / "lib").mkdir(parents=True)
        (self.root / path / "lib/libtorch_cpu.so").touch()
        (self.root / path / "version.py").write_text("__version__ = '2.11.0+cu130'\n")
        return self.root / path

    def script(self, path, body):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        record = 'echo "${0##*/} [${CUDA_VISIBLE_DEVICES-all} $DT_TEST_DEVICE] $*" >>"$CALLS"'
        file.write_text(f"#!/bin/sh\n{record}\n{body}\n")
        file.chmod(0o755)

    def program(self, name, body):
        self.script(f"build-gpu/bin/{name}", body)

    def bench_row(self, name, body):
        self.script(".venv/bin/python", f'if [ "$2 $3" = "suite {name}" ]; then {body}; fi\n{PYTHON}')

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [self.root / "scripts/gpu-check", *arguments],
            cwd=self.root / "tools",
            env={**self.environment, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, status, **variables):
        process = self.start(*arguments, **variables)
        output = process.communicate(timeout=300)[0]
        assert process.returncode == status, output
        return output

    def calls(self, name):
        lines = (self.root / "calls").read_text().splitlines()
        return [line for line in lines if line.startswith(f"{name} ") and "--version" not in line]

    @property
    def report(self):
        return (self.root / "build-gpu/report.md").read_text()

    @property
    def verdicts(self):
        rows = [line.split(" | ") for line in self.report.splitlines() if line.startswith("| ")][2:]
        return {row[0][2:]: row[1] for row in rows}
