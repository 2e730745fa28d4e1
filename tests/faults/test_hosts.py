"""Jobs on several machines, and under Slurm's variables."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from hosts import Hosts
from jobs import BIN, MPIRUN, TRAINER, Job

sys.path.append(str(Path(__file__).parents[2] / "bench"))

from tiny_run import WEIGHTS, TinyRun, metrics

SHARDED = {"DT_ZERO_STAGE": "3", "DT_DEVICE": "sim", "DT_OFFLOAD_OPTIMIZER_DEVICE": "cpu", "DT_BUCKET_SIZE": "4KiB"}
SLURM_STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOBID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEPID": "0",
    "SLURM_NODELIST": "localhost",
    "SLURM_NTASKS": "2",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "0",
}


@pytest.fixture
def hosts(tmp_path):
    with Hosts(tmp_path) as both:
        yield both


def test_training_equals_that_on_one_machine_and_variables_reach_the_other(hosts):
    variables = SHARDED | {"DT_OFFLOAD_PARAM_DEVICE": "cpu"}
    with hosts.mpirun(TRAINER, slots=(1, 2), **variables) as apart, Job(*MPIRUN, "-np", 3, TRAINER, **variables) as one:
        assert apart.finish() == 0, apart.output
        assert one.finish() == 0, one.output
        assert sorted(apart.lines("rank ")) == [f"{r} is local rank {n} at stage 3" for r, n in enumerate([0, 0, 1])]
        assert len(apart.lines("loss ")) == 4
        assert apart.lines("loss ") == one.lines("loss ")


def test_nccl_sums_between_machines_unless_the_order_is_fixed(hosts):
    if not (BIN / "comm_stand_in_probe").exists():
        pytest.skip("the stand-in for NCCL needs a build with NCCL's header")
    with hosts.mpirun(BIN / "runtime_test", "--gtest_filter=Machines.*", "--gtest_color=no", slots=(4, 4)) as job:
        assert job.finish() == 0, job.output
        assert job.output.count("[       OK ] Machines.") == 8, job.output


def test_the_trainer_caches_saves_and_resumes_without_a_shared_folder(hosts, tmp_path):
    tiny = TinyRun(tmp_path)
    course = {"max_train_steps": 4, "checkpointing_steps": 2}
    tiny.run(tmp_path / "together", ranks=2, **course)
    output = hosts.disk("alpha") / "out"

    def train_as_on_one_machine(**changes):
        command = tiny.command(hosts.local / "out", 2, cache_dir=hosts.local / "cache", **course, **changes)
        with hosts.mpirun(*command) as job:
            assert job.finish() == 0, job.output
            assert metrics(output, "step", "loss") == metrics(tmp_path / "together", "step", "loss")
            assert (output / WEIGHTS).read_bytes() == (tmp_path / "together" / WEIGHTS).read_bytes()
            return job.output

    train_as_on_one_machine()
    shutil.rmtree(hosts.disk("beta") / "out" / "checkpoint-4")
    shutil.rmtree(hosts.disk("beta") / "cache")
    (output / WEIGHTS).unlink()
    assert "after step 2" in train_as_on_one_machine(resume_from_checkpoint="latest")


def test_an_error_names_the_machine(hosts):
    with hosts.mpirun(TRAINER, "throw", 1) as job:
        assert job.finish() == 1
        assert job.lines("error: ") == ["rank 1 of 2 on beta: the sample is bad"]


def test_a_machine_that_drops_off_the_network_ends_the_job(hosts):
    with hosts.mpirun(TRAINER, "train_on", DT_STALL_TIMEOUT="3") as job:
        job.await_text("training", times=2)
        hosts.run("beta", "ip link set cable down")
        job.await_text("error: rank 1 of 2 on beta: stalled, with no sign of life")
        hosts.run("beta", "ip link set cable up")
        assert job.finish() == 1


def test_tasks_that_know_only_slurms_variables_and_pmix_form_one_job(tmp_path):
    """mpirun stands in for Slurm's PMIx server, and each task forgets that it was mpirun."""
    task = tmp_path / "task"
    task.write_text(
        '#!/bin/sh\nunset $(env | grep -o "^OMPI_[^=]*")\n'
        + "".join(f"export {name}={value}\n" for name, value in SLURM_STEP.items())
        + 'export SLURM_PROCID=$PMIX_RANK\nexec "$@"\n'
    )
    task.chmod(0o755)
    with Job(*MPIRUN, "-np", 2, task, BIN / "launch_probe", "--zero_stage=2", TRAINER) as job:
        assert job.finish() == 0, job.output
        assert sorted(job.lines("rank ")) == [f"{rank} is local rank {rank} at stage 2" for rank in range(2)]
        assert len(job.lines("loss ")) == 4


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (SLURM_STEP, "srun started 2 tasks .* --mpi=pmix"),
        ({"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4"}, "torchrun .* --num_processes 4"),
    ],
    ids=["srun", "torchrun"],
)
def test_processes_that_mpi_cannot_join_do_not_train_alone(variables, message):
    with Job(TRAINER, **variables) as job:
        assert job.finish() == 1
        assert re.fullmatch(f"error: {message}.*\n", job.output)
