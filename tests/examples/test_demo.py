"""The run with no model named."""

import shutil

import diffusers
import numpy as np
import pytest
from launching import launch
from PIL import Image, ImageDraw

STEPS = 200


@pytest.fixture(scope="module")
def demo(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    moved = shutil.copy(programs / "dt_launch", folder)
    flags = {"max_train_steps": STEPS, "num_validation_images": 1, "validation_steps": STEPS}
    return launch(moved, folder / "output", flags, ranks=2)


def overlaps(demo, step):
    """For each validation outline, the intersection over union of its inside and the shape that was drawn."""
    for path in sorted(demo.output.glob("demo/data/validation/*.png")):
        outline = Image.open(path).convert("L").point(lambda level: 255 * (level > 127))
        line = np.asarray(outline) > 0
        ImageDraw.floodfill(outline, tuple(int(axis.mean()) for axis in line.T.nonzero()), 1)
        inside = np.asarray(outline) == 1
        drawn = (demo.image(step, f"{path.stem}-0").max(axis=2) > 127) & ~line
        yield (inside & drawn).sum() / (inside | drawn).sum()


def test_shapes_follow_new_outlines_only_after_training(demo):
    assert np.mean(list(overlaps(demo, 0))) < 0.5
    assert np.mean(list(overlaps(demo, STEPS))) > 0.85
    trained_on = {path.read_bytes() for path in demo.output.glob("demo/data/outlines/*.png")}
    assert trained_on.isdisjoint(path.read_bytes() for path in demo.output.glob("demo/data/validation/*.png"))


def test_it_says_what_it_is_and_ends_with_the_image(demo):
    assert demo.stdout.count("This is a demo") == 1
    assert "ZeRO stage 3, optimizer offloaded to the host, parameters offloaded to the host" in demo.stdout
    assert "--pretrained_model_name_or_path" in demo.stdout
    assert demo.stdout.splitlines()[-1] == str(demo.output / "validation" / f"step-{STEPS}" / "sheet.png")


def test_diffusers_opens_its_base_and_its_result(demo):
    controlnet = diffusers.FluxControlNetModel.from_pretrained(demo.output)
    pipeline = diffusers.FluxControlNetPipeline.from_pretrained(demo.output / "demo" / "base", controlnet=controlnet)
    assert pipeline.transformer.inner_dim == controlnet.inner_dim
    assert sum(path.stat().st_size for path in (demo.output / "demo" / "base").rglob("*")) < 4_000_000


def test_it_spares_a_real_result_in_the_default_folder(programs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "controlnet-model").mkdir()
    (tmp_path / "controlnet-model" / "config.json").write_text('{"joint_attention_dim": 4096}')
    assert "--output_dir" in launch(programs / "dt_launch", None, {}, status=2).stderr
    assert [path.name for path in tmp_path.glob("*/*")] == ["config.json"]
