"""A real one-node Slurm, inside a network namespace."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from rig.cli import wait_for
from rig.hosts import ip, namespace

_CONFIG = """\
ClusterName=seatrial
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=trial Nodes=ALL Default=YES State=UP
"""


@contextmanager
def one_node_slurm(folder):
    """The prefix that runs a command where that Slurm is."""
    search = f"{os.environ['PATH']}:/usr/sbin"
    if not all(shutil.which(name, path=search) for name in ("slurmctld", "slurmd", "sbatch")):
        pytest.skip("Slurm is not installed: apt-get install slurmctld slurmd slurm-client")
    config = folder / "slurm.conf"
    config.write_text(_CONFIG.format(host=os.uname().nodename.partition(".")[0], folder=folder))
    # Left to detect the host's cgroups, slurmd fails in a namespace. This plugin touches none.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "spool").mkdir()
    with namespace() as name:
        # Slurm's name look-ups find nothing on a host that has only loopback.
        ip("-n", name, "link", "add", "wire", "type", "veth", "peer", "loose-end")
        ip("-n", name, "address", "add", "192.0.2.1/32", "dev", "wire")
        inside = ["ip", "netns", "exec", name, "env", f"SLURM_CONF={config}", f"PATH={search}"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        daemons = [
            subprocess.Popen([*inside, daemon, "-D"], **quiet) for daemon in ("slurmctld", "slurmd")
        ]
        try:
            wait_for(lambda: ask(inside, "sinfo", "--format=%t") == ["idle"], seconds=60)
            yield inside
        finally:
            for daemon in daemons:
                daemon.kill()
                daemon.wait()


def ask(inside, *command):
    return subprocess.run(
        [*inside, *command, "--noheader"], capture_output=True, text=True
    ).stdout.split()
