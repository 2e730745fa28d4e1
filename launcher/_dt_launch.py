"""The wheel's dt_launch command. It is outside dt_runtime, since importing that would load torch."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

PACKAGE = Path(__file__).with_name("dt_runtime")
#: These are for the libraries of a wheel from scripts/wheel, and each yields to a value that the user has set.
DEFAULTS = {
    # mpirun insists on finding a way to other machines, even for a job that stays on this one.
    "OMPI_MCA_plm_rsh_agent": "ssh : rsh : /bin/false",
    # dt is tested on Open MPI's own transports.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^ofi",
    "OMPI_MCA_osc": "^ucx",
    # UCX would take over SIGHUP and the signals of a crash as soon as it is loaded.
    "UCX_DEBUG_SIGNO": "0",
    "UCX_HANDLE_ERRORS": "none",
    # The system's plug-ins are for another hwloc, and dt needs none.
    "HWLOC_PLUGINS_PATH": "/dev/null",
}


def use_own_mpi() -> None:
    """A wheel from scripts/wheel loads its environment's MPI, so it needs that mpirun, active or not."""
    prefix = (PACKAGE / "../../../..").resolve()
    if (PACKAGE / "lib").exists() and (prefix / "bin/mpirun").exists():
        os.environ["PATH"] = os.pathsep.join([str(prefix / "bin"), *os.get_exec_path()])
        for name, value in DEFAULTS.items():
            os.environ.setdefault(name, value)


def main() -> None:
    if not os.environ.get("DT_PYTHON"):
        os.environ["DT_PYTHON"] = sys.executable
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin and not os.environ.get("DT_TORCH_DIR"):
        os.environ["DT_TORCH_DIR"] = os.path.dirname(torch.origin)
    use_own_mpi()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the launcher would inherit that.
        signal.signal(number, signal.SIG_DFL)
    starter = str(PACKAGE / "bin/dt_launch")
    os.execv(starter, [starter, *sys.argv[1:]])
