"""The launcher as real processes. launch_probe is dt_launch with a built-in program that prints what it was given."""

import json
import os
import pty
import shutil
import subprocess
import venv
from contextlib import ExitStack
from pathlib import Path

import pytest

BIN = Path(os.environ.get("DT_BUILD_DIR", Path(__file__).parents[2] / "build")).resolve() / "bin"
PROBE = BIN / "launch_probe"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
CPUS = sorted(os.sched_getaffinity(0))
CORES = {Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in CPUS}

needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="there is one core, so nothing to share out")


def run(*command, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=120, check=False
    )


def ranks(*command, **variables):
    result = run(*command, **variables)
    assert result.returncode == 0, result.stderr
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda rank: rank["rank"])


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_alone_it_is_one_rank_and_flags_beat_variables():
    (rank,) = ranks(PROBE, "--zero_stage=3", "probe", DT_ZERO_STAGE="1")
    assert (rank["zero_stage"], rank["cpus"]) == (3, CPUS)


def test_a_rehearsal_runs_in_its_own_process_and_reads_files_as_the_job_did(tmp_path):
    (tmp_path / "ds.json").write_text('{"train_batch_size": 32, "train_micro_batch_size_per_gpu": 2}')
    flags = ["--num_machines=2", "--deepspeed_config_file=ds.json", "probe", "--dry_run"]
    result = run(PROBE, *flags, cwd=tmp_path, DT_REHEARSAL="1", DT_LAUNCH_RANKS="8", PATH=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    given = json.loads(result.stdout)["given"]
    assert (given["gradient_accumulation_steps"], given["dry_run"]) == ("2", "1")


def test_ranks_that_it_starts_get_every_word_as_typed():
    prompts = ["a b", ":", "", "-mca", "x", "y", "$HOME; 'q' \"d\"", "+"]
    started = ranks(PROBE, "--num_processes", "3", "probe", "--zero_stage=2", "--prompts", *prompts)
    assert [(rank["rank"], rank["zero_stage"], rank["prompts"]) for rank in started] == [
        (i, 2, prompts) for i in range(3)
    ]


@needs_two_cores
@pytest.mark.parametrize("start", [[*MPIRUN, "-np", "2", PROBE], [PROBE, "--num_processes=2"]], ids=["mpirun", "own"])
def test_ranks_share_the_cores_out(start):
    first, second = ranks(*start, "probe")
    assert sorted(first["cpus"] + second["cpus"]) == CPUS
    assert first["threads"] == second["threads"] <= len(CORES) // 2


@needs_two_cores
@pytest.mark.parametrize("variables", [{}, {"OMP_PROC_BIND": "true"}], ids=["plain", "pinned_by_openmp"])
def test_mpiruns_single_core_is_widened_even_through_a_wrapper(tmp_path, variables):
    wrapper = script(tmp_path / "wrapper", '"$@"; exit $?')
    (alone,) = ranks(PROBE, "probe")
    (rank,) = ranks(*MPIRUN, "-np", "1", wrapper, PROBE, "probe", **variables)
    assert (rank["cpus"], rank["threads"]) == (CPUS, alone["threads"])


@needs_two_cores
def test_the_users_binding_and_threads_stand():
    (rank,) = ranks(*MPIRUN, "--bind-to", "hwthread", "-np", "1", PROBE, "probe")
    assert (len(rank["cpus"]), rank["threads"]) == (1, 1)
    (rank,) = ranks(*MPIRUN, "-np", "1", PROBE, "probe", OMP_NUM_THREADS="1")
    assert (rank["cpus"], rank["threads"]) == (CPUS, 1)


@pytest.mark.parametrize("start", [[*MPIRUN, "-np", "2", PROBE], [PROBE, "--num_processes=2"]], ids=["mpirun", "own"])
def test_ranks_stay_within_taskset(start):
    started = ranks("taskset", "-c", str(CPUS[-1]), *start, "probe")
    assert [(rank["cpus"], rank["threads"]) for rank in started] == [(CPUS[-1:], 1)] * 2


def test_a_program_of_ones_own_gets_settings_arguments_and_its_status(tmp_path):
    script(tmp_path / "probe", 'echo "$OMPI_COMM_WORLD_RANK $DT_ZERO_STAGE $DT_DEVICE_MEMORY [$1] [$2]"; exit $3')
    command = [PROBE, "--zero_stage=3", "--device_memory", "8G", "probe", "--help", "a : b"]
    assert run(*command, "7", cwd=tmp_path).returncode == 7
    result = run(PROBE, "--num_processes=2", *command[1:], "0", cwd=tmp_path)
    assert sorted(result.stdout.splitlines()) == [f"{rank} 3 8G [--help] [a : b]" for rank in range(2)]


def test_a_file_that_cannot_run_is_refused(tmp_path):
    (tmp_path / "data").touch()
    result = run(PROBE, "data", cwd=tmp_path)
    assert result.returncode == 2
    assert "chmod" in result.stderr


@pytest.mark.parametrize("words", [["mine.py"], ["train_probe_flux.py"], ["-m", "probe"], ["--module", "a.b"]])
def test_each_rank_hands_a_script_or_module_to_python(tmp_path, words):
    (tmp_path / "mine.py").touch()
    (tmp_path / "train_probe_flux.py").touch()
    python = script(tmp_path / "python", 'IFS="|"; echo "$OMPI_COMM_WORLD_RANK $DT_ZERO_STAGE $*"')
    flags = ["--num_processes=2", "--zero_stage=3"]
    result = run(PROBE, *flags, *words, "--help", "a : b", cwd=tmp_path, DT_PYTHON=str(python))
    given = "|".join(words).replace("--module", "-m")
    assert sorted(result.stdout.splitlines()) == [f"{rank} 3 -m|dt_runtime|{given}|--help|a : b" for rank in range(2)]


def test_no_python_runs_a_script_by_its_first_line(tmp_path):
    result = run(PROBE, "--no_python", script(tmp_path / "mine.py", "echo shell"))
    assert (result.stdout, result.stderr) == ("shell\n", "")


def test_the_first_python_with_torch_gets_the_launchers_own_package(tmp_path):
    launcher = tmp_path / "build/bin/dt_launch"
    launcher.parent.mkdir(parents=True)
    shutil.copy(PROBE, launcher)
    package = tmp_path / "build/python/dt_runtime"
    package.mkdir(parents=True)
    (package / "__main__.py").write_text("import os, sys; print(sys.prefix, os.environ['PYTHONPATH'])")
    for name in ("bare", "full"):
        venv.create(tmp_path / name, symlinks=True)
    (torch := next(tmp_path.glob("full/lib/*/site-packages")) / "torch").mkdir()
    (torch / "__init__.py").write_text("raise SystemExit('too slow to import for this')")
    variables = {"VIRTUAL_ENV": f"{tmp_path}/bare", "CONDA_PREFIX": f"{tmp_path}/full", "PYTHONPATH": "mine"}
    result = run(launcher, "-m", "any", DT_PYTHON="", **variables)
    assert result.stdout == f"{tmp_path}/full {package.parent}:mine\n", result.stderr


def test_a_missing_python_is_named(tmp_path):
    result = run(PROBE, "-m", "any", DT_PYTHON=str(tmp_path / "python"))
    assert result.returncode == 2
    assert f"cannot run {tmp_path}/python" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["probe", "--zero_stag=1"], 2, "Did you mean --zero_stage?"),
        (["--num_processes=3", "probe"], 2, "mpirun started 2 ranks"),
        (["probe", "--refuse"], 2, "the probe refuses"),
        (["train_probe_flux.py"], 0, "the built-in probe runs"),
        (["probe", "--help"], 0, "--learning_rate"),
    ],
)
def test_ranks_say_a_thing_once(arguments, status, text):
    result = run(*MPIRUN, "-np", "2", PROBE, *arguments)
    assert result.returncode == status
    assert (result.stdout + result.stderr).count(text) == 1


def test_ranks_learn_whether_the_launcher_is_on_a_terminal(tmp_path):
    command = [PROBE, "--num_processes=2", script(tmp_path / "tell", 'echo "$DT_LAUNCH_TERMINAL" >> "$0.txt"')]
    assert run(*command, DT_LAUNCH_TERMINAL="1").returncode == 0
    with ExitStack() as stack:
        _, terminal = (stack.enter_context(open(end, "wb")) for end in pty.openpty())
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=terminal, timeout=120, check=True)
    assert (tmp_path / "tell.txt").read_text().split() == ["0", "0", "1", "1"]


def test_a_missing_mpirun_is_named(tmp_path):
    result = run(PROBE, "--num_processes=2", "probe", PATH=str(tmp_path))
    assert result.returncode == 2
    assert "cannot run mpirun" in result.stderr


def test_help_lists_programs_and_flags():
    text = run(PROBE, "--help").stdout
    assert "probe  Prints what it was given." in text
    assert "--offload_param_device" in text
