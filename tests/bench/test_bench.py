"""The benchmark's harness, on tiny models and without DeepSpeed. No figure is judged."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import on_ranks, run_program

BENCH = Path(__file__).parents[2] / "bench"


def test_dt_and_its_peers_do_the_same_training(programs, tmp_path):
    rows = ["offload", "paged", "controlnet", "update"]
    flags = ["--tiny", "--rounds=1", "--peers=fsdp2,diffusers", "--scratch", tmp_path, "--json", tmp_path / "a.json"]
    variables = {**os.environ, "PYTHONPATH": str(BENCH), "DT_BUILD_DIR": str(programs.parent)}
    subprocess.run([sys.executable, "-m", "suite", *rows, *flags], env=variables, check=True, timeout=600)
    results = json.loads((tmp_path / "a.json").read_text())["rows"]
    for row in rows:
        assert any(figure["met"] is not None for figure in results[row])
    for row in rows[:3]:
        assert any(figure["name"].startswith("loss") for figure in results[row])
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_without_its_shortcuts_the_cpu_pages_and_computes_the_same(programs):
    sizes = ["--heads=1", "--double_blocks=1", "--single_blocks=1", "--side=2", "--text_tokens=4", "--steps=3"]
    words = [*on_ranks(2), programs / "bench_step", *sizes]
    usual, paged = (run_program([*words, *more], DT_DEVICE="cpu").stdout for more in ([], ["--no_shortcuts"]))
    assert "paged weights" in paged
    assert "paged weights" not in usual
    losses = re.findall("loss .*", paged)
    assert len(losses) == 3
    assert losses == re.findall("loss .*", usual)


@pytest.mark.parametrize("loss", ["1.02", "null"])
def test_a_peer_with_another_loss_fails_the_row_and_is_ended(loss, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    from suite.contender import Contender, check_agreement, race, running
    from suite.figures import BenchError

    def enter(name, value):
        steps = f"""echo $$ >"$0"; while :; do echo '{{"loss": {value}, "grad_norm": 1}}'; sleep 0.01; done"""
        return Contender(name, ["sh", "-c", steps, tmp_path / name], {}, tmp_path)

    ours, close, far = everyone = [enter("dt", 1), enter("close", 1.001), enter("far", loss)]
    with running(everyone):
        race(everyone, rounds=0)
    assert not Path("/proc", (tmp_path / "far").read_text().strip()).exists()
    assert check_agreement(ours, [close], 2)[0].median == pytest.approx(0.1, rel=0.01)
    with pytest.raises(BenchError, match="did not do the same work"):
        check_agreement(ours, [close, far], 2)
