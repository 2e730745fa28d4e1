"""All that a script keeps is paged, and memory gives way. scripts/paging.py has the cases."""

import ast
import importlib.util
import json
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("scripts")
FUNCTIONS = [node for node in ast.parse((SCRIPTS / "paging.py").read_text()).body if isinstance(node, ast.FunctionDef)]
CASES = [function.name for function in FUNCTIONS if not function.args.args]
OTHER_LIBRARIES = "torchao_and_quanto_are_paged"
ON_TWO_RANKS = [case for case in CASES if "cache" in case or "activations" in case or "files" in case]
SMALL_GPU = ["--device", "sim", "--device_memory", "8MiB"]


@pytest.fixture(scope="module")
def outcomes(dt_launch, stand_in, tmp_path_factory):
    has_libraries = all(map(importlib.util.find_spec, ("torchao", "optimum")))
    found = {}
    for ranks, cases in ((1, [case for case in CASES if has_libraries or case != OTHER_LIBRARIES]), (2, ON_TWO_RANKS)):
        folder = tmp_path_factory.mktemp("paging")
        dt_launch(*SMALL_GPU, "--frozen_host_memory", 0, SCRIPTS / "paging.py", folder, *cases, ranks=ranks)
        found[ranks] = json.loads((folder / "outcomes.json").read_text())
    return found


@pytest.mark.parametrize(("case", "ranks"), [(case, 1) for case in CASES] + [(case, 2) for case in ON_TWO_RANKS])
def test_paging(outcomes, case, ranks):
    if case == OTHER_LIBRARIES and case not in outcomes[ranks]:
        pytest.skip("torchao and optimum-quanto are not installed, since they slow every import of diffusers")
    assert not outcomes[ranks][case], outcomes[ranks][case]


def test_running_out_advises_only_what_helps(dt_launch, stand_in, tmp_path):
    script = tmp_path / "large.py"
    script.write_text(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).cuda()\n"
        "optimizer = torch.optim.AdamW(model.parameters())\n"
        "model(torch.ones(20000, 64, device='cuda'))\n"
    )
    said = dt_launch(*SMALL_GPU, script, status=3).stderr
    assert "What helps: raise --device_memory, or make each sample or micro-batch smaller." in said
    assert "--gradient_checkpointing" not in said


def test_compiled_and_custom_kernels_see_paged_weights(dt_launch):
    dt_launch(
        "--device", "cpu", "--bucket_size", "16KiB", "--weight_cache", 0, SCRIPTS / "addresses.py", TRITON_INTERPRET="1"
    )


def test_one_gpu_needs_no_mpirun(dt_launch, stand_in, tmp_path):
    (tmp_path / "one.py").write_text(
        "import torch\nprint(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(1, 1)).cuda())\n"
    )
    assert "Linear" in dt_launch(*SMALL_GPU, tmp_path / "one.py", PATH=str(tmp_path)).stdout
