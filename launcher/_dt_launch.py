"""The wheel's dt_launch command. It is outside dt_runtime, since importing that would load torch."""

import importlib.util
import os
import signal
import sys


def main() -> None:
    if not os.environ.get("DT_PYTHON"):
        os.environ["DT_PYTHON"] = sys.executable
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin and not os.environ.get("DT_TORCH_DIR"):
        os.environ["DT_TORCH_DIR"] = os.path.dirname(torch.origin)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the launcher would inherit that.
        signal.signal(number, signal.SIG_DFL)
    starter = os.path.join(os.path.dirname(__file__), "dt_runtime", "bin", "dt_launch")
    os.execv(starter, [starter, *sys.argv[1:]])
