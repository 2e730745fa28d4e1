"""The ordinary ways to stop a trainer give a checkpoint, or let it go on."""

import fcntl
import os
import signal

from demo_runs import ENDLESS
from jobs import Job, eventually


def test_ctrl_c_saves_although_it_ends_the_reader_of_the_output(demo):
    # Each checkpoint prints lines, so the broken pipe is met many times before the signal.
    piped = ["bash", "-c", 'trap : INT; "$@" 2>&1 | head -1; exit "${PIPESTATUS[0]}"', "-"]
    with Job(*piped, *demo.command(**ENDLESS | {"checkpointing_steps": 2, "checkpoints_total_limit": 1})) as job:
        demo.await_step(31, job)
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.finish() == 128 + signal.SIGINT
    assert demo.checkpoints() == [demo.steps()]


def test_closed_streams_do_not_become_files(demo):
    demo.run(through=["bash", "-c", '"$@" <&- >&- 2>&-', "-"], max_train_steps=3)
    assert demo.steps() == 3
    assert not [file for file in demo.output.rglob("*") if file.is_file() and b"Saved the" in file.read_bytes()]


def test_a_hang_up_saves_and_stops(demo):
    with Job(*demo.command(**ENDLESS)) as job:
        demo.await_step(1, job)
        os.killpg(job.process.pid, signal.SIGHUP)
        assert job.finish() == 128 + signal.SIGHUP, job.output
        assert "stopped by SIGHUP" in job.output
    assert demo.checkpoints() == [demo.steps()]


def test_under_nohup_a_hang_up_changes_nothing(demo):
    with Job("nohup", *demo.command(**ENDLESS)) as job:
        demo.await_step(1, job)
        os.killpg(job.process.pid, signal.SIGHUP)
        demo.await_step(demo.steps() + 150, job)
        job.process.terminate()
        assert job.finish() == 128 + signal.SIGTERM, job.output


def test_signals_are_answered_within_a_validation(demo):
    # One image, so a second rank has none and only waits. It takes a thousand steps.
    flags = {"validation_steps": 2, "validation_prompt": "red", "validation_inference_steps": 1000}
    flags |= {"num_validation_images": 1, "resolution": 128}
    if demo.trainer == "train_controlnet":
        flags["validation_image"] = demo.images / "0.png"
    with Job(*demo.command(**ENDLESS, **flags)) as job:
        demo.await_step(2, job)
        job.process.send_signal(signal.SIGUSR1)
        eventually(demo.checkpoints, lambda: job.output)
        job.process.terminate()
        assert job.finish() == 128 + signal.SIGTERM, job.output
    assert demo.checkpoints() == [2]
    assert not list(demo.output.rglob("sheet.png"))


def test_a_request_to_save_does_not_end_a_run_that_is_starting(demo):
    demo.output.mkdir()
    with (demo.output / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The run waits for it, long before its loop.
        with Job(*demo.command(max_train_steps=1, resume_from_checkpoint="latest")) as job:
            if demo.ranks > 1:
                eventually(lambda: "mpirun" in job.processes().values(), lambda: job.output)
                job.process.send_signal(signal.SIGUSR1)
            job.await_text("The model is")
            job.signal_all(signal.SIGUSR1)
            lock.close()
            assert job.finish() == 0, job.output


def test_a_stop_in_the_last_validation_says_that_nothing_was_uploaded(demo):
    flags = demo.validation() | {"validation_inference_steps": 1000, "resolution": 128, "validation_steps": 9}
    with Job(*demo.command(max_train_steps=1, push_to_hub=True, **flags), HF_HUB_OFFLINE="1") as job:
        job.await_text("Saved the result")
        job.process.terminate()
        assert job.finish() == 128 + signal.SIGTERM, job.output
        assert "was not uploaded: the run ends first" in job.output
