"""Images as people have them train exactly as their clean twins do, in both trainers."""

import shutil

import pillow_heif
import pytest
from launching import launch
from PIL import Image, ImageDraw
from rows import write_rows
from support.images import DISPLAY_P3, blended, in_srgb, random_image, with_alpha

pillow_heif.register_heif_opener()


def write_wild(folder):
    half_hidden = random_image(32, 32).convert("RGBA")
    half_hidden.putalpha(Image.linear_gradient("L").resize((32, 32)).point(lambda level: 255 * (level > 127)))
    half_hidden.save(folder / "0.png")
    lines = Image.new("RGBA", (32, 32))
    ImageDraw.Draw(lines).ellipse((4, 4, 28, 28), outline="black")
    lines.save(folder / "1.png")
    random_image(40, 32, 2).save(folder / "2.jpg", icc_profile=DISPLAY_P3)
    # Both are lossless and in RGB, since libraries round their way from YUV differently.
    random_image(64, 64, 3).save(folder / "3.HEIC", quality=-1, chroma=444, matrix_coefficients=0)
    random_image(32, 32, 4).convert("L").save(folder / "4.jpg", "AVIF", quality=100)
    random_image(8, 8, 5).save(folder / "5.png")
    random_image(2, 3000, 6).save(folder / "6.png")
    half_hidden.rotate(90).save(folder / "7.tga", rle=True)


def test_an_alpha_mask_that_hides_nothing_is_noted(programs, tiny_sd1, subject, tmp_path):
    folder = shutil.copytree(subject, tmp_path / "images")
    flags = {"pretrained_model_name_or_path": tiny_sd1, "instance_data_dir": folder, "instance_prompt": "a dog"}
    flags |= {"resolution": 32, "max_train_steps": 0, "rank": 1, "alpha_mask": True}
    said = launch(programs / "dt_launch", tmp_path / "opaque", flags, trainer="train_dreambooth").stdout
    assert "the 4 of 4 that were checked are all opaque" in said
    with_alpha(32, 32).save(folder / "z.png")
    assert "opaque." not in launch(programs / "dt_launch", tmp_path / "out", flags, trainer="train_dreambooth").stdout


@pytest.mark.parametrize("trainer", ["train_controlnet", "train_dreambooth"])
def test_wild_images_train_as_their_twins(programs, tiny_flux, tmp_path, trainer):
    wild = tmp_path / "wild"
    wild.mkdir()
    write_wild(wild)

    def twins(background):
        folder = tmp_path / background
        folder.mkdir()
        for file in wild.iterdir():
            image = Image.open(file)
            (in_srgb(image) if file.name == "2.jpg" else blended(image, background)).save(folder / f"{file.stem}.png")
        return folder

    def run(folder, **changes):
        flags = {"pretrained_model_name_or_path": tiny_flux, "resolution": 32, "seed": 1, "max_sequence_length": 4}
        flags |= {"train_batch_size": 8, "max_train_steps": 1, "cache_dir": tmp_path / "cache"}
        if trainer == "train_controlnet":
            files = sorted(map(str, folder.iterdir()))
            rows = [{"image": file, "conditioning_image": file, "text": "a dog"} for file in files]
            write_rows(tmp_path / "rows.jsonl", rows)
            flags |= {"jsonl_for_train": tmp_path / "rows.jsonl", "num_double_layers": 1, "num_single_layers": 0}
        else:
            flags |= {"instance_data_dir": folder, "instance_prompt": "a dog", "rank": 1, "center_crop": True}
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        done = launch(programs / "dt_launch", tmp_path / "out", flags | changes, trainer=trainer)
        return (done.metric("loss"), done.metric("grad_norm")), done.stdout

    on_white, said = run(wild)
    assert on_white == run(twins("white"))[0]
    assert "5.png, of 8 x 8, is enlarged 4.0 times\n" in said
    assert "6.png, of 2 x 3000, is enlarged 16.0 times, keeps 0.067% of its area\n" in said
    assert "note: 2 of the images are much enlarged" in said
    assert "one flat colour" not in said

    # The cache is the same, and must not answer for another background.
    on_black, said = run(wild, background_color="#000000")
    assert on_white != on_black == run(twins("black"))[0]
    assert f"choose another --background_color:\n  {wild}/1.png\n" in said
