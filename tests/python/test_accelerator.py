"""The integration with accelerate, case by case. scripts/habits.py has the cases."""

import ast
import json
from pathlib import Path

import pytest

HABITS = Path(__file__).with_name("scripts") / "habits.py"
FUNCTIONS = [node for node in ast.parse(HABITS.read_text()).body if isinstance(node, ast.FunctionDef)]
CASES = [function.name for function in FUNCTIONS if not function.args.args]
NEED_A_CARD = {"autocast_keeps_no_copy_of_the_model"}


@pytest.fixture(scope="module", params=[("cpu", 1), ("sim", 2)], ids=str)
def habits(request, dt_launch, tmp_path_factory):
    device, ranks = request.param
    folder = tmp_path_factory.mktemp("habits")
    cases = [case for case in CASES if device != "cpu" or case not in NEED_A_CARD]
    done = dt_launch("--device", device, "--bucket_size", "64KiB", HABITS, folder, *cases, ranks=ranks)
    return json.loads((folder / "outcomes.json").read_text()), done.stderr


@pytest.mark.parametrize("case", CASES)
def test_habit(habits, case):
    outcomes, _ = habits
    if case in NEED_A_CARD and case not in outcomes:
        pytest.skip("the CPU's memory is not measured")
    assert not outcomes[case], outcomes[case]


def test_an_optimizer_that_is_not_fused_is_named_once(habits):
    assert habits[1].count("dt: SGD is not Adam or AdamW, so its own code runs") == 1


def test_an_exception_on_one_rank_ends_all_and_is_named(dt_launch, tmp_path):
    script = tmp_path / "a script.py"
    script.write_text(
        "import accelerate\n"
        "accelerator = accelerate.Accelerator()\n"
        "1 / (1 - accelerator.process_index)\n"
        "accelerator.wait_for_everyone()\n"
    )
    done = dt_launch("--device", "cpu", script, ranks=2, status=1)
    assert "rank 1 of 2" in done.stderr
    assert "ZeroDivisionError: division by zero" in done.stderr


def test_a_backward_beside_another_call_is_named(dt_launch, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\n"
        "torch.distributed.init_process_group()\n"
        "model = torch.nn.Linear(4, 4)\n"
        "optimizer = torch.optim.AdamW(model.parameters())\n"
        "loss = model(torch.ones(4)).sum()\n"
        "loss.backward() if torch.distributed.get_rank() else torch.distributed.barrier()\n"
    )
    done = dt_launch("--device", "cpu", script, ranks=2, status=1)
    assert "rank 0 is at a barrier while rank 1 is at backward" in done.stderr
