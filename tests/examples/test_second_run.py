"""What a second run makes of a folder that holds a finished one."""

import shutil

import pytest
from launching import launch


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in files
        if path.relative_to(folder).parts[0] not in ("cache", "logs")
    }


@pytest.fixture(params=[("train_controlnet", 2), ("train_dreambooth", 1)], ids=lambda case: case[0])
def run_in(request, programs, flags, tiny_sd1, subject):
    trainer, ranks = request.param
    whole = {"pretrained_model_name_or_path": tiny_sd1, "instance_data_dir": subject, "instance_prompt": "a dog"}
    whole |= {"validation_prompt": "a dog", "resolution": 32, "validation_inference_steps": 2}
    common = (flags if trainer == "train_controlnet" else whole) | {"max_train_steps": 2, "num_validation_images": 1}
    return lambda folder, **changes: launch(programs / "dt_launch", folder, common | changes, ranks, trainer=trainer)


def test_nothing_of_the_first_is_overwritten(run_in, tmp_path):
    run_in(tmp_path, seed=1)
    first = contents(tmp_path)

    run_in(tmp_path, train_batch_size=1, dry_run=True)
    assert contents(tmp_path).items() > first.items()

    second = run_in(tmp_path, seed=2)
    assert "superseded-1" in second.stdout
    assert contents(tmp_path / "superseded-1") == first
    now = {name: data for name, data in contents(tmp_path).items() if not name.startswith("superseded-1")}
    assert now.keys() == first.keys()
    assert now["metrics.jsonl"] != first["metrics.jsonl"]


def test_exporting_an_older_checkpoint_keeps_the_finished_weights(train, programs, flags):
    quick = {"validation_prompt": None, "validation_image": None, "max_train_steps": 2, "checkpointing_steps": 1}
    output = train(**quick).output
    finished = contents(output)
    export = flags | quick | {"max_train_steps": 0, "resume_from_checkpoint": "checkpoint-1"}
    launch(programs / "dt_launch", output, export)

    weights = "diffusion_pytorch_model.safetensors"
    now = contents(output)
    assert now.pop(weights) != finished[weights] == now[f"superseded-1/{weights}"]
    assert now.items() >= {name: data for name, data in finished.items() if name != weights}.items()


def test_a_token_after_the_wrong_flag_is_not_shown(train):
    token = "hf_" + "a1B" * 11
    run = train(use_auth_token=token, status=2)
    assert "belongs to no flag" in run.stderr
    assert token not in run.stderr


def test_a_pipeline_is_saved_into_its_own_base_which_is_kept(programs, tiny_sd1, subject, tmp_path):
    folder = shutil.copytree(tiny_sd1, tmp_path / "model")
    flags = {"pretrained_model_name_or_path": folder, "instance_data_dir": subject, "instance_prompt": "a dog"}
    flags |= {"resolution": 32, "max_train_steps": 1, "validation_prompt": "a dog", "validation_inference_steps": 2}
    launch(programs / "dt_launch", folder, flags, trainer="train_dreambooth")
    base, weights = contents(tiny_sd1), "unet/diffusion_pytorch_model.safetensors"
    assert contents(folder / "superseded-1") == base
    assert contents(folder)[weights] != base[weights]
    assert (folder / "validation/step-1/sheet.png").exists()
