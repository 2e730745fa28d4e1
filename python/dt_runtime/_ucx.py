"""PyPI's Open MPI loads UCX with the extension, and UCX would take over SIGHUP and the signals of a crash."""

import os

os.environ.setdefault("UCX_DEBUG_SIGNO", "0")
os.environ.setdefault("UCX_HANDLE_ERRORS", "none")
