"""Takes each planned full-size run to its end on the stand-in GPU, under LibTorch's real allocator.

It fails if an allocation does, or if a plan with expandable segments, for a GPU of up to 24 GiB, is more than 5% from
what was reserved. A larger GPU keeps its activations, which the rehearsal overcounts; see docs/benchmarks.md.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pipelines
from measure import table_rows
from runs import GIB, LAUNCHER, Flags, launch, write_data

TOLERANCE = 0.05
LIBRARIES = LAUNCHER.parents[1] / "cuda_stand_in"
# A validation comes between the steps, since what one phase leaves behind fragments the next.
STEPS = 2
SHORT: Flags = {"max_train_steps": STEPS, "validation_steps": 1, "validation_inference_steps": 2}


def rows(scratch: Path) -> Iterator[tuple[str, int, int, Flags]]:
    """The planned runs, and the FLUX ControlNet's smallest GPU twice."""
    for name, device, host, flags in table_rows(scratch, write_data(scratch / "data")):
        short = flags | SHORT | ({"num_class_images": 4} if "class_prompt" in flags else {})
        yield name, device, host, short
        if (name, device) == ("FLUX ControlNet", 6):
            yield f"{name}, two ranks", device, host, short | {"num_processes": 2}


def run(name: str, device: int, flags: Flags, expandable: bool, scratch: Path, verbose: bool) -> bool:
    folder, log = scratch / "run", scratch / "cuda.log"
    card = {
        "LD_PRELOAD": str(LIBRARIES / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(LIBRARIES),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "CUDA_STAND_IN_CARDS": "2",
        "CUDA_STAND_IN_LOG": str(log),
        "CUDA_STAND_IN_MEMORY_MIB": str(device * 1024),
        "CUDA_STAND_IN_THIN_HOST": "1",
        "CUDA_STAND_IN_VIRTUAL_MEMORY": str(int(expandable)),
        "CUDA_STAND_IN_WORKSPACE_MIB": "4096",  # So every convolution takes all that dt allows it.
    }
    outcome = launch(flags | {"device": "cuda"}, folder, card)
    events = [json.loads(line) for line in log.read_text().splitlines()]
    ends = [event for event in events if event["event"] == "exit"]
    failures = sum(event["event"] == "refused" for event in events) + sum(end["out_of_memory_errors"] for end in ends)
    planned, reserved = outcome.plan["peak_device_bytes"], max(end["peak_device_bytes"] for end in ends)
    print(
        f"| {name} | {device} GiB | {'on' if expandable else 'off'} | {planned / GIB:.2f} GiB "
        f"| {reserved / GIB:.2f} GiB | {planned / reserved - 1:+.1%} | {failures} "
        f"| {outcome.plan['seconds_per_step']:.1f} s |",
        flush=True,
    )
    if verbose:
        print(outcome.output, *ends, sep="\n")
    log.unlink()
    for made in (folder, scratch / "class"):
        shutil.rmtree(made, ignore_errors=True)
    close = abs(planned / reserved - 1) <= TOLERANCE or not expandable or device > 24
    return failures == 0 and len(outcome.steps) == STEPS and close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows whose name, GPU and on or off hold this text")
    parser.add_argument("--scratch", type=Path, default=LAUNCHER.parents[1], help="where files go, for the while")
    parser.add_argument("--verbose", action="store_true", help="show what dt_launch printed")
    arguments = parser.parse_args()
    if not LIBRARIES.is_dir():
        raise SystemExit(f"{LIBRARIES} is missing. Build the target dt_cuda_stand_in, against a torch with CUDA.")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        scratch = Path(folder)
        for family in (pipelines.flux, pipelines.sd15, pipelines.sdxl):
            pipelines.write_weights(family(), scratch / family.__name__, sparse=True)
        print("| Run | GPU | Expandable segments | Planned | Reserved | Difference | Failures | Modelled step |")
        verdicts = [
            run(name, device, flags | {"host_memory": f"{host}GiB"}, expandable, scratch, arguments.verbose)
            for name, device, host, flags in rows(scratch)
            for expandable in (True, False)
            if arguments.only in f"{name} {device} {'on' if expandable else 'off'}"
        ]
    if not verdicts:
        raise SystemExit(f"No row has {arguments.only!r} in its name.")
    if not all(verdicts):
        raise SystemExit("A plan did not hold.")


if __name__ == "__main__":
    main()
