"""Two machines on this one: namespaces with their own names, networks and disks, joined by a virtual cable."""

import contextlib
import subprocess
from pathlib import Path

from jobs import MPIRUN, Job, require_namespaces

# A range that is reserved for examples. Nothing leads out of these namespaces.
ADDRESSES = {"alpha": "192.0.2.1", "beta": "192.0.2.2"}


class Hosts(contextlib.ExitStack):
    """On each host `local` is a folder of its own, which this process sees as `disk(host)`. All else is shared."""

    def __init__(self, folder: Path):
        super().__init__()
        require_namespaces("ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far")
        self.folder = folder
        self.local = folder / "local"
        self.holders = {}

    def __enter__(self):
        self.local.mkdir()
        names = self.folder / "names"
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in ADDRESSES.items()))
        self._hold("alpha", ["unshare", "-Urnmu"])
        self._hold("beta", [*self._on("alpha"), "unshare", "-nmu"])
        self.run("alpha", f"ip link add name cable type veth peer name cable netns {self.holders['beta']}")
        for host, address in ADDRESSES.items():
            self.disk(host).mkdir()
            self.run(host, f"hostname {host}; ip addr add {address}/24 dev cable; ip link set cable up")
            self.run(host, 'ip link set lo up; mount --bind "$1" /etc/hosts', names)
            self.run(host, 'mount --bind "$1" "$2"', self.disk(host), self.local)

        # Like ssh, it passes none of the caller's environment on, but for what the tests themselves need.
        self.agent = self.folder / "remote_shell"
        self.agent.write_text(
            f'#!/bin/sh\n[ "$1" = beta ] || exit 255\nshift\nexec nsenter -t {self.holders["beta"]} -n -m -u '
            'env -i PATH="$PATH" HOME="$HOME" JOB_MARK="$JOB_MARK" OMP_NUM_THREADS=1 sh -c "$*"\n'
        )
        self.agent.chmod(0o755)
        return self

    def _hold(self, host, command):
        """The namespaces last until the holder's input closes, so they cannot outlive this process."""
        holder = [*command, "sh", "-c", "echo; exec cat"]
        process = self.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert process.stdout.readline() == b"\n"
        self.holders[host] = process.pid

    def _on(self, host):
        return ["nsenter", "-t", str(self.holders[host]), "-U", "--preserve-credentials", "-n", "-m", "-u"]

    def disk(self, host):
        return self.folder / host

    def run(self, host, script, *arguments):
        subprocess.run([*self._on(host), "sh", "-ec", script, "sh", *arguments], check=True)

    def mpirun(self, *command, slots=(1, 1), **variables):
        """Starts on alpha, with as many ranks on each host as `slots` says."""
        hostfile = self.folder / "hostfile"
        hostfile.write_text("".join(f"{host} slots={n}\n" for host, n in zip(ADDRESSES, slots, strict=True)))
        placement = ["--hostfile", hostfile, "-np", sum(slots), "--mca", "plm_rsh_agent", self.agent]
        # Both hosts have the same cores, and MPI cannot know it.
        sharing = ["--mca", "mpi_yield_when_idle", 1]
        return Job(*self._on("alpha"), *MPIRUN, *placement, *sharing, *command, **variables)
