"""The built-in programs, diffusers' scripts and the manual agree on the flags."""

import re

import pytest
from flag_table import (
    FIRST_TABLE,
    KOHYA_REFUSED,
    KOHYA_SYNONYMS,
    KOHYA_UNNEEDED,
    MANUAL,
    REFUSED,
    RUNTIME,
    UNNEEDED,
    read_all,
    script_defaults,
    tables,
)
from launching import launch
from support.probe import InputError


@pytest.fixture(scope="module")
def scripts(programs):
    return read_all(programs / "dt_launch")


def as_value(text):
    try:
        return float(text)
    except ValueError:
        return text


@pytest.mark.parametrize("script", script_defaults())
def test_every_flag_of_a_script_is_known_and_has_its_default(scripts, script):
    for name, default in script_defaults()[script].items():
        flag = scripts[script][name]
        assert (flag.takes == "") == (default == "switch"), name
        if flag.group not in (UNNEEDED, REFUSED, RUNTIME):
            assert as_value(flag.default) == as_value("" if default in ("None", "switch") else default), name


def test_the_manual_is_up_to_date(scripts):
    written = FIRST_TABLE + MANUAL.read_text().split(FIRST_TABLE)[1]
    assert written == tables(scripts), "run: .venv/bin/python tests/examples/flag_table.py build/bin/dt_launch"


def test_what_the_help_calls_unneeded_or_refused_is_so(scripts, programs, tiny_sd1, subject, tmp_path):
    def run(names, status):
        flags = {name[2:]: "1" if known[name].takes else True for name in names}
        flags |= {"pretrained_model_name_or_path": tiny_sd1, "instance_data_dir": subject, "instance_prompt": "a"}
        flags |= {"max_train_steps": 0, "resolution": 32, "report_to": "none"}
        return launch(programs / "dt_launch", tmp_path, flags, status=status, trainer="train_dreambooth")

    known = scripts["train_dreambooth"]
    unneeded = [name for name, flag in known.items() if flag.group == UNNEEDED]
    noted = re.findall(r"^note: (--\w+) has no effect: ", run(unneeded, 0).stdout, re.MULTILINE)
    assert "--set_grads_to_none" in noted
    assert sorted(noted) == sorted(unneeded)
    for name in (name for name, flag in known.items() if flag.group == REFUSED):
        assert f"{name} is not supported. Leave it out: {known[name].meaning}." in run([name], 2).stderr


@pytest.mark.parametrize("trainer", ["train_dreambooth", "train_controlnet"])
def test_each_flag_of_kohyas_works_is_noted_or_points_to_one_that_exists(scripts, parts, trainer):
    def give(names):
        words = [word for name in names for word in ([name, "3"] if known[name].takes else [name])]
        return parts("settings", trainer=trainer, flags=words)

    known = scripts[trainer]
    synonyms, unneeded, refused = (
        [name for name, flag in known.items() if flag.group == group]
        for group in (KOHYA_SYNONYMS, KOHYA_UNNEEDED, KOHYA_REFUSED)
    )
    assert min(map(len, (synonyms, unneeded, refused))) > 10
    for name in synonyms:
        own = known[name].meaning.removeprefix("the same as ")
        assert known[own].takes == known[name].takes or known[name].takes == "TEXT"
        assert give([name])["values"][own[2:]] == give([own])["values"][own[2:]] != give([])["values"].get(own[2:])
        with pytest.raises(InputError, match=f"{name} is another name for {own}"):
            give([name, own])
    assert [note.split()[0] for note in give(unneeded)["notes"]] == unneeded
    with pytest.raises(InputError) as refusal:
        give(refused)
    assert re.findall(r"^  (--\w+): ", str(refusal.value), re.MULTILINE) == refused
    named = {word for name in unneeded + refused for word in re.findall(r"--\w\w+", known[name].meaning)}
    assert named <= scripts["train_dreambooth"].keys()


def test_a_resolution_may_name_both_sides_of_its_square(parts):
    for text in ("640", "640,640", "640, 640", "640x640"):
        assert parts("settings", flags=["--resolution", text])["side"] == 640
    with pytest.raises(InputError, match="--resolution 576 --enable_bucket"):
        parts("settings", flags=["--resolution", "512,768"])
    for text in ("0", "512,", "5e2", "512,512,512", "99999999999"):
        with pytest.raises(InputError, match="--resolution must be a whole number"):
            parts("settings", flags=["--resolution", text])
