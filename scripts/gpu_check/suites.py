"""The checks that compare values with a reference: the C++ suites, and a script beside plain accelerate."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

import machine
from runner import Check, CheckError, Command, Runner, StatusError, mpirun

ON_THE_GPU = "-*/cpu_*"
# Two ranks on one GPU take turns on it, which makes each collective slow. So these are a few of the cases.
PARITY_OVER_NCCL = "*/accelerator_stage3_hostoptimizer_hostweights_*:*/accelerator_stage?_bf16_accumulate2"
PAGED = "--zero_stage 3 --offload_optimizer_device cpu --offload_param_device cpu --bucket_size 64KiB --weight_cache 0"
# They are those of the Python tests. The weights' is relative to how far training moved them.
TOLERANCES = {
    "no": {"loss": 1e-5, "norm": 1e-4, "weights": 1e-4},
    "bf16": {"loss": 5e-3, "norm": 2e-2, "weights": 5e-2},
}


@dataclass
class Layout:
    """How many ranks run, and on which GPUs."""

    name: str
    ranks: int
    gpus: list[machine.Gpu]
    over_nccl: bool = False
    settings: dict[str, str] = field(default_factory=dict)
    wrapper: Command = ()

    def run(self, check: Check, command: Command, **variables: str) -> str:
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.label for gpu in self.gpus)}
        return check.run([*mpirun(self.ranks), *self.wrapper, *command], visible | self.settings | variables)

    def check_transport(self, output: str) -> None:
        """dt falls back to MPI where NCCL fails, and the run then succeeds without it."""
        transports = re.findall("the ranks communicate over (.*)", output) or ["a transport that they did not name"]
        if self.over_nccl and (other := next((name for name in transports if not name.startswith("NCCL")), None)):
            raise CheckError(f"the ranks did not use NCCL, but {other}")


def alone(runner: Runner) -> Layout:
    return Layout("1 rank", 1, runner.gpus[:1])


def shared(runner: Runner) -> Layout:
    return Layout("2 ranks on one GPU", 2, runner.gpus[:1])


def apart(runner: Runner) -> Layout:
    return Layout("a rank on each GPU", len(runner.gpus), runner.gpus, over_nccl=True)


def pair_over_nccl(runner: Runner) -> Layout:
    """NCCL refuses two ranks on one GPU only if it takes them for one machine's, and NCCL_HOSTID decides that."""
    if len(runner.gpus) > 1:
        return Layout("2 GPUs", 2, runner.gpus[:2], over_nccl=True)
    sockets = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_MNNVL_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
    own_host = ["sh", "-c", 'export NCCL_HOSTID="rank-$OMPI_COMM_WORLD_RANK"; exec "$@"', "sh"]
    return Layout("one GPU as 2 hosts", 2, runner.gpus, over_nccl=True, settings=sockets, wrapper=own_host)


def count_passes(check: Check, passed: set[str], proof: str) -> None:
    """A suite succeeds when it skips everything, so a test with `proof` in its name must have passed."""
    if not any(proof in name for name in passed):
        raise CheckError(f"no test named *{proof}* passed, so the GPU went untested")
    check.result.note = f"{len(passed)} tests passed"
    check.result.on_gpu = True


def run_suite(runner: Runner, check: Check, layout: Layout, program: str, selection: str, proof: str) -> str:
    command: Command = [runner.program(program), f"--gtest_filter={selection}", "--gtest_color=no", "--gtest_brief=0"]
    try:
        output = layout.run(check, command, DT_TEST_DEVICE="cuda", OMP_NUM_THREADS="1")
    except StatusError as error:
        # On the stand-in comparisons fail, but the suite must still reach its end.
        if not runner.stand_in or error.status != 1 or not re.search(r"tests? from .* ran\.", error.output):
            raise
        output = error.output
    verdicts = "OK|FAILED" if runner.stand_in else "OK"
    tests = set(re.findall(rf"\[ +(?:{verdicts}) +\] (\w*/?\w+\.[\w/]+)", output))
    count_passes(check, tests, proof)
    if runner.stand_in:
        if thrown := re.search("C\\+\\+ exception with description (.*)", output):
            raise CheckError(f"a test threw {thrown[1]}")
        check.result.note = f"{len(tests)} tests ran; their values were not judged"
    if skipped := set(re.findall(r"\[ +SKIPPED \] (\w*/?\w+\.[\w/]+)", output)):
        check.result.note += f"; left out as for other devices or ranks: {len(skipped)}"
    return output


