"""A Python script under dt_launch on CUDA."""

import json
from pathlib import Path

import pytest
from support.processes import on_ranks

SCRIPT = Path(__file__).parent / "scripts/classify.py"
MIB = 1 << 20
LONG = pytest.mark.long


@pytest.fixture
def script(on_card, programs, tmp_path):
    if not (programs.parent / "python/dt_runtime").exists():
        pytest.skip("this build has no Python package")

    def run(flags="", own_flags="", ranks=1, card=None, **options):
        words = [*on_ranks(ranks), programs / "dt_launch", "--device", "cuda", *flags.split(), SCRIPT, tmp_path]
        done = on_card([*words, *own_flags.split()], {"memory_mib": 4096} | (card or {}), **options)
        done.facts = json.loads(done.stdout.splitlines()[-1]) if done.stdout else None
        return done

    return run


@pytest.mark.parametrize(
    ("ranks", "card", "precision"),
    [
        (2, {"cards": 2, "capability": 90}, "bf16"),
        (1, {"cards": 2, "capability": 75, "pinned_mib": 0, "virtual_memory": 0}, "fp16"),
        pytest.param(1, {}, "no", marks=LONG),
        pytest.param(2, {"cards": 2, "pinned_mib": 0}, "fp16", marks=LONG),
        pytest.param(1, {"capability": 75}, "bf16", marks=LONG),
    ],
)
def test_it_trains_and_is_held_to_a_budget_that_nobody_gave(script, ranks, card, precision):
    chooses = card.get("cards", 1) > ranks
    run = script(f"--mixed_precision {precision}", "--second_card" if chooses else "", ranks, card)
    assert run.facts["device"] == ("cuda:1" if chooses else "cuda:0")
    assert run.facts["expandable"] == ["virtual_memory" not in card]
    assert not run.facts["deterministic"]
    budget = (4096 - 384 - 768) * MIB
    assert budget - 64 * MIB < run.facts["most_reserved"] <= budget
    assert run.count("out_of_memory_errors") == [1] * ranks
    assert all(run.count("cudnn_calls"))


def test_a_budget_an_allocator_and_determinism_that_were_asked_for_are_kept(script):
    run = script("--device_memory 512MiB --deterministic", "--own_allocator", ranks=2)
    assert run.facts["expandable"] == [False]
    assert run.stderr.count("max_split_size_mb:64") == 1
    assert 448 * MIB < run.facts["most_reserved"] <= 512 * MIB
    assert run.facts["deterministic"]


def test_determinism_is_refused_where_cudnn_times_its_kernels(script):
    assert "cudnn.benchmark" in script("--deterministic", "--benchmark", status=2).stderr
