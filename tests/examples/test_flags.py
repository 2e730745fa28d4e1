"""The built-in programs, diffusers' scripts and the manual agree on the flags."""

import re

import pytest
from flag_table import FIRST_TABLE, MANUAL, REFUSED, RUNTIME, UNNEEDED, read_all, script_defaults, tables
from launching import launch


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
