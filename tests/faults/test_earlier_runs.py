"""Whatever a run would write over, it moves to superseded-N/ first."""

import pytest


def kept(folder, name):
    return [path.read_bytes() for path in sorted(folder.glob(f"superseded-*/{name}"))]


@pytest.mark.parametrize("own_folder", [False, True])
def test_exports_are_kept(lora, tmp_path, own_folder):
    folder = tmp_path / "session" if own_folder else lora.output
    flags = {"max_train_steps": 1, "save_n_steps": 1, "Session_dir": folder if own_folder else None}
    flags |= {"placeholder_token": "<x>", "initializer_token": "red", "instance_prompt": "<x>"}
    names = ["out_step_1.safetensors", "out_step_1/learned_embeds.safetensors"]
    lora.run(**flags)
    first = [[(folder / name).read_bytes()] for name in names]
    assert "superseded-1" in lora.run(seed=2, **flags)
    assert [kept(folder, name) for name in names] == first


def test_what_came_after_the_resumed_checkpoint_is_kept(demo):
    flags = {"max_train_steps": 3, "checkpointing_steps": 2, "resume_from_checkpoint": "latest"} | demo.validation()
    names = ["metrics.jsonl", "validation/step-3/sheet.png"]
    demo.run(**flags)
    first = [[(demo.output / name).read_bytes()] for name in names]
    demo.run(learning_rate=0.01, **flags)
    assert [kept(demo.output, name) for name in names] == first


def test_images_are_kept_from_a_run_that_takes_no_step(lora):
    flags = {"max_train_steps": 0} | lora.validation()
    lora.run(**flags)
    first = (lora.output / "validation/step-0/0-0.png").read_bytes()
    lora.run(seed=2, **flags)
    assert kept(lora.output, "validation/step-0/0-0.png") == [first]


def test_a_result_that_could_not_move_in_is_kept(lora):
    (lora.output / ".result.partial").mkdir(parents=True)
    (lora.output / ".result.partial/weights").write_bytes(b"whole")
    assert ".result.partial" in lora.run(max_train_steps=1)
    assert kept(lora.output, ".result.partial/weights") == [b"whole"]


def test_an_export_into_the_folder_of_another_run_sets_that_run_aside(demo, tmp_path):
    demo.run(output_dir=tmp_path / "other", max_train_steps=1, checkpointing_steps=1)
    demo.run(seed=2, max_train_steps=2, checkpointing_steps=2)
    metrics = (demo.output / "metrics.jsonl").read_bytes()
    demo.run(max_train_steps=0, resume_from_checkpoint=tmp_path / "other/checkpoint-1")
    assert (demo.steps(), demo.checkpoints()) == (1, [])
    assert kept(demo.output, "metrics.jsonl") == [metrics]
    assert (demo.output / "superseded-1/checkpoint-2").exists()
