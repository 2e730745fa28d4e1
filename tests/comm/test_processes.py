"""How whole processes start and end: dt::run's messages and statuses, and who starts and ends MPI."""

import os
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("DT_BUILD_DIR", Path(__file__).parents[2] / "build"))
SCENARIO = BUILD / "bin" / "comm_scenario"
# mpirun then lets every rank finish, so a rank that dt::run left behind would hang the test.
NO_HELP = {"OMPI_MCA_orte_abort_on_non_zero_status": "0"}


def play(*parts, ranks=None, env=None):
    """Runs comm_scenario with one part for each rank, or without mpirun if ranks is 0."""
    ranks = len(parts) if ranks is None else ranks
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
    command = [*(mpirun if ranks else []), SCENARIO, *parts]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {})
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=120)
        except subprocess.TimeoutExpired:
            process.terminate()  # Unlike a kill, this lets mpirun end its ranks.
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def errors(result):
    return [line.removeprefix("error: ") for line in result.stderr.splitlines() if line.startswith("error: ")]


@pytest.mark.parametrize(
    ("part", "status", "stderr"),
    [
        ("succeed", 0, ""),
        ("bad_input", 2, "error: no such column\n"),
        ("out_of_memory", 3, "error: the GPU is full\n"),
        ("torch_error", 1, "error: shapes differ\n"),
        ("throw_number", 1, "error: the program threw something that is not a std::exception\n"),
    ],
)
def test_one_process(part, status, stderr):
    result = play(part, ranks=0)
    assert (result.returncode, result.stderr) == (status, stderr)


@pytest.mark.parametrize(
    ("parts", "status", "messages"),
    [
        (["late_bad_input", "bad_input", "bad_input"], 2, ["no such column"]),
        (["bad_input_in_world"] * 2, 2, ["no such column"]),
        (
            ["bad_input", "other_input", "bad_input"],
            2,
            ["ranks 0, 2 of 3: no such column", "rank 1 of 3: no such file"],
        ),
        (["peer_failure", "out_of_memory"], 3, ["rank 1 of 2: the GPU is full"]),
        (["wait_in_world", "succeed"], 1, ["rank 0 of 2: rank 1 left while others waited for it in barrier"]),
        (["peer_failure"] * 2, 1, ["another rank failed"]),
        (["succeed", "bad_input"], 2, ["rank 1 of 2: no such column"]),
        (["wait_in_world", "fail_in_world"], 1, ["rank 1 of 2: the disk is full"]),
        (["wait_in_world", "bad_input"], 2, ["rank 1 of 2: no such column"]),
        (["out_of_memory", "busy", "peer_failure"], 3, ["rank 0 of 3: the GPU is full"]),
    ],
)
def test_each_cause_is_printed_once_and_gives_the_status(parts, status, messages):
    result = play(*parts)
    assert (result.returncode, errors(result)) == (status, messages)


def test_all_ranks_return_one_status():
    result = play("peer_failure", "out_of_memory", "succeed", env=NO_HELP)
    assert result.stdout.splitlines() == ["status 3"] * 3


def test_a_busy_rank_ends_without_the_launchers_help():
    result = play("bad_input", "busy", env=NO_HELP)
    assert errors(result) == ["rank 0 of 2: no such column"]
    assert result.stdout.splitlines() == ["status 2"]


def test_a_rank_may_finish_long_after_the_others():
    result = play("save_alone", "succeed")
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines()) == ["saved", "status 0", "status 0"]


def test_a_second_run_works_after_a_failed_one():
    result = play("run_twice", ranks=2)
    assert (result.returncode, result.stdout) == (0, "2 then 0\n" * 2)


def test_a_rank_that_exits_is_not_waited_for():
    result = play("wait_in_second_world", "report_finalize")
    assert result.returncode == 0
    assert "rank 1 left while others waited for it in barrier" in result.stdout


def test_a_crash_ends_the_job():
    assert play("wait_in_world", "crash").returncode == 9


@pytest.mark.parametrize("env", [{}, {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}], ids=["alone", "batch_script"])
def test_a_process_without_a_launcher_never_starts_mpi(env):
    assert play("report_mpi", ranks=0, env=env).stdout == "size 1 initialized 0\n"


def test_another_mpis_launcher_is_refused():
    result = play("succeed", ranks=0, env={"PMI_SIZE": "2"})
    assert result.returncode == 1
    assert "MPI sees each one alone" in result.stderr


def test_mpi_ends_with_the_process():
    result = play("report_finalize", ranks=2)
    assert (result.returncode, result.stdout) == (0, "finalized 1\n" * 2)


def test_no_rank_finalizes_if_one_exits_with_a_live_world():
    assert set(play("report_finalize", "exit_in_world").stdout.splitlines()) == {"finalized 0"}


def test_abandoning_ends_a_wait_and_skips_finalize():
    lines = play("abandon_a_wait", ranks=2).stdout.splitlines()
    assert any("stopped waiting for the other ranks" in line for line in lines)
    assert {line for line in lines if line.startswith("finalized")} == {"finalized 0"}


def test_the_programs_own_mpi_is_left_alone():
    result = play("own_mpi", ranks=2)
    assert (result.returncode, result.stdout, result.stderr) == (0, "sum 2\n" * 2, "")


def test_too_low_a_thread_level_is_named():
    result = play("own_mpi_single_thread", ranks=2)
    assert result.returncode == 1
    assert "below the thread level MPI_THREAD_MULTIPLE" in errors(result)[0]
