"""Runs dt beside its peers, and prints each figure's median over the rounds, with the least and the greatest.

On the CPU nothing crosses a link: ratios show the runtime's overhead, not a GPU's speed. Keep the machine idle.
The status is 1 if a row failed or its losses disagreed. A missed goal is only reported.
"""

import argparse
import importlib.metadata
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from suite import (
    ROOT,
    efficiency,
    full_flux,
    link,
    meetings,
    modelled,
    others,
    parts,
    profiles,
    records,
    sharding,
    trainers,
)
from suite.figures import BenchError, Figure
from suite.plot import draw
from suite.setting import BUILD, PACKAGES, Setting

Row = Callable[[Setting], Iterator[Figure]]

GOALS: list[Row] = [
    sharding.step,
    sharding.offload,
    sharding.paged,
    parts.update,
    parts.reduce_scatter,
    trainers.controlnet,
    trainers.controlnet_fp32,
    trainers.start,
    modelled.modelled,
    efficiency.efficiency,
    meetings.meetings,
    full_flux.busy_share,
    full_flux.adafactor_host,
    sharding.scaling,
    parts.disk,
]
MORE: list[Row] = [
    sharding.wide,
    link.link_bytes,
    link.modelled_script,
    profiles.profile,
    records.records,
    *others.ROWS,
]
ROWS = {row.__name__: row for row in GOALS + MORE}
PEERS = ["deepspeed", "fsdp2", "diffusers"]


def parse_arguments() -> argparse.Namespace:
    def listed(rows: list[Row]) -> str:
        return "".join(f"  {row.__name__:<17}{row.__doc__}\n" for row in rows)

    parser = argparse.ArgumentParser(
        prog="bench/run",
        description=__doc__,
        epilog=f"rows that run if none is named:\n{listed(GOALS)}\nother rows:\n{listed(MORE)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the rows that train beside a peer")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each contender (7)")
    parser.add_argument("--peers", default=",".join(PEERS), help="with commas (%(default)s)")
    parser.add_argument("--tiny", action="store_true", help="try the harness on models too small to measure")
    parser.add_argument("--json", type=Path, default=BUILD / "bench/results.json", metavar="FILE", help="%(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the rows step and offload, as PNG or SVG")
    parser.add_argument("--scratch", type=Path, default=BUILD, metavar="DIR", help="for models and the disk tier")
    arguments = parser.parse_intermixed_args()
    arguments.rows = list(dict.fromkeys(arguments.rows)) or [row.__name__ for row in GOALS]
    arguments.peers = arguments.peers.split(",")
    for kind, given, known in (("row", arguments.rows, ROWS), ("peer", arguments.peers, PEERS)):
        for name in given:
            if name not in known:
                parser.error(f"there is no {kind} {name!r}. Choose from {', '.join(known)}.")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if arguments.plot and not {"step", "offload"} & set(arguments.rows):
        parser.error("--plot draws the rows step and offload. Name one of them.")
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg"):
        parser.error("--plot needs a file that ends in .png or .svg.")
    if not arguments.scratch.is_dir():
        parser.error(f"--scratch {arguments.scratch} is no folder.")
    for file in filter(None, (arguments.json, arguments.plot)):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.open("a").close()
        except OSError as error:
            parser.error(f"cannot write {file}: {error.strerror}.")
    return arguments


def describe_machine() -> dict[str, object]:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = importlib.metadata.distributions(path=[*sys.path, str(PACKAGES)])
    versions = {
        one.name: one.version for one in packages if one.name in ("torch", "deepspeed", "diffusers", "accelerate")
    }
    return {"processor": names[0] if names else "unknown", "cores": len(os.sched_getaffinity(0)), **versions}


def main() -> int:
    arguments = parse_arguments()
    # Contenders are ended on the way out. One that was left stopped would hold its memory for ever.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    # The user's settings for dt and accelerate must not reach one contender alone.
    for name in [name for name in os.environ if name.startswith(("DT_", "ACCELERATE_"))]:
        del os.environ[name]
    os.environ.update(DT_BUILD_DIR=str(BUILD), PYTHONPATH=str(ROOT / "bench"), HF_HUB_OFFLINE="1")
    if arguments.device == "cpu":
        print("On the CPU nothing crosses a link: these ratios show the runtime's overhead, not a GPU's speed.")

    found: dict[str, list[Figure]] = {}
    failures: dict[str, str] = {}
    with tempfile.TemporaryDirectory(dir=arguments.scratch.resolve()) as scratch:
        os.environ["HF_HOME"] = scratch
        setting = Setting(Path(scratch), arguments.device, arguments.rounds, arguments.peers, arguments.tiny)
        for name in arguments.rows:
            print(f"\n{name}: {ROWS[name].__doc__}", flush=True)
            start, found[name] = time.monotonic(), []
            try:
                for figure in ROWS[name](setting):
                    found[name].append(figure)
                    print(f"  {figure}", flush=True)
            except BenchError as error:
                failures[name] = str(error)
                print(f"  FAILED: {error}")
            print(f"  [{time.monotonic() - start:.0f} s]", flush=True)
            results = {
                "machine": describe_machine(),
                "device": setting.device,
                "tiny": setting.tiny,
                "failures": failures,
            }
            results["rows"] = {row: [figure.record() for figure in figures] for row, figures in found.items()}
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\nThe figures: {arguments.json}")
    if failures:
        print(f"These rows failed: {', '.join(failures)}")
    elif arguments.plot:
        draw([*found.get("step", []), *found.get("offload", [])], arguments.device, arguments.plot)
        print(f"The plot: {arguments.plot}")
    return int(bool(failures))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except BenchError as failure:
        sys.exit(f"error: {failure}")