def is_possible(runner: Runner, name: str, layout: Layout) -> bool:
    if layout.over_nccl and layout.ranks == 1:
        runner.skip(name, "needs two GPUs; the step `nccl` needs only one")
        return False
    return True


def comm(runner: Runner) -> None:
    for layout, proof in ((alone(runner), "/Nccl"), (shared(runner), "/SharedCard"), (apart(runner), "/Nccl")):
        if is_possible(runner, name := f"comm, {layout.name}", layout):
            with runner.check(name) as check:
                run_suite(runner, check, layout, "comm_cuda_test", "*", proof)


def runtime(runner: Runner, layout: Layout) -> None:
    if is_possible(runner, name := f"runtime, {layout.name}", layout):
        with runner.check(name) as check:
            layout.check_transport(run_suite(runner, check, layout, "runtime_cuda_test", ON_THE_GPU, "/accelerator_"))


def update(runner: Runner) -> None:
    with runner.check("update, dt's 8-bit kernel") as check:
        output = run_suite(runner, check, alone(runner), "runtime_cuda_test", "FusedUpdate.*", "AtFullLoad")
        if not runner.stand_in:
            check.result.note += "".join(f"; {rate}" for rate in re.findall("^rate of (.*)", output, re.MULTILINE))


def differences(actual: dict[str, Any], expected: dict[str, Any]) -> dict[str, float]:
    errors = {}
    for name in ("loss", "norm"):
        gaps = [abs(mine / theirs - 1) for mine, theirs in zip(actual[name], expected[name], strict=True)]
        errors[name] = math.nan if any(map(math.isnan, gaps)) else max(gaps)
    return errors | {"weights": math.dist(actual["weights"], expected["weights"]) / math.hypot(*expected["weights"])}


def beside_accelerate(runner: Runner, precision: str) -> None:
    name = f"parity, accelerate in {'fp32' if precision == 'no' else precision}"
    if not (python := machine.python_with(["torch", "transformers", "accelerate"])):
        runner.skip(name, "needs a Python with torch, transformers and accelerate")
        return
    with runner.check(name) as check:
        launcher: Command = [runner.program("dt_launch"), "--config_file", "/dev/null", "--device", "cuda"]
        starts: dict[str, Command] = {"dt": [*launcher, *PAGED.split()], "accelerate": [python]}
        records = {}
        for contender, start in starts.items():
            file = runner.scratch / f"{check.log.stem}-{contender}.json"
            file.unlink(missing_ok=True)
            alone(runner).run(check, [*start, machine.PROGRAMS / "distil.py", file, precision], DT_PYTHON=str(python))
            records[contender] = json.loads(file.read_text())
            if records[contender]["device"] != "cuda":
                raise CheckError(f"{contender} trained on {records[contender]['device']}, and not on the GPU")
        check.result.on_gpu = True
        if runner.stand_in:
            check.result.note = "both ran to their end; their values were not judged"
            return
        try:
            errors = differences(records["dt"], records["accelerate"])
        except (ValueError, ZeroDivisionError):
            raise CheckError("the runs differ in length, or accelerate's did not train") from None
        limits = TOLERANCES[precision]
        check.result.note = ", ".join(f"{key} off by {errors[key]:.1e} ({limits[key]:.0e} allowed)" for key in limits)
        if not all(errors[key] <= limits[key] for key in limits):
            raise CheckError(f"the runs differ: {check.result.note}")


def parity(runner: Runner) -> None:
    with runner.check("parity, LibTorch") as check:
        run_suite(runner, check, alone(runner), "runtime_cuda_test", "Matrix/Parity.*/accelerator_*", "/accelerator_")
    for precision in TOLERANCES:
        beside_accelerate(runner, precision)
