import pytest
from demo_runs import DemoRun


@pytest.fixture(params=[("train_controlnet", 2), ("train_dreambooth", 1)], ids=lambda case: case[0])
def demo(request, tmp_path):
    return DemoRun(*request.param, tmp_path)


@pytest.fixture
def lora(tmp_path):
    return DemoRun("train_dreambooth", 1, tmp_path)
