"""The plan for eight machines, as the row `efficiency` gets it."""

from pathlib import Path

BENCH = Path(__file__).parents[2] / "bench"


def test_only_what_is_trained_crosses_the_network(programs, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    from suite import efficiency
    from suite.setting import Setting

    setting = Setting(tmp_path, "cpu", 1, [], tiny=False)
    plan = efficiency.rehearse(efficiency.full_size_runs(setting)["ControlNet"], setting, "RTX 4090", 64, 128 << 30)
    # A gradient crosses in fp32, and a bf16 weight once or twice, at 10 GB/s.
    assert 5.5 < plan["busy_seconds"]["collective"] * 10e9 / plan["trained_elements"] < 8.1
