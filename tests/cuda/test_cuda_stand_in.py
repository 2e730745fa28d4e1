"""The stand-in itself: the other tests mean nothing unless it objects to what a GPU would."""

import signal
import sys
from pathlib import Path


def test_it_refuses_what_a_card_would(on_card):
    run = on_card([sys.executable, Path(__file__).parent / "scripts/mistakes.py"], refuses=True)
    endings = dict(line.split(": ", 1) for line in run.stdout.splitlines())
    assert (endings["copied"], endings["computed"]) == ("2016.0", "0.0")
    assert endings["touched"] == str(-signal.SIGSEGV)
    assert "out of memory" in endings["too large"]
    assert "CUBLAS_STATUS_EXECUTION_FAILED" in endings["paged out"]
    assert run.count("out_of_memory_errors") == [1]
    assert {refusal["reason"] for refusal in run.of("refused")} == {
        "the process was forked after CUDA had started",
        "an operand is not in device memory",
    }


def test_a_setting_that_is_no_number_is_refused(on_card, programs):
    run = on_card([programs / "dt_launch", "train_controlnet"], {"memory_mib": "6GiB"}, status=2)
    assert "CUDA_STAND_IN_MEMORY_MIB" in run.stderr
