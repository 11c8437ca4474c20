"""The interface by which a rank reaches the other nodes."""

import os
import socket
import time
from collections.abc import Callable

import psutil

from seatrial.core.errors import RunFailed
from seatrial.core.events import Event, Warned
from seatrial.core.job_file import JobFile
from seatrial.worker.vitals import Vitals

# The other ranks wait 300 s at the rendezvous, and their error would not name the cause.
_OUTAGE_SECONDS = 240
_POLL_SECONDS = 0.2


def choose_interface(
    work: JobFile, index: int, emit: Callable[[Event], None], vitals: Vitals
) -> None:
    """gloo would listen on whatever the host's name resolves to: often loopback, or too much."""
    own, node = "127.0.0.1", work.places[index].node
    if other := next((work.hosts[place.node] for place in work.places if place.node != node), None):
        try:
            own = _address_toward(other, work.port)
        except OSError as error:
            if not work.is_restart:
                raise RunFailed(
                    f"This node cannot reach {other}: {error.strerror}. Use a name that it knows."
                ) from None
            emit(Warned(message=f"Rank {index} cannot reach {other}, and waits for its link."))
            own = _address_after_outage(other, work.port, vitals)
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _address_after_outage(other: str, port: int, vitals: Vitals) -> str:
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return _address_toward(other, port)
        except OSError as error:
            if time.monotonic() > deadline:
                raise RunFailed(
                    f"This node has not reached {other} for {_OUTAGE_SECONDS} s: {error.strerror}. "
                    "Mend its link. The same command with the same out carries on."
                ) from None
        vitals.progress()
        time.sleep(_POLL_SECONDS)


def _address_toward(other: str, port: int) -> str:
    """The one that this node's packets would carry. None is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((other, port))
        return probe.getsockname()[0]
