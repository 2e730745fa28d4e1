"""The 8-bit update's own kernel under LibTorch's CUDA back end."""

import re
import sys
from pathlib import Path

import pytest
from support.processes import run_program


@pytest.fixture(autouse=True)
def _needs_nvcc(has_nvcc):
    if not has_nvcc:
        pytest.skip("this build had no nvcc")


# The stand-in refuses a kernel that was not compiled for its GPU.
@pytest.mark.parametrize("capability", [75, 89, 120])
def test_it_is_one_kernel_on_any_gpu(on_card, programs, capability):
    words = [programs / "runtime_cuda_test", "--gtest_filter=FusedUpdate.ABucketTakesOneKernelAndNoScratch"]
    run = on_card(words, {"capability": capability}, DT_TEST_DEVICE="cuda")
    assert re.findall(r"kernels: (\d+) fused", run.stdout) == ["1", "1"]


def test_a_script_on_the_simulated_gpu_gets_the_values_of_the_hosts_update(programs):
    if not (programs.parent / "python/dt_runtime").exists():
        pytest.skip("this build has no Python package")
    script = Path(__file__).parent / "scripts/eight_bit.py"
    done = run_program([programs / "dt_launch", "--device", "sim", script], DT_PYTHON=sys.executable)
    assert done.stdout.splitlines() == ["8bit True True", "8bit_sr True True"]
