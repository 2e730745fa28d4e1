"""A GPU that has less memory than was planned."""

import json
import re

import pytest
from support.processes import on_ranks, run_program

GPU_KIB = 5120
SETTINGS = {
    "DT_DEVICE": "sim",
    "DT_DEVICE_MEMORY": f"{GPU_KIB}KiB",
    "DT_BUCKET_SIZE": "64KiB",
    "DT_OFFLOAD_PARAM_DEVICE": "cpu",
    "DT_OFFLOAD_OPTIMIZER_DEVICE": "cpu",
    "DT_GRADIENT_ACCUMULATION_STEPS": "2",
}


@pytest.fixture(scope="module")
def crowd(programs, tmp_path_factory):
    def run(when, kib, ranks=1, status=0):
        folder = tmp_path_factory.mktemp("crowded")
        done = run_program([*on_ranks(ranks), programs / "crowded_gpu", folder, when, kib], status, **SETTINGS)
        done.figures = [float(x) for line in re.findall(r"^step (.*)", done.stdout, re.MULTILINE) for x in line.split()]
        done.plan = json.loads((folder / "plan.json").read_text())
        return done

    return run


@pytest.fixture(scope="module")
def alone(crowd):
    run = crowd(0, 0)
    assert len(run.figures) == 6
    assert "ran out" not in run.stderr
    return run


def spare_kib(plan):
    """What a step leaves of the GPU, and what its cache takes."""
    return GPU_KIB - plan["peak_device_bytes"] // 1024, plan["homes"]["device"]["cached weights"] // 1024


@pytest.mark.parametrize("when", [0, 2], ids=["in the trial", "later"])
def test_one_rank_repeats_the_step_without_its_cache_to_the_same_bits(crowd, alone, when):
    spare, cache = spare_kib(alone.plan)
    run = crowd(when, spare + cache // 2)
    assert run.stderr.count("ran out of device memory") == 1
    assert run.figures == alone.figures


def test_then_it_splits_its_micro_batches(crowd, alone):
    run = crowd(0, sum(spare_kib(alone.plan)) + 512)
    assert run.stderr.count("ran out of device memory") > 1
    assert run.figures == pytest.approx(alone.figures, rel=1e-5)


def test_a_gpu_that_is_too_full_is_found_before_step_1(crowd):
    run = crowd(0, GPU_KIB - 800, status=3)
    assert not run.figures
    assert "--device_memory" in run.stderr


def test_a_gpu_that_fills_up_later_costs_no_step(programs, alone, tmp_path):
    def run(when, kib, status, *flags):
        command = [programs / "crowded_gpu", tmp_path, when, kib, f"--output_dir={tmp_path}", "--seed=0", *flags]
        return run_program(command, status, **SETTINGS)

    assert "--device_memory" in run(3, GPU_KIB - 800, 3).stderr
    assert [folder.name for folder in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    run(0, 0, 0, "--resume_from_checkpoint=latest")
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row[name] for row in rows for name in ("loss", "grad_norm")] == alone.figures


def test_on_several_ranks_the_cache_gives_way_within_a_step(crowd, alone):
    spare, cache = spare_kib(alone.plan)
    run = crowd(2, spare + cache // 2, ranks=2)
    assert "rank 1 of 2 ran out of device memory, and goes on with fewer cached weights" in run.stderr
    assert run.figures == crowd(0, 0, ranks=2).figures


def test_several_ranks_stop_and_name_a_smaller_budget(crowd, alone):
    spare, cache = spare_kib(alone.plan)
    run = crowd(2, spare + 2 * cache, ranks=2, status=3)
    assert len(run.figures) == 2
    assert int(re.search(r"--device_memory (\d+)MiB --weight_cache 0", run.stderr)[1]) * 1024 <= GPU_KIB - cache // 2


@pytest.mark.parametrize("how", [-1, -2], ids=["throws", "aborts"])
def test_a_failed_rehearsal_shows_no_stack_and_does_not_cost_the_run(crowd, alone, how):
    run = crowd(how, 0)
    assert "whether it fits: a fault of the rehearsal's own\n" in run.stdout
    assert not re.search("frame #|libc10|terminate", run.stdout + run.stderr)
    assert run.plan["fits"] is None
    assert run.figures == pytest.approx(alone.figures, rel=1e-5)
