"""The built-in trainers with --device cuda. The stand-in computes nothing, so these judge calls and memory alone."""

import itertools

import pytest

PAGED = "--zero_stage 3 --offload_param_device cpu --offload_optimizer_device cpu --bucket_size 64KiB"
LAYERS = "--num_double_layers 1 --num_single_layers 1"
SET_UPS = {
    "turing": (1, {"capability": 75}, "--mixed_precision fp16"),
    "ampere": (1, {"capability": 86}, f"--mixed_precision bf16 --gradient_checkpointing --deterministic {PAGED}"),
    "hopper": (1, {"capability": 90}, "--mixed_precision bf16 --use_8bit_adam --offload_optimizer_device none"),
    "two_cards": (2, {"cards": 2}, PAGED),
    "one_card_shared": (2, {}, f"--mixed_precision bf16 {PAGED}"),
    "no_pinning": (2, {"pinned_mib": 0}, PAGED),
    "little_pinning": (1, {"pinned_mib": 1}, f"--gradient_checkpointing --offload_activation_device cpu {PAGED}"),
    "no_virtual_memory": (1, {"virtual_memory": 0}, f"--fp8_base --mixed_precision bf16 {PAGED}"),
}
TRAINERS = list(itertools.product(["flux", "sd1", "sd2", "sdxl"], ["controlnet", "whole", "lora"]))
# Every trainer and every set-up occurs among these. The other pairs are the long sweep.
USUAL = set(zip(TRAINERS, itertools.islice(itertools.cycle(SET_UPS), 1, None), strict=False))


def cases():
    for trainer, set_up in itertools.product(TRAINERS, SET_UPS):
        marks = [] if (trainer, set_up) in USUAL else [pytest.mark.long]
        yield pytest.param(*trainer, set_up, marks=marks)


@pytest.mark.parametrize(("family", "mode", "set_up"), list(cases()))
def test_every_trainer_runs_as_planned(train, tiny, family, mode, set_up):
    ranks, card, flags = SET_UPS[set_up]
    flags = flags.replace("--fp8_base", "") if mode == "whole" else flags
    flags += f" {LAYERS}" if (family, mode) == ("flux", "controlnet") else ""
    run = train(tiny(family), mode, f"--device cuda {flags}", ranks, card=card)

    assert run.plan["fits"]
    assert run.steps == [1, 2]
    assert (run.output / "validation/step-2/sheet.png").exists()
    assert run.count("out_of_memory_errors") == [0] * ranks
    assert all(run.count("kernels")), "a rank never used its GPU"
    assert all(run.count("failed_pins")) == ("pinned_mib" in card)
    assert any(run.count("mallocs")) == ("virtual_memory" in card)
    assert run.stderr.count("expandable segments are off") == ("virtual_memory" in card)
    if ranks > 1:
        transport = "NCCL" if "cards" in card else "MPI through pageable" if card else "MPI through pinned"
        assert run.stderr.count(f"communicate over {transport}") == 1


def test_cudas_own_allocator_can_be_chosen(train, tiny_sd1):
    run = train(tiny_sd1, "lora", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert run.steps == [1, 2]
    assert run.plan["device_memory"] == (12288 - 384 - 768) << 20
    assert "another allocator" in run.stderr
    assert run.count("maps") == [0]


def test_two_ranks_plan_validate_save_and_resume(train, tiny_flux):
    flags = f"{LAYERS} --mixed_precision bf16 --validation_steps 1 --checkpointing_steps 2"
    first = train(tiny_flux, flags=flags, ranks=2, card={"cards": 2})
    flags += " --max_train_steps 3 --resume_from_checkpoint latest"
    resumed = train(tiny_flux, flags=flags, ranks=2, card={"cards": 2}, output=first.output)

    assert resumed.steps == [1, 2, 3]
    assert {path.name for path in (first.output / "validation").iterdir()} >= {"step-1", "step-2", "step-3"}
    for run in (first, resumed):
        assert "This run fits" in run.stdout
        assert "Running 2 ranks on CUDA" in run.stdout
        assert all(run.count("collectives"))
        # A rank and its probe of NCCL open one GPU each, and a rehearsal none.
        contexts = run.of("context")
        assert sorted(context["card"] for context in contexts) == [0, 0, 1, 1]
        assert len({context["pid"] for context in contexts}) == 4
