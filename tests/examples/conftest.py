import pytest
from launching import launch
from rows import write_rows
from support.images import random_image
from support.probe import Probe


@pytest.fixture(scope="session")
def parts(programs):
    """Runs the schedules and the order of samples."""
    process = Probe(programs / "examples_probe")
    yield process
    process.close()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Five pairs of mixed sizes and formats, and two validation images. Shared: copy it before changing it."""
    folder = tmp_path_factory.mktemp("data")
    samples = [
        ((32, 32), "png", "a red circle"),
        ((51, 40), "webp", "the lazy dog"),
        ((40, 67), "png", ["naïve café", "crème brûlée", "über"]),
        ((20, 24), "jpg", "a red circle"),
        ((64, 64), "png", ""),
    ]
    rows = []
    for i, (size, extension, text) in enumerate(samples):
        rows.append({"image": f"{i}.{extension}", "conditioning_image": f"edges {i}.png", "text": text})
        random_image(*size, seed=i).save(folder / rows[-1]["image"])
        random_image(*size, seed=10 + i).save(folder / rows[-1]["conditioning_image"])
    write_rows(folder / "metadata.jsonl", rows)
    random_image(32, 32, seed=20).save(folder / "a.png")
    random_image(48, 48, seed=21).save(folder / "b c.png")
    return folder


@pytest.fixture(scope="session")
def flags(tiny_flux, data):
    """Four steps of two samples: the third step wraps around, and the fourth starts an epoch."""
    return {
        "pretrained_model_name_or_path": tiny_flux,
        "jsonl_for_train": data / "metadata.jsonl",
        "resolution": 32,
        "num_double_layers": 2,
        "num_single_layers": 1,
        "train_batch_size": 2,
        "max_train_steps": 4,
        "seed": 7,
        "learning_rate": 0.01,
        "lr_scheduler": "polynomial",
        "lr_warmup_steps": 0,
        # At the default, Adam would blow up the rounding error in a gradient that is all but zero.
        "adam_epsilon": 1e-4,
        "max_grad_norm": 0.1,
        "guidance_scale": 2.0,
        "validation_prompt": ["a blue square", "old lace"],
        "validation_image": [data / "a.png", data / "b c.png"],
        "validation_steps": 3,
        "validation_inference_steps": 3,
    }


@pytest.fixture(scope="session")
def train(programs, tmp_path_factory, flags):
    """Runs the trainer with `flags`, but for the changes given, into a new folder."""

    def run(ranks=1, status=0, **changes):
        return launch(programs / "dt_launch", tmp_path_factory.mktemp("run"), {**flags, **changes}, ranks, status)

    return run


@pytest.fixture(scope="session")
def subject(tmp_path_factory):
    """A folder of four images: square, wide and tall. Shared: copy it before changing it."""
    folder = tmp_path_factory.mktemp("subject")
    sizes = {"old_lace (1)": (32, 32), "old_lace (2)": (80, 40), "red_circle-3": (40, 72), "the_lazy_dog": (70, 36)}
    for i, (stem, size) in enumerate(sizes.items()):
        random_image(*size, seed=i).save(folder / f"{stem}.png")
    return folder
