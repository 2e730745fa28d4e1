"""scripts/gpu-check's verdicts and report, with fakes in place of the GPU and the programs."""

import shutil
import signal
import time
from pathlib import Path

import pytest
from fake_project import GIB, MIB, TOOLS, communicate, launcher, passes

STAND_IN = "dt stand-in for an H100"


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
    assert list(project.verdicts.values()) == ["passed"] * 33
    for fact in (
        "2.11.0+cu130",
        "Tesla T4 (81920 MiB)",
        "580.65",
        "GPU0 X PHB",
        "NCCL_DEBUG=WARN",
        "1.13x",
        "8bit: 150 G parameters",
        "1100 MiB on the GPU, 1000 sim",
    ):
        assert fact in project.report
    assert "\nPassed.\n" in project.report
    assert not project.calls("apt-get")
    assert any("-m suite controlnet --device cuda" in call for call in project.calls("python"))


def test_ranks_get_the_cards_that_the_user_chose(project):
    project.run("runtime", status=0, CARDS="3", CUDA_VISIBLE_DEVICES="3,1,2")
    assert [call.split()[1:3] for call in project.calls("runtime_cuda_test")] == [
        ["[3", "cuda]"],
        ["[3", "cuda]"],
        ["[3,1,2", "cuda]"],
    ]
    assert [call.split()[8] for call in project.calls("mpirun")] == ["2", "3"]
    assert not project.calls("cmake")


def test_what_the_machine_cannot_do_is_skipped_with_the_reason_and_is_no_pass(project):
    project.script(".venv/bin/python", "exit 1")
    output = project.run("comm", "models", "full_size:24GiB", status=3, CARD_GIB="16")
    assert "Skipped, and so not passed: full_size, 24 GiB; comm, a rank on each GPU; models." in output
    assert project.verdicts["comm, 1 rank"] == "passed"
    for reason in ("needs two GPUs", "the GPU has only 16.0 GiB", "requirements/test.txt"):
        assert reason in project.report
    assert "Passed" not in project.report


def test_without_a_card_it_fails_at_once(project):
    output = project.run(status=1, CARDS="0", CUDA_VISIBLE_DEVICES="")
    assert "no NVIDIA GPU was found (cuInit failed with CUDA error 100; CUDA_VISIBLE_DEVICES is '')" in output
    assert not project.calls("cmake")


def test_parts_add_to_one_report(project):
    assert "Not run yet: build parity update full_size:card" in project.run("demo", status=0)
    project.program("dt_launch", "exit 1")
    project.run("full_size:12GiB", status=1)
    project.run("runtime:alone", status=0)
    assert project.verdicts == {"full_size, 12 GiB": "FAILED", "demo": "passed", "runtime, 1 rank": "passed"}
    assert "So far: FAILED: full_size, 12 GiB." in project.report
    project.program("dt_launch", launcher())
    project.run("full_size:12GiB", status=0)
    assert list(project.verdicts.values()) == ["passed"] * 3


@pytest.mark.parametrize(
    ("steps", "variables", "status"), [([], {"CARD_NAME": STAND_IN}, 3), (["build"], {}, 0)], ids=["card", "build"]
)
def test_results_of_another_card_or_build_are_not_kept(project, steps, variables, status):
    project.run("demo", status=0)
    project.run("runtime:alone", *steps, status=status, **variables)
    assert "demo" not in project.verdicts


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ({"loss": 1.01}, "loss off by 1.0e-02"),
        ({"loss": "NaN"}, "loss off by nan"),
        ({"weight": 4.5}, "weights off by 1.0e-01"),
        ({"device": "cpu"}, "dt trained on cpu"),
    ],
)
def test_a_script_that_departs_from_accelerate_fails(project, script, complaint):
    project.program("dt_launch", launcher(**script))
    project.run("parity", status=1)
    assert list(project.verdicts.values()) == ["passed", "FAILED", "FAILED"]
    assert complaint in project.report


def test_full_size_shows_each_budget_beside_its_plan_and_leaves_no_weights(project):
    scratch = project.root / "build-gpu/gpu-check"
    project.run("full_size:6GiB", status=0)
    assert "peak 1.07 GiB, 1.00 planned; step 0.75 s (0.75 to 0.75), 2.50 s modelled on t4" in project.report
    project.run("full_size", status=0)
    budgets = [call.partition("--device_memory ")[2].partition(" ")[0] for call in project.calls("dt_launch")]
    assert budgets == ["6GiB", "", "24GiB", "12GiB", "6GiB"]
    assert sum("flux_weights.py" in call for call in project.calls("python")) == 1
    assert not (scratch / "flux").exists()
    assert not list(scratch.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        (launcher(card_peak=6 * GIB + 1), "the peak is above the budget"),
        (launcher(fits="null"), "had no plan"),
        (launcher() + "echo dt: rank 0 ran out of device memory, and repeats", "memory ran out"),
    ],
    ids=["peak", "plan", "recovery"],
)
def test_a_full_size_run_that_breaks_its_plan_fails(project, program, complaint):
    project.program("dt_launch", program)
    assert complaint in project.run("full_size:6GiB", status=1)


