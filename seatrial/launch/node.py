"""`python -m seatrial.launch.node JOB_FILE NODE PORT HOST...`: one node's torchrun."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from seatrial.backends.registry import load_backend
from seatrial.core.jobs import JobFile
from seatrial.core.lifeline import tethered


def node_log(work: JobFile, node: int) -> Path:
    return work.attempt_folder / f"node{node}.log"


def worker_environment(work: JobFile, own_address: str) -> dict[str, str]:
    """The user's own variables win."""
    # gloo would listen on whatever the host's name resolves to: often loopback, or too much.
    names = [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(entry.address == own_address for entry in addresses)
    ]
    interfaces = {"GLOO_SOCKET_IFNAME": names[0]} if names else {}
    defaults = load_backend(work.backend).environment(work.slots)
    return {**interfaces, "PYTHONFAULTHANDLER": "1", **defaults, **os.environ}


def run_node(work: JobFile, node: int, hosts: Sequence[str], port: int) -> int:
    if work.nodes == 1:
        # torchrun's TCP store would listen on every interface, and one node needs none.
        address = "127.0.0.1"
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--local-addr={address}"]
        meeting += [f"--rdzv-endpoint={work.attempt_folder / 'torchrun'}"]
    else:
        # Not toward itself: its own name often resolves to loopback.
        address = _address_toward(hosts[0 if node else 1], port)
        meeting = [f"--node-rank={node}", f"--master-addr={hosts[0]}", f"--master-port={port}"]
    command = [sys.executable, "-P", "-m", "torch.distributed.run", *meeting]
    command += [f"--nnodes={work.nodes}", f"--nproc-per-node={work.ranks_per_node}"]
    command += ["--no-python", *tethered("seatrial.worker", str(work.path))]
    environment = worker_environment(work, address)
    if work.nodes == 1:
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    # The ranks inherit this pipe as their lifeline: torchrun gives each a session of its own.
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as torchrun:
        return torchrun.wait()


def _address_toward(host: str, port: int) -> str:
    """The address that this node's packets to the host would carry. None is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, port))
        except OSError as error:
            sys.exit(f"This node cannot reach {host}: {error.strerror}. Use a name that it knows.")
        return probe.getsockname()[0]


if __name__ == "__main__":
    job_file, node, port, *hosts = sys.argv[1:]
    if not Path(job_file).exists():
        sys.exit(f"This host cannot see {job_file}. Put home and out on a shared file system.")
    work = JobFile.model_validate_json(Path(job_file).read_bytes())
    sys.exit(run_node(work, int(node), hosts, int(port)))
