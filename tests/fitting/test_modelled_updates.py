"""What plans charge for the update, from the configs of a full-size SD 1.5 with 8-bit state."""

import json

import pipelines
import pytest
import runs
from support.processes import run_program


@pytest.fixture(scope="module")
def plan(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    model = pipelines.write_configs(pipelines.sd15(), folder / "model")
    flags = runs.dreambooth(model, runs.write_data(folder / "data"), "bf16", 256) | {"validation_prompt": None}
    flags |= {"optimizer_state": "8bit_sr", "device": "sim", "host_memory": "64GiB", "dry_run": True}
    flags |= {"device_update_share": 0}

    def run(**changes):
        run_program([programs / "dt_launch", *runs.arguments_of(flags | changes, folder / "plan")])
        return json.loads((folder / "plan/plan.json").read_text())

    return run


def test_the_update_goes_where_it_is_faster_though_both_would_fit(plan, has_nvcc):
    """On a GPU whose memory is slow, one kernel beats the host, and dozens of operators do not."""
    faster, slower = ("none", "cpu") if has_nvcc else ("cpu", "none")
    plans = {faster: plan(card="rtx-3060"), slower: plan(card="rtx-3060", offload_optimizer_device=slower)}
    assert plans[slower]["fits"]
    assert plans[faster]["choices"]["offload_optimizer_device"] == faster
    assert plans[faster]["seconds_per_step"] < plans[slower]["seconds_per_step"]
    assert plans["cpu"]["seconds_per_step"] >= plans["cpu"]["busy_seconds"]["host_update"] > 0.5


def test_the_gpu_takes_a_share_of_an_update_that_it_would_wait_for(plan):
    offloaded = {"card": "rtx-4090", "offload_optimizer_device": "cpu", "optimizer_state": "fp32"}
    offloaded |= {"gradient_accumulation_steps": 2, "micro_batch_size": 1}
    shared, alone = plan(**offloaded, device_update_share=None), plan(**offloaded, gradient_queue=0)
    assert 0 < shared["choices"]["device_update_share"] < 1
    assert shared["choices"]["gradient_queue"] == pytest.approx(2 * shared["trained_elements"])
    assert alone["choices"]["device_update_share"] == alone["choices"]["gradient_queue"] == 0
    assert shared["seconds_per_step"] < 0.85 * alone["seconds_per_step"]


def test_it_stays_on_a_gpu_whose_memory_is_fast(plan):
    assert plan(card="rtx-4090")["choices"]["offload_optimizer_device"] == "none"
