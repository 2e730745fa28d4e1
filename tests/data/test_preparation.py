"""The check of inputs and the cache, on real ranks. The probe's encoder takes the mean of each row of pixels."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from support.files import write_files
from support.images import image_bytes
from support.processes import on_ranks, run_program

SIZES = [(8, 8), (16, 4), (8, 8), (8, 8), (16, 4)]


@pytest.fixture
def folder(tmp_path):
    files = {f"{i}.png": image_bytes(i, size=size) for i, size in enumerate(SIZES)}
    return write_files(tmp_path / "data", {**files, "copy.png": files["0.png"]})


@pytest.fixture
def prepare(programs, tmp_path):
    """Gives each rank's report, or with a `status` the message."""
    model = write_files(tmp_path / "model", {"weights": "1"})

    def run(ranks=1, status=0, environment=(), **request):
        request = {"output": tmp_path / "out", "cache": tmp_path / "cache", "model": model, **request}
        words = [*on_ranks(ranks), programs / "data_probe", json.dumps(request, default=str)]
        done = run_program(words, status, DT_DEVICE="cpu", **dict(environment))
        if status != 0:
            return done.stdout + done.stderr
        return [json.loads((tmp_path / "out" / f"{rank}.json").read_text()) for rank in range(ranks)]

    return run


def encoded(reports):
    return sum(batch[0] for report in reports for batch in report["batches"])


def assert_entries(reports, folder, side=4):
    for report in reports:
        for path, entry in zip(sorted(folder.iterdir()), report["entries"], strict=True):
            image = Image.open(path)
            size = (2 * side, side // 2) if image.width > image.height else (side, side)
            pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR)) / 127.5 - 1
            np.testing.assert_allclose(entry, pixels.mean(axis=(1, 2)), atol=1e-6)


def test_ranks_share_the_work_and_only_what_changed_is_encoded_again(prepare, folder, tmp_path):
    reports = prepare(ranks=2, folder=folder)
    assert_entries(reports, folder)
    assert [report["batches"] for report in reports] == [[[2, 3, 4, 4], [2, 3, 2, 8]], [[1, 3, 4, 4]]]

    before = (folder / "2.png").stat()
    (folder / "2.png").write_bytes(image_bytes(9, size=(8, 8)))
    os.utime(folder / "2.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    reports = prepare(folder=folder)
    assert_entries(reports, folder)
    assert encoded(reports) == 1
    assert_entries(prepare(folder=folder, side=2), folder, side=2)


def test_a_large_model_that_keeps_its_size_and_time_still_counts_as_changed(prepare, folder, tmp_path):
    weights = tmp_path / "model" / "weights"
    for letter in (b"a", b"b"):
        with weights.open("wb") as file:
            file.truncate(20 << 20)
            file.seek(100_000)
            file.write(letter)
        os.utime(weights, (0, 0))
        assert encoded(prepare(folder=folder)) == 5


def test_a_damaged_entry_is_never_used(prepare, folder, tmp_path):
    prepare(folder=folder)
    cut, flipped = sorted((tmp_path / "cache").rglob("*.safetensors"))[:2]
    cut.write_bytes(cut.read_bytes()[:-1])
    contents = bytearray(flipped.read_bytes())
    contents[8 + int.from_bytes(contents[:8], "little")] ^= 1
    flipped.write_bytes(contents)
    assert f"{flipped} is damaged" in prepare(folder=folder, status=1)
    assert_entries(prepare(folder=folder), folder)


def test_ranks_with_no_disk_in_common(prepare, folder, tmp_path):
    other = {"on rank 1": {"folder": shutil.copytree(folder, tmp_path / "copy"), "cache": tmp_path / "other cache"}}
    assert_entries(prepare(ranks=2, folder=folder, **other), folder)
    (tmp_path / "copy" / "3.png").unlink()
    assert "do not all have the same samples" in prepare(ranks=2, status=2, folder=folder, **other)


def test_one_report_names_every_bad_file(prepare, folder, tmp_path):
    empty = [f"empty {i}.png" for i in range(45)]
    pairs = [("absent.png", "cut.jpg"), ("0.png", "phone.png"), ("0.png", "1.png"), *((name, name) for name in empty)]
    rows = [{"image": image, "edges": edges, "text": ""} for image, edges in pairs]
    files = {"cut.jpg": image_bytes(0, "JPEG", (40, 40))[:-200], "phone.png": b"\0\0\0\x18ftypheic"}
    write_files(folder, {**files, **dict.fromkeys(empty, ""), "metadata.jsonl": rows})
    message = prepare(ranks=2, status=2, path=folder)
    assert message.count("the data has 48 faults") == 1
    assert f"and 8 more. All are listed in {tmp_path}/out/bad_inputs.txt" in message
    assert re.search(r"will not line up:\s+\S+0.png is 8 x 8, and \S+1.png is 16 x 4", message)
    lines = (tmp_path / "out" / "bad_inputs.txt").read_text().splitlines()
    for name in ["absent.png", "cut.jpg", "phone.png: its HEIC data is damaged", *empty]:
        assert sum(name in line for line in lines) == 1


def test_each_of_many_images_keeps_its_own_facts(prepare, tmp_path):
    files = {f"{i:03}.png": image_bytes(i % 7, size=SIZES[i % 5]) for i in range(401)}
    folder = write_files(tmp_path / "many", files)
    assert_entries(prepare(folder=folder), folder)


def test_a_rehearsal_reads_headers_alone_and_leaves_no_cache(prepare, folder, tmp_path):
    (folder / "0.png").write_bytes((folder / "0.png").read_bytes()[:60])
    venue = f"1 1 2 t4 {1 << 33} {1 << 33} 0 0 0 0"  # As Venue::text writes it: one rank on the CPU, with 8 GiB.
    [report] = prepare(folder=folder, environment={"DT_REHEARSAL": venue})
    assert report["batches"] == [[2, 3, 4, 4], [2, 3, 2, 8]]
    assert report["entries"] == [[0] * rows for rows in (4, 2, 4, 4, 2, 4)]
    assert not (tmp_path / "cache").exists()
