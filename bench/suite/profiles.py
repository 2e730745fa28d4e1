"""Where the processor's time goes, by perf."""

import collections
import re
import shutil
import subprocess
from collections.abc import Iterator

from kills import wait_until

from suite.contender import ENDLESS, Contender, running
from suite.figures import BenchError, Figure
from suite.setting import NO_CARD, Setting, output_of, program
from suite.sharding import TINY, enter_dt, rank_count

#: By the first pattern that a sample's library and symbol match.
GROUPS = {
    "matrix products": r"\[JIT\]|dnnl|mkl_|gemm|gemv",
    "dt's update, norm and sums": r"dt::offload|dt::comm|hwy::",
    "copies and fills": r"memcpy|memmove|memset|direct_copy|copy_kernel",
    "OpenMP's threads, spinning": r"libgomp",
    "Linux": r"\[kernel",
    "other operators, and their dispatch": r"libtorch|libc10",
    "the rest, mostly malloc": "",
}


def shares(setting: Setting, contender: Contender) -> Iterator[Figure]:
    """Of its first process."""
    samples = setting.scratch / "perf.data"
    record = ["perf", "record", "--quiet", "--no-buildid", "--event=cpu-clock", "--freq=999", f"--output={samples}"]
    with running([contender]):
        contender.turn(2)
        with subprocess.Popen([*record, "--pid", str(contender.ranks[0])]) as recorder:
            try:
                wait_until(lambda: samples.exists() and samples.stat().st_size > 0, 30)
                before = len(contender.steps)
                seconds = contender.turn(setting.rounds, least_seconds=2) * (len(contender.steps) - before)
            finally:
                recorder.terminate()
    report = output_of(
        ["perf", "report", "--stdio", "--quiet", "--show-nr-samples", "--sort", "dso,symbol", "--input", samples]
    )
    samples.unlink()
    counts = collections.Counter[str]()
    for count, place in re.findall(r"%\s+(\d+)\s+(.*)", report):
        counts[next(group for group, pattern in GROUPS.items() if re.search(pattern, place))] += int(count)
    if not counts:
        raise BenchError("perf took no samples. See /proc/sys/kernel/perf_event_paranoid.")
    yield Figure(f"{contender.name}: cores at work", [counts.total() / 999 / seconds])
    for group, count in counts.most_common():
        yield Figure(f"{contender.name}: {group}", [100 * count / counts.total()], "%")


def profile(setting: Setting) -> Iterator[Figure]:
    """Where the processor's time goes in the rows step and offload, and in reading frozen weights; needs perf"""
    if not shutil.which("perf"):
        raise BenchError("perf is not installed. Debian has it in linux-perf.")
    for name, offloaded in (("dt", False), ("dt, offloaded", True)):
        yield from shares(
            setting, enter_dt(setting, name, rank_count(setting), offloaded, TINY if setting.tiny else [])
        )
    command = [program("bench_disk"), setting.scratch, 8 if setting.tiny else 200, ENDLESS, "--frozen"]
    yield from shares(setting, Contender("frozen weights", command, NO_CARD, setting.scratch))
