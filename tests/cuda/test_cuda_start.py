"""What dt makes of a machine's GPUs and driver before it trains."""

import pytest

MIB = 1 << 20
OUTSIDE_ALLOCATOR, CONTEXT = 768, 384


@pytest.fixture(scope="module")
def plan(train, tiny_sd1):
    return lambda flags="", **options: train(tiny_sd1, "lora", f"--dry_run {flags}", **options)


@pytest.mark.parametrize(
    ("card", "flags", "ranks", "words"),
    [
        ({"capability": 70}, "", 1, ["no kernels", "7.0", "CUDA 12.6"]),
        ({"capability": 61, "cards": 2}, "--device cuda", 2, ["no kernels", "6.1", "CUDA 12.6"]),
        ({"capability": 150}, "", 1, ["no kernels", "newest torch"]),
        ({"driver": 12040}, "", 1, ["up to 12.4", "driver 580", "CUDA 12.6"]),
        ({"driver": 11080}, "--device cuda", 1, ["up to 11.8", "driver 580"]),
        ({"memory_mib": 100}, "", 1, ["cannot be opened", "--gpu_ids"]),
    ],
    ids=["V100", "two GTX 1080", "too new", "old driver", "older driver", "full GPU"],
)
def test_a_gpu_that_cannot_work_is_refused_with_what_to_install(plan, card, flags, ranks, words):
    run = plan(flags, card=card, ranks=ranks, status=2)
    for word in [*words, "--device cpu"]:
        assert run.stderr.count(word) == 1, run.stderr
    assert not list(run.output.iterdir())


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        ("--gpu_ids 5", {}, 'GPUs "5"'),
        ("--gpu_ids 0,5", {}, 'GPUs "0,5"'),
        ("", {"PYTORCH_ALLOC_CONF": "expandable_segments:true"}, "Mend or unset PYTORCH_ALLOC_CONF"),
        ("", {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, "R615"),
    ],
)
def test_settings_that_cannot_hold_are_refused(plan, flags, variables, words):
    assert words in plan(flags, card={"cards": 2, "virtual_memory": 0}, status=2, **variables).stderr


def test_a_card_that_is_too_small_is_not_told_to_raise_a_flag(plan):
    run = plan("--device_memory 24GiB", card={"memory_mib": 600}, status=3)
    assert "so the budget is 108 MiB" in run.stderr
    assert "least that would do is a GPU with room for" in run.stderr


@pytest.mark.parametrize("size", [1536, 2048])
def test_a_simulated_card_has_the_room_of_a_real_one(plan, size):
    real, simulated = plan(card={"memory_mib": size}).plan, plan(f"--device sim --device_memory {size}MiB").plan
    assert len({one["device_memory"] - one["device_reserve_bytes"] for one in (real, simulated)}) == 1


def test_counting_the_gpus_names_an_old_driver_too(on_card, programs):
    run = on_card([programs / "dt_launch", "--multi_gpu", "train_controlnet"], {"driver": 12040}, status=2)
    assert "driver 580" in run.stderr


@pytest.mark.parametrize(("flags", "variables"), [("--device cpu", {}), ("", {"CUDA_VISIBLE_DEVICES": ""})])
def test_the_cpu_can_still_be_asked_for(plan, flags, variables):
    run = plan(flags, card={"driver": 12040}, **variables)
    assert run.plan["fits"]
    assert run.plan["card"] is None


def test_ranks_divide_a_card_only_if_they_share_it(plan):
    shared = plan(ranks=2, card={"memory_mib": 8192})
    assert shared.plan["device_memory"] == ((8192 - 2 * CONTEXT) // 2 - OUTSIDE_ALLOCATOR) * MIB

    # As under srun --gpus-per-task=1, each rank sees one GPU, and calls it number 0.
    own_card = ["sh", "-c", 'CUDA_VISIBLE_DEVICES=$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
    apart = plan(ranks=2, card={"memory_mib": 8192, "cards": 2}, before=own_card)
    assert apart.plan["device_memory"] == (8192 - CONTEXT - OUTSIDE_ALLOCATOR) * MIB


def test_the_simulated_device_leaves_a_visible_gpu_alone(plan):
    run = plan("--device sim --gpu_ids 0,1", card={"cards": 2})
    assert run.plan["fits"]
    assert run.plan["ranks"] == 2
    assert not run.events


def test_a_config_that_counts_the_gpus_is_planned(plan, tmp_path):
    (tmp_path / "config.yaml").write_text("distributed_type: MULTI_GPU\n")
    assert plan(f"--config_file {tmp_path / 'config.yaml'}").plan["fits"]
