"""Measures the planner. docs/benchmarks.md has the results.

table      plans full-size runs for small GPUs, from configs alone
accuracy   trains mid-size models on the simulated GPU, and compares their peaks with the plan's
full-size  trains a ControlNet for two steps at FLUX.1-dev's size; needs 45 GB of disk, and 22 GiB of memory on sim
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pipelines
from runs import GIB, Flags, Outcome, dreambooth, flux_controlnet, launch, write_data

DEVICE_TOLERANCE = 0.05
HOST_TOLERANCE = 0.10
SHORT: Flags = {"max_train_steps": 2, "num_validation_images": 1, "validation_inference_steps": 2}


def table_rows(scratch: Path, data: Path) -> Iterator[tuple[str, int, int, Flags]]:
    flux = pipelines.write_configs(pipelines.flux(), scratch / "flux")
    sd15 = pipelines.write_configs(pipelines.sd15(), scratch / "sd15")
    sdxl = pipelines.write_configs(pipelines.sdxl(), scratch / "sdxl")
    controlnet = flux_controlnet(flux, data)
    for device, host in ((80, 64), (24, 48), (6, 32)):
        yield "FLUX ControlNet", device, host, controlnet
    yield "FLUX ControlNet at 1024", 12, 48, controlnet | {"resolution": 1024}
    prior: Flags = {"with_prior_preservation": True, "class_prompt": "a circle", "class_data_dir": scratch / "class"}
    offloads: Flags = {"zero_stage": 2, "offload_optimizer_device": "cpu", "offload_param_device": "cpu"}
    yield "SD 1.5 DreamBooth", 3, 18, dreambooth(sd15, data, "fp16", 512) | prior | offloads
    yield "SDXL DreamBooth", 6, 48, dreambooth(sdxl, data, "bf16", 1024)
    state: Flags = {"optimizer_state": "8bit_sr", "nvme_path": scratch / "state"}
    yield "FLUX DreamBooth", 8, 64, dreambooth(flux, data, "bf16", 512) | state


def table(scratch: Path, data: Path, arguments: argparse.Namespace) -> bool:
    print("| Run | GPU | Host | Device peak | Host peak | Disk a step | Step | Validation | Bottleneck | Dry run |")
    for name, device, host, flags in table_rows(scratch, data):
        if arguments.only not in f"{name} {device}":
            continue
        budgets: Flags = {"device": "sim", "device_memory": f"{device}GiB", "host_memory": f"{host}GiB"}
        outcome = launch(flags | budgets | {"dry_run": True}, scratch / "plan")
        plan = outcome.plan
        validation = sum(plan["phases"][phase]["seconds"] for phase in ("sampling", "decoding"))
        print(
            f"| {name} | {device} GiB ({plan['card']}) | {host} GiB | {plan['peak_device_bytes'] / GIB:.1f} GiB "
            f"| {plan['peak_host_bytes'] / GIB:.1f} GiB | {plan['disk_bytes_per_step'] / GIB:.1f} GiB "
            f"| {plan['seconds_per_step']:.1f} s | {validation:.0f} s | {plan['bottleneck']} "
            f"| {outcome.cpu_seconds:.0f} s |",
            flush=True,
        )
        if arguments.verbose:
            print(outcome.output)
    return True


def compare(name: str, outcome: Outcome, arguments: argparse.Namespace) -> bool:
    """Prints a run's peaks beside its plan's, and says whether they agree. A GPU is not held to these bounds."""
    plan = outcome.plan
    device = max(step["peak_device_bytes"] for step in outcome.steps)
    simulated = arguments.device == "sim"
    host = outcome.resident_bytes - (device if simulated else 0)
    print(
        f"| {name} | device: {plan['peak_device_bytes'] / GIB:.3f} GiB planned, {device / GIB:.3f} real "
        f"| host: {plan['peak_host_bytes'] / GIB:.2f} GiB planned, {host / GIB:.2f} real "
        f"| {outcome.steps[-1]['seconds']:.1f} s a step, {outcome.seconds:.0f} s in all |",
        flush=True,
    )
    if arguments.verbose:
        print(outcome.output)
    # For a GPU of over 1 GiB a plan adds fragmentation, which the simulated one does not have.
    most = device * (1 + DEVICE_TOLERANCE) if plan["device_memory"] <= GIB else plan["device_memory"]
    return not simulated or (
        device <= plan["peak_device_bytes"] <= most and abs(plan["peak_host_bytes"] - host) <= HOST_TOLERANCE * host
    )


def accuracy(scratch: Path, data: Path, arguments: argparse.Namespace) -> bool:
    flux = pipelines.write_weights(pipelines.flux(narrower=4), scratch / "flux")
    sd15 = pipelines.write_weights(pipelines.sd15(narrower=2), scratch / "sd15")
    controlnet = flux_controlnet(flux, data) | {"resolution": 128, "max_sequence_length": 64}
    controlnet |= {"gradient_accumulation_steps": 2, "validation_image": [data / "0.png", data / "1.png"]}
    cases: dict[str, Flags] = {
        "FLUX ControlNet, paged": controlnet | {"device_memory": "512MiB"},
        "FLUX ControlNet, from its files": controlnet | {"device_memory": "512MiB", "host_memory": "2.5GiB"},
        "SD DreamBooth, paged": dreambooth(sd15, data, "bf16", 128) | {"device_memory": "400MiB"},
        "SD LoRA, resident": dreambooth(sd15, data, "bf16", 128) | {"device_memory": "1GiB", "rank": 8},
    }
    verdicts = [
        compare(name, launch(flags | SHORT | {"device": arguments.device}, scratch / name), arguments)
        for name, flags in cases.items()
        if arguments.only in name
    ]
    return all(verdicts)


def full_size(scratch: Path, data: Path, arguments: argparse.Namespace) -> bool:
    flags = flux_controlnet(pipelines.write_weights(pipelines.flux(), scratch / "flux"), data) | SHORT
    if arguments.device == "sim":
        flags |= {"optimizer_state": "8bit", "host_memory": "15GiB"}
        flags |= {"gradient_accumulation_steps": 1, "validation_image": data / "0.png", "max_train_samples": 2}
    budgets = ["6GiB"] if arguments.device == "sim" else ["auto", "24GiB"]
    verdicts = [
        compare(
            f"FLUX ControlNet, --device_memory {budget}",
            launch(flags | {"device": arguments.device, "device_memory": budget}, scratch / budget),
            arguments,
        )
        for budget in budgets
    ]
    return all(verdicts)


def main() -> None:
    measurements = {"table": table, "accuracy": accuracy, "full-size": full_size}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--device", choices=["sim", "cuda"], default="sim", help="for real runs")
    parser.add_argument("--only", default="", help="the rows whose name holds this text")
    parser.add_argument(
        "--scratch", type=Path, default=pipelines.ROOT / "build", help="where weights go, for the while"
    )
    parser.add_argument("--verbose", action="store_true", help="show what dt_launch printed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        scratch = Path(folder)
        if not measurements[arguments.measurement](scratch, write_data(scratch / "data"), arguments):
            raise SystemExit("A plan was further from its run than it may be.")


if __name__ == "__main__":
    main()
