"""Backends are found through the `seatrial.backends` entry points."""

from importlib.metadata import entry_points

from seatrial.backends.protocol import Backend, Hardware
from seatrial.core.errors import BadInput, suggest


def load_backend(name: str) -> Backend:
    installed = entry_points(group="seatrial.backends")
    if name not in installed.names:
        raise BadInput(f"backend={name} is not installed. {suggest(name, installed.names)}")
    return installed[name].load()()


def find_hardware(name: str) -> Hardware:
    """An absent device is an error: a quiet fall-back would benchmark the wrong thing."""
    hardware = load_backend(name).probe()
    if hardware is None:
        raise BadInput(
            f"backend={name} finds no device on this machine. "
            "Check its driver, or choose another backend."
        )
    return hardware
