"""Downloads take linear time, and leave no litter however they end."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from support.local_hub import COMMIT
from support.probe import InputError

COUNTER = """
import fnmatch, os
def counted(match):
    def call(*arguments):
        with open(os.environ["MATCHES"], "a") as file:
            file.write(".")
        return match(*arguments)
    return call
fnmatch.fnmatchcase = counted(fnmatch.fnmatchcase)
"""


def test_names_are_not_matched_each_against_each(formats, hub, tmp_path):
    files = hub.repositories["owner/data"] = {f"{i}.txt": b"%d" % i for i in range(60)}
    (tmp_path / "sitecustomize.py").write_text(COUNTER)
    formats("environment", variables={"PYTHONPATH": str(tmp_path), "MATCHES": str(tmp_path / "matches")})
    try:
        formats("dataset", id="owner/data", token=hub.token)
    finally:
        formats("environment", variables={"PYTHONPATH": os.environ.get("PYTHONPATH", "")})
    assert sorted(hub.downloads) == sorted(files)
    assert len(files) <= len((tmp_path / "matches").read_text()) < 5 * len(files)


@pytest.fixture
def stalled(hub):
    """A request for a data set of which two files never arrive in full."""
    hub.repositories["owner/data"] = {name: name.encode() * 100 for name in ("a.txt", "b.txt", "c.txt")}
    hub.stalled = {"b.txt", "c.txt"}
    return {"id": "owner/data", "token": hub.token}


def await_partial_files(folder, count):
    deadline = time.monotonic() + 120
    while len(list(folder.rglob("*.incomplete"))) != count:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_ctrl_c_leaves_no_partial_file(programs, hub, stalled, tmp_path):
    variables = {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
    variables |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = ["env", "--default-signal=INT", programs / "formats_probe"]  # A background job would ignore it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | variables) as program:
        program.stdin.write(json.dumps({"command": "dataset", **stalled}).encode() + b"\n")
        program.stdin.flush()
        await_partial_files(tmp_path, 2)
        program.send_signal(signal.SIGINT)
    await_partial_files(tmp_path, 0)


def test_a_transfer_that_is_given_up_leaves_no_partial_file(formats, hub, stalled, tmp_path):
    # A shell gives the listing, since Python would take longer to start than the short timeout allows.
    listing = json.dumps({"commit": COMMIT, "files": sorted(hub.repositories["owner/data"])})
    python = tmp_path / "python"
    python.write_text(
        f"""#!/bin/sh\n[ -e "$0.listed" ] && exec "{sys.executable}" "$@"\n: > "$0.listed"; echo '{listing}' >&0\n"""
    )
    python.chmod(0o755)
    formats("environment", variables={"DT_PYTHON": str(python), "DT_SERVICE_TIMEOUT": "0.15"})
    with pytest.raises(InputError, match="stood still"):
        formats("dataset", **stalled)
    assert {"b.txt", "c.txt"} <= set(hub.downloads)
    assert not list(tmp_path.rglob("*.incomplete"))
