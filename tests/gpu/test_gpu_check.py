"""scripts/gpu-check, in a copy of the project where the card, the tools and the built programs are shell scripts."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MIB = 1 << 20

TOOLS = {
    "nvidia-smi": 'case $1 in --query-gpu=index) seq 0 $((CARDS - 1)) ;; topo) echo "GPU0 X PHB" ;; *) echo T4 ;; esac',
    "cmake": 'echo "-- LibTorch: (CUDA and NCCL: ON)"',
    "mpirun": '[ "$1" = --version ] || { shift 6; exec "$@"; }',
    "apt-get": "exit 100",
    "sudo": 'exec "$@"',
    "dpkg-query": "exit 1",
}
PYTEST = '[ "$1" = -c ] || echo "PASSED tests/examples/test_demo.py::test_it[cuda]"'


def trainer(card_peak=1100 * MIB, card_loss=0.25):
    return f"""
        peak={1000 * MIB} loss=0.25
        [ "$3" = sim ] || peak={card_peak} loss={card_loss}
        mkdir -p "$5"
        printf '{{"loss": %s, "seconds": 0.1, "peak_device_bytes": %s}}\\n' 1 1 $loss $peak >"$5/metrics.jsonl"
    """


def passes(*tests):
    return "".join(f'echo "[       OK ] {test} (1 ms)"\n' for test in tests)


PROGRAMS = {
    "comm_cuda_test": passes("Conformance.Sums/Nccl", "Conformance.Sums/SharedCard"),
    "runtime_test": passes("Matrix/Parity.Matches/accelerator_stage3"),
    "dt_launch": trainer(),
    "models_probe": "",
}


class Project:
    def __init__(self, root):
        self.root = root
        shutil.copytree(ROOT / "scripts", root / "scripts")
        shutil.copytree(ROOT / "requirements", root / "requirements")
        self.torch = self.add_torch("wheels/torch")
        for name, body in TOOLS.items():
            self.script(f"tools/{name}", body)
        for name, body in PROGRAMS.items():
            self.program(name, body)
        self.bench_row("step", "echo 1.13x")
        # With no site-packages, it finds no torch or pytest but those of the test.
        self.script("tools/python3", f'exec "{Path(sys.executable).resolve()}" -S "$@"')
        self.environment = {
            "PATH": f"{root}/tools:{os.defpath}",
            "PYTHONPATH": str(self.torch.parent),
            "CALLS": str(root / "calls"),
            "CARDS": "1",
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
        self.script(".venv/bin/python", f'if [ "$2 $3" = "suite {name}" ]; then {body}; fi\n{PYTEST}')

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


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "a project")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "what the test waits for did not happen within a minute"
        time.sleep(0.02)


def has_ended(pid_file):
    try:
        return ") Z " in Path(f"/proc/{int(pid_file.read_text())}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_whole_run_passes_and_installs_nothing(project):
    project.run(status=0, CARDS="3", NCCL_DEBUG="WARN")
    assert list(project.verdicts.values()) == ["passed"] * 17
    for fact in ("2.11.0+cu130", "T4", "GPU0 X PHB", "NCCL_DEBUG=WARN", "1.13x", "1100 MiB on the card, 1000 sim"):
        assert fact in project.report
    assert not project.calls("apt-get")
    assert any("-m suite controlnet --device cuda" in call for call in project.calls("python"))


def test_ranks_get_the_cards_that_the_user_chose(project):
    project.run("runtime", status=0, CARDS="4", CUDA_VISIBLE_DEVICES="3,1,2")
    calls = [call.split() for call in project.calls("mpirun")]
    assert [(call[1], call[2], call[8]) for call in calls] == [
        ("[3", "cuda]", "1"),
        ("[3", "cuda]", "2"),
        ("[3,1,2", "cuda]", "3"),
    ]
    assert not project.calls("cmake")


def test_what_the_machine_cannot_do_is_skipped_with_the_reason(project):
    project.script(".venv/bin/python", "exit 1")
    (project.torch.parent / "sitecustomize.py").write_text("import sys; sys.modules['diffusers'] = None")
    project.run("comm", "models", status=0)
    assert project.verdicts["models"] == "skipped"
    assert project.verdicts["comm, a rank on each card"] == "skipped"
    assert "NCCL needs two cards" in project.report


@pytest.mark.parametrize(
    ("answer", "variables", "cause"),
    [
        ("echo No devices were found; exit 6", {}, "No devices were found"),
        ("", {}, "lists none"),
        ("echo 0", {"CUDA_VISIBLE_DEVICES": ""}, "hides them all"),
        ("echo 0", {"CUDA_VISIBLE_DEVICES": "-1,0"}, "hides them all"),
    ],
)
def test_without_a_card_it_fails_at_once(project, answer, variables, cause):
    project.script("tools/nvidia-smi", answer)
    output = project.run(status=1, **variables)
    assert "no NVIDIA card" in output
    assert cause in output
    assert not project.calls("cmake")


def test_a_failure_is_reported_and_later_steps_run(project):
    project.program("comm_cuda_test", "echo 'a.cpp:7: Failure'; echo the cause; seq 1000 2000; exit 1")
    (project.root / "build-gpu/bin/runtime_test").unlink()
    project.run(status=1)
    assert project.verdicts["comm, 1 rank"] == project.verdicts["runtime, 1 rank"] == "FAILED"
    assert project.verdicts["demo"] == "passed"
    assert "runtime_test has not been built" in project.report
    assert "\nthe cause\n" in project.report
    assert "\n2000\n" in project.report
    assert "\n1500\n" not in project.report


def test_a_suite_that_skips_the_gpu_fails(project):
    project.program("comm_cuda_test", passes("Conformance.Sums/SharedCard") + "echo '[  SKIPPED ] Conformance.A/Nccl'")
    project.run("comm", status=1, CARDS="2")
    assert list(project.verdicts.values()) == ["FAILED", "passed", "FAILED"]


def test_the_trainers_tests_do_not_count_where_cuda_fails(project):
    project.program("dt_launch", "echo --device cuda cannot be used; exit 2")
    assert "cannot be used" in project.run("trainer", status=1)


def test_a_run_that_never_uses_the_gpu_is_no_pass(project):
    assert "no test ran on a GPU" in project.run("build", status=3)


@pytest.mark.parametrize(
    ("card", "complaint"),
    [
        ({"card_peak": 1379 * MIB}, "the peaks differ"),
        ({"card_peak": 899 * MIB}, "the peaks differ"),
        ({"card_peak": "null"}, "did not report"),
        ({"card_loss": 0.26}, "the losses differ"),
    ],
)
def test_a_card_that_departs_from_the_simulator_fails(project, card, complaint):
    project.program("dt_launch", trainer(**card))
    project.run("peaks", status=1)
    assert complaint in project.report


def test_a_demo_that_learns_nothing_fails(project):
    project.program("dt_launch", trainer(card_loss=1))
    assert "learnt nothing" in project.run("demo", status=1)


def test_libtorch_is_taken_from_the_prefix_path_then_venv_then_python(project):
    project.run("build", status=3, CMAKE_PREFIX_PATH="/nowhere")
    venv = project.add_torch(".venv/lib/python3.12/site-packages/torch")
    project.run("build", status=3)
    named = project.add_torch("libtorch")
    (named / "share/cmake").mkdir(parents=True)
    project.run("build", status=3, CMAKE_PREFIX_PATH=f"/nowhere:{named}/share/cmake")
    configured = [call for call in project.calls("cmake") if "--build" not in call]
    for call, torch in zip(configured, (project.torch, venv, named), strict=True):
        assert f"-DCMAKE_PREFIX_PATH={torch} " in call


def test_dt_torch_dir_beats_them_as_it_does_in_cmake(project):
    named = project.add_torch("libtorch")
    project.run("build", status=3, DT_TORCH_DIR=str(named), CMAKE_PREFIX_PATH=str(project.torch))
    assert f"in {named}\n" in project.report
    assert f"-DCMAKE_PREFIX_PATH={named} " in project.calls("cmake")[0]


def test_packages_are_installed_when_configuring_fails(project):
    project.script("tools/apt-get", f'touch "{project.root}/installed"')
    project.script("tools/cmake", f'[ -e "{project.root}/installed" ] && {TOOLS["cmake"]}')
    project.run("build", status=3)
    assert "libopenmpi-dev" in project.calls("apt-get")[-1]


def test_a_libtorch_without_cuda_fails_the_build(project):
    project.script("tools/cmake", 'echo "-- LibTorch: (CUDA and NCCL: OFF)"')
    assert "has no CUDA" in project.run("build", status=1)


def test_a_check_that_hangs_is_ended_with_its_children(project):
    project.bench_row("step", 'sleep 600 & echo $! >"$CALLS.pid"; wait')
    project.run("bench", "--timeout", "3", status=1)
    assert list(project.verdicts.values()) == ["FAILED", "passed", "passed", "passed"]
    assert "ran out of time" in project.report
    wait_until(lambda: has_ended(project.root / "calls.pid"))


def test_a_run_that_is_stopped_leaves_a_report_and_no_process(project):
    project.bench_row("step", 'echo so far; echo $$ >"$CALLS.new"; mv "$CALLS.new" "$CALLS.pid"; exec sleep 600')
    process = project.start("demo", "bench")
    wait_until((project.root / "calls.pid").exists)
    assert project.verdicts == {"demo": "passed", "bench, step": "UNFINISHED"}
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert process.returncode == 1
    assert "so far" in project.report
    assert has_ended(project.root / "calls.pid")


def test_the_report_keeps_secrets_out(project):
    project.bench_row("step", 'echo "$HF_TOKEN https://me:hunter2@example.invalid $HOME/x"; printf "\\377"; exit 1')
    project.run("bench", status=1, HF_TOKEN="hf_abcdef", HOME="/home/ada", PLAN="private", NCCL_KEY="ghijklm")
    assert "[hidden] https://[hidden]@example.invalid ~/x" in project.report
    for secret in ("hf_abcdef", "hunter2", "/home/ada", "private", "ghijklm"):
        assert secret not in project.report


def test_the_report_goes_where_it_is_told(project):
    project.run("demo", "--report", "new/report.txt", status=0)
    assert "Passed." in (project.root / "tools/new/report.txt").read_text()
    assert "cannot write" in project.run("--report", ".", status=1)
    assert "no step 'dmeo'" in project.run("dmeo", status=2)
