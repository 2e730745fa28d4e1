"""A rank dies or stalls in the middle of training: the job ends, names it and the cause, and leaves no process."""

import re
import signal
import time

import pytest
from jobs import MPIRUN, TRAINER, Job, require_namespaces


def trainer(fault, rank=0, ranks=2, **variables):
    return Job(*MPIRUN, "-np", ranks, TRAINER, fault, rank, **variables)


@pytest.mark.parametrize(
    ("fault", "rank", "status", "message"),
    [
        ("kill", 1, 128 + signal.SIGKILL, r"process rank 1 .* signal 9 \(Killed\)"),
        ("crash", 0, 128 + signal.SIGSEGV, r"process rank 0 .* signal 11 \(Segmentation fault\)"),
        ("exit", 1, 1, r"error: rank 1 of 2: the program called exit\(0\)"),
    ],
)
def test_a_death_is_named(fault, rank, status, message):
    with trainer(fault, rank) as job:
        assert job.finish() == status, job.output
        assert re.search(message, job.output), job.output
        assert len(job.lines("error: ")) == (fault == "exit")


def test_a_death_ends_the_job_even_if_the_launcher_lets_it_go_on():
    with trainer("kill", OMPI_MCA_orte_enable_recovery="1") as job:
        job.finish()
        assert job.lines("error: ") == ["rank 0 of 2: its process has died, and the launcher has not ended the job."]


def test_a_kill_for_lack_of_memory_is_told_from_any_other(tmp_path):
    vmstat = tmp_path / "vmstat"
    vmstat.write_text("nr_free_pages 5\noom_kill 0\n")
    require_namespaces("mount", "--bind", vmstat, "/proc/vmstat")
    mocked = ["unshare", "-Urm", "sh", "-c", 'mount --bind "$VMSTAT" /proc/vmstat && exec "$@"', "sh"]
    with Job(*mocked, *MPIRUN, "-np", 2, TRAINER, "run_out", 1, VMSTAT=str(vmstat)) as job:
        assert job.finish() == 128 + signal.SIGKILL
        (error,) = job.lines("error: ")
        assert re.match("rank 1 of 2: .* for lack of host memory.* --host_memory", error)


@pytest.mark.parametrize(
    ("fault", "rank", "ranks", "message"),
    [
        ("loop", 0, 2, "rank 0 of 2: stalled, with no progress in 3 s, while rank 1 waited at .*--stall_timeout"),
        ("stop", 1, 2, "rank 1 of 2: stalled, with no sign of life"),
        ("stop", 0, 3, "rank 0 of 3: stalled, with no sign of life"),
        ("cross", 0, 2, "the ranks have stalled, .* rank 0 at barrier, rank 1 at all_gather"),
    ],
)
def test_a_stall_is_named_once(fault, rank, ranks, message):
    with trainer(fault, rank, ranks, DT_STALL_TIMEOUT="3") as job:
        assert job.finish() == 1
        (error,) = job.lines("error: ")
        assert re.match(message, error)
        assert len(job.lines("loss ")) == 2


def test_neither_work_done_alone_nor_a_suspended_job_is_a_stall():
    # At stage 0 a rank that runs the model alone asks the others for nothing.
    with trainer("work_alone", 1, DT_STALL_TIMEOUT="3", DT_ZERO_STAGE="0") as job:
        job.await_text("alone")
        job.signal_all(signal.SIGSTOP)
        time.sleep(5)
        job.signal_all(signal.SIGCONT)
        assert job.finish() == 0, job.output
        assert len(job.lines("loss ")) == 4
