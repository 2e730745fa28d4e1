"""Single parts of the runtime on the host: the update, the reduce-scatter and the disk tier."""

import json
from collections.abc import Iterator

from suite.contender import ENDLESS, Contender, running
from suite.figures import Figure, ratios
from suite.setting import NO_CARD, Setting, deepspeed_variables, mpirun, output_of, peer, program


def update(setting: Setting) -> Iterator[Figure]:
    """The host's AdamW on one thread, beside DeepSpeed's and LibTorch's"""
    millions = 1 if setting.tiny else 100
    variables = {**NO_CARD, "OMP_NUM_THREADS": "1"}
    command = [program("bench_host_adamw"), millions, ENDLESS]
    programs = [Contender("dt", command, variables, setting.scratch)]
    if "deepspeed" in setting.peers:
        variables |= deepspeed_variables("cpu")
        programs.append(Contender("DeepSpeed", [*peer("cpu_adam"), millions], variables, setting.scratch))
    # Each times its own ways to update, and then rests long enough to be stopped.
    seconds: dict[str, list[float]] = {}
    with running(programs):
        for _ in range(1 + 2 * setting.rounds):
            for contender in programs:
                contender.turn()
                for name, value in contender.steps[-1].items():
                    seconds.setdefault(name, []).append(value)
    seconds = {name: values[1:] for name, values in seconds.items()}
    for name, values in seconds.items():
        yield Figure(f"{name}: parameters", [millions / 1e3 / value for value in values], "G/s")

    def speed(own: str, other: str, goal: float | None) -> Iterator[Figure]:
        if other in seconds:
            yield Figure(f"{own} against {other}", ratios(seconds[other], seconds[own]), at_least=goal)

    yield from speed("dt", "DeepSpeed's three passes", 1.7)
    yield from speed("dt", "DeepSpeed's fused pass", None)
    yield from speed("dt, 8bit", "dt", 1)
    yield from speed("dt, 8bit_sr", "dt", 1)
    yield from speed("dt", "a plain loop", 0.9)
    yield from speed("dt with its norm", "LibTorch with its norm", 2)


def reduce_scatter(setting: Setting) -> Iterator[Figure]:
    """64 MiB between two local ranks, beside Open MPI's own"""
    variables = {**NO_CARD, "OMP_NUM_THREADS": "1"}
    result = json.loads(output_of([*mpirun(2), program("bench_reduce_scatter"), "--json"], variables))
    seconds = result["seconds"]
    for name, values in seconds.items():
        yield Figure(f"{name}: rate", [result["bytes"] / 1e9 / value for value in values], "GB/s")
    yield Figure("dt's reduce-scatter against Open MPI's", ratios(seconds["Open MPI"], seconds["dt"]), at_least=4)


def disk(setting: Setting) -> Iterator[Figure]:
    """The disk tier beside the sequential rate of the disk that holds --scratch"""
    command = [program("bench_disk"), setting.scratch, 8 if setting.tiny else 200, setting.rounds]
    rounds = [json.loads(line) for line in output_of(command, NO_CARD).splitlines()]
    rates = {name: [one[name] / 1e9 for one in rounds] for name in rounds[0]}
    yield from (Figure(name, values, "GB/s") for name, values in rates.items())
    # The update reads and writes equal amounts.
    both = [
        2 / (1 / read + 1 / write)
        for read, write in zip(rates["sequential read"], rates["sequential write"], strict=True)
    ]
    yield Figure("update on the disk against the disk's rate", ratios(rates["update on the disk"], both), at_least=0.8)
    frozen = ratios(rates["frozen weights from their file"], rates["sequential read"])
    yield Figure("frozen weights against the disk's rate", frozen, at_least=0.8)