def test_speed_gives_each_ratio_beside_its_goal_and_its_peers(project):
    project.program("dt_launch", launcher() + 'case "$2" in *fine-tune) sleep 1 ;; esac')
    project.run("speed", status=0, CARDS="2")
    for figure in (
        "0.75 s in 24 GiB against 0.50 s resident: 1.50 (goal 1.25)",
        "busy 81% of it (goal 75%)",
        "1.00 s on 2 GPUs against 0.75 s on one, with the same samples for each: 75% efficiency",
        "1.05 s in 24 GiB against 1.00 s resident: 1.05 (goal 1.10); FSDP2 offloaded 2.00 s; DeepSpeed did not run",
    ):
        assert figure in project.report
    assert not (project.root / "build-gpu/gpu-check/flux").exists()


def test_speed_skips_what_the_machine_has_no_room_for(project):
    (project.root / "meminfo").write_text(f"MemAvailable: {40 << 20} kB\n")
    project.run("speed", status=3, CARD_GIB="24")
    assert list(project.verdicts.values()) == ["skipped", "skipped", "passed", "skipped", "skipped"]
    for reason in ("needs a GPU of 64 GiB", "needs 96 GiB of host memory, and 40 GiB is available", "needs two GPUs"):
        assert reason in project.report


def test_a_disk_without_room_for_the_result_skips_the_run(project):
    project.program("dt_launch", "echo 'error: out has 28.0 GiB free. The result takes about 31.4 GiB, and'; exit 3")
    assert "needs 31.4 GiB of disk for a result, and 28.0 GiB is free" in project.run("speed:fine_tune", status=3)


def test_a_build_without_the_kernel_does_not_pass_its_step(project):
    project.program("runtime_cuda_test", "echo '[  SKIPPED ] FusedUpdate.GivesThemAtFullLoad'")
    assert "the GPU went untested" in project.run("update", status=1)


@pytest.mark.parametrize(("cards", "host"), [("1", "rank-1"), ("2", "")])
def test_ranks_pose_as_hosts_only_where_they_share_a_card(project, cards, host):
    project.program("comm_cuda_test", 'echo "$NCCL_HOSTID" >"$CALLS.host"\n' + passes("Conformance.Sums/Nccl"))
    project.run("nccl", status=0, CARDS=cards)
    assert (project.root / "calls.host").read_text().strip() == host


def test_a_fallback_from_nccl_fails(project):
    project.program("dt_launch", launcher(transport="MPI (NCCL fails)"))
    project.program("runtime_cuda_test", communicate("NCCL") + communicate("MPI") + passes("A/B.C/accelerator_stage3"))
    assert "did not use NCCL, but MPI (NCCL fails)" in project.run("nccl", status=1)
    assert list(project.verdicts.values()) == ["passed", "FAILED", "FAILED"]


def test_nothing_passes_on_the_stand_in_however_it_was_loaded(project):
    project.program("dt_launch", launcher(card_loss=0, loss=0))
    steps = ["parity", "update", "full_size:card", "nccl", "speed", "peaks", "demo"]
    project.run(*steps, status=3, CARD_NAME=STAND_IN, CARDS="2")
    assert set(project.verdicts.values()) == {"rehearsed"}
    assert "No real GPU ran" in project.report
    for figure in ("0.75", "1.05", "150 G"):
        assert figure not in project.report


SUITE_END = "echo '[  FAILED  ] A/B.C/accelerator_1'; echo '[==========] 1 test from 1 test suite ran.'"


@pytest.mark.parametrize(
    ("suite", "verdict"),
    [
        (f"{SUITE_END}; exit 1", "rehearsed"),
        (f"{SUITE_END}; kill -SEGV $$", "FAILED"),
        (f"echo 'C++ exception with description x'; {SUITE_END}; exit 1", "FAILED"),
        (f"""echo '{{"event": "refused"}}' >"$CUDA_STAND_IN_LOG"; {SUITE_END}; exit 1""", "FAILED"),
        ("echo '[  FAILED  ] A/B.C/accelerator_1'; exit 1", "FAILED"),
    ],
    ids=["wrong values", "crash", "exception", "refused call", "early end"],
)
def test_the_stand_in_excuses_wrong_values_and_nothing_else(project, driver, suite, verdict):
    shutil.copytree(driver.parent, project.root / "build-gpu/cuda_stand_in")
    project.program("runtime_cuda_test", suite)
    status = 3 if verdict == "rehearsed" else 1
    project.run("runtime:alone", "--stand_in", status=status, CARD_NAME=STAND_IN, LD_LIBRARY_PATH="")
    assert project.verdicts == {"runtime, 1 rank": verdict}
    assert "No real GPU ran" in project.report


def test_a_failure_is_reported_and_later_steps_run(project):
    project.program("comm_cuda_test", "echo 'a.cpp:7: Failure'; echo the cause; seq 1000 2000; exit 1")
    (project.root / "build-gpu/bin/runtime_cuda_test").unlink()
    project.run(status=1)
    assert project.verdicts["comm, 1 rank"] == project.verdicts["runtime, 1 rank"] == "FAILED"
    assert project.verdicts["demo"] == "passed"
    assert "runtime_cuda_test has not been built" in project.report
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
    project.program("dt_launch", launcher(**card))
    project.run("peaks", status=1)
    assert complaint in project.report


def test_the_card_is_held_to_the_highest_peak_that_is_allowed(project):
    project.program("dt_launch", launcher() + '[ "$2" = "${2%cuda}" ] || echo ran out of device memory')
    assert "memory ran out" in project.run("peaks", status=1)
    assert project.calls("dt_launch")[1].endswith(f"--device_memory {1378 * MIB}")


def test_a_demo_that_learns_nothing_fails(project):
    project.program("dt_launch", launcher(card_loss=1))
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
    assert list(project.verdicts.values()) == ["FAILED", *["passed"] * 4]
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
