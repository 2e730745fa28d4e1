"""Images that are valid, but large beside --host_memory."""

import re

from PIL import Image

BUDGET = "700MiB"


def write_large(run, side):
    for i in range(3):
        Image.new("L", (side, side), 50 * i).save(run.images / f"{i}.png", compress_level=1)


def test_one_that_cannot_fit_is_refused_before_training(demo):
    write_large(demo, 9000)
    said = demo.run(status=2, host_memory=BUDGET, max_train_steps=1)
    assert all(f"{i}.png takes 232 MiB" in said for i in range(3)), said
    assert "raise --host_memory" in said


def test_several_are_decoded_one_at_a_time(lora):
    def peak():
        return int(re.search(r"memory (\d+) MiB", lora.run(**flags))[1])

    flags = {"host_memory": BUDGET, "dataloader_num_workers": 4, "max_train_steps": 1}
    usual = peak()
    write_large(lora, 6000)  # Each takes 103 MiB.
    assert peak() < usual + 150
