"""dt_launch --num_processes leaves its ranks time to save, and no process behind."""

import os
import signal
import time

import pytest
from jobs import BIN, TRAINER, Job


def launched(fault):
    return Job(BIN / "launch_probe", "--num_processes=2", TRAINER, fault)


def press_ctrl_c(job):
    os.killpg(job.process.pid, signal.SIGINT)


def terminate_launcher(job):
    job.process.terminate()


def terminate_mpirun(job):
    (mpirun,) = (process for process, name in job.processes().items() if name == "mpirun")
    os.kill(mpirun, signal.SIGTERM)


@pytest.mark.parametrize(("ask", "number"), [(press_ctrl_c, signal.SIGINT), (terminate_launcher, signal.SIGTERM)])
def test_ranks_hear_each_signal_and_may_take_their_time(ask, number):
    with launched("save_slowly") as job:
        job.await_text("listening", times=2)
        job.process.send_signal(signal.SIGUSR1)
        job.await_text("heard SIGUSR1", times=2)
        ask(job)
        assert job.finish() == 128 + number, job.output
        assert job.lines("saved and stopped") == [""]
        assert job.lines("error: ") == []


def test_a_second_ctrl_c_ends_the_job_at_once():
    with launched("save_for_ever") as job:
        job.await_text("listening", times=2)
        press_ctrl_c(job)
        job.await_text("saving", times=2)
        time.sleep(1)  # Sooner, it could be an echo of the first.
        press_ctrl_c(job)
        assert job.finish() == 128 + signal.SIGINT


def test_a_signal_to_mpirun_counts_and_a_killed_launcher_leaves_nothing():
    with launched("save_for_ever") as job:
        job.await_text("listening", times=2)
        terminate_mpirun(job)
        job.await_text("saving", times=2)
        job.process.kill()
        assert job.finish() == -signal.SIGKILL
