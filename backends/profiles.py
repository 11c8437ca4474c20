"""Device profiles: plain data, so that hardware which is not here can be planned for."""

import re
from collections.abc import Iterator
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import BeforeValidator, Field, ValidationError

from seatrial.core.errors import BadInput, suggest
from seatrial.core.messages import edited, message_of, tr
from seatrial.core.spec import Count, Positive, Precision, Share, Spec, users_path
from seatrial.core.text import NotText, read_text
from seatrial.core.writing import write_atomically
from seatrial.core.yaml_text import load_yaml

MAX_PROFILE_KIB = 256
_OTHER_PRECISIONS = ("fp64", "tf32", "fp4", "int8", "int4")
# Each with its unit. They are wide enough for any accelerator, and less than a thousandfold wide
# around the usual ones. A memory's 8 is in TB/s, and a network's 400 in Gbit/s.
_PLAUSIBLE: dict[str, tuple[str, float, float]] = {
    "peak_tflops": ("TFLOPS", 0.1, 50_000),
    "memory_gib": ("GiB", 0.5, 2048),
    "memory_gb_per_s": ("GB/s", 8.5, 100_000),
    "watts": ("W", 5, 20_000),
    "launch_us": ("µs", 0.05, 2000),
    "latency_us": ("µs", 0.05, 2000),
    "inside.gb_per_s": ("GB/s", 2, 10_000),
    "between.gb_per_s": ("GB/s", 0.1, 300),
    "checkpoint_gb_per_s": ("GB/s", 0.001, 100),
}
_FLOPS_A_BYTE = (5, 5000)


def _usable_peaks(given: object) -> object:
    """Drops the precisions that a datasheet lists and nothing here trains in."""
    if not isinstance(given, dict):
        return given
    peaks = {str(name).lower(): peak for name, peak in given.items()}
    return {name: peak for name, peak in peaks.items() if name not in _OTHER_PRECISIONS}


class Link(Spec):
    kind: Annotated[
        Literal["switch", "mesh", "infiniband", "roce"], BeforeValidator(lambda x: str(x).lower())
    ]
    """In a `mesh`, a device's bandwidth is divided evenly among the others of its node."""
    gb_per_s: Positive
    """Of one device, in one direction."""
    latency_us: Positive
    oversubscription: Annotated[float, Field(ge=1)] = 1.0


class DeviceProfile(Spec):
    format: Literal[1] = 1
    name: Annotated[str, Field(coerce_numbers_to_str=True)]
    basis: Literal["datasheet", "measured"] = "datasheet"
    aliases: tuple[str, ...] = ()
    reported_as: tuple[str, ...] = ()
    """What a backend calls this device."""
    behaves_like: str | None = None
    """The device whose fitted efficiencies the planner borrows, if it has none of its own."""
    is_host: bool = False
    """It is a CPU, which the ranks of a node share."""
    cores: Count | None = None
    peak_tflops: Annotated[
        dict[Precision, Positive], Field(min_length=1), BeforeValidator(_usable_peaks)
    ]
    """Dense."""
    slow_below: Share = 0.5
    """The doctor names one whose best matmul is below this share of it. Most reach 70 to 90%."""
    memory_gib: Positive
    memory_gb_per_s: Positive
    launch_us: Positive | None = None
    """What starting one operation costs."""
    watts: Positive | None = None
    devices_per_node: Count = 8
    inside: Link | None = None
    """Between the devices of a node."""
    between: Link | None = None
    """Between nodes."""
    checkpoint_gb_per_s: Positive | None = None
    """What one rank writes."""
    sources: dict[str, str] = {}
    """Where each figure came from, and how far it can be trusted."""

    def write(self, path: Path) -> Path:
        fields = self.model_dump(mode="json", exclude_none=True)
        write_atomically(path, yaml.safe_dump(fields, allow_unicode=True, sort_keys=False))
        return path


class DeviceSpec(Spec):
    name: str | None = None
    """A shipped profile or a file; set it as `device=NAME`. Unset: the one that `doctor` wrote."""


@cache
def shipped_profiles() -> dict[str, DeviceProfile]:
    folder = Path(str(resources.files("seatrial.conf"))) / "device"
    return {file.stem: read_profile(file) for file in sorted(folder.glob("*.yaml"))}


def profile_reported_as(name: str) -> DeviceProfile | None:
    """The profile with exactly this device name. A PCIe card or a slice has another peak."""
    return next((one for one in shipped_profiles().values() if name in one.reported_as), None)


def shipped_name(given: str) -> str | None:
    """`A100-80GB` is `a100`, and so is what the driver or a plan calls it."""
    for name, profile in shipped_profiles().items():
        known = (name, profile.name, *profile.aliases, *profile.reported_as)
        if _handle(given) in map(_handle, known):
            return name
    return None


def _handle(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def find_profile(given: str) -> DeviceProfile:
    if name := shipped_name(given):
        return shipped_profiles()[name]
    path = users_path(given)
    if path.is_dir():  # the folder of a run
        path /= "doctor/device.yaml"
    if not path.exists():
        raise BadInput(
            "device={} is neither a shipped profile nor a file. {}",
            given,
            suggest(_handle(given), shipped_profiles())
            + " "
            + tr("For any other device, give the profile that `seatrial doctor` writes on it."),
        )
    return read_profile(path)


def read_profile(path: Path) -> DeviceProfile:
    try:
        if not path.is_file() or path.stat().st_size > MAX_PROFILE_KIB * 1024:
            raise BadInput(
                "{} is no device profile: a YAML file of up to {} KiB.", path, MAX_PROFILE_KIB
            )
        profile = DeviceProfile.model_validate(load_yaml(read_text(path)))
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",):
            raise BadInput("{} has a newer format. Upgrade seatrial.", path) from None
        where = ".".join(map(str, first["loc"])) or tr("the file")
        raise BadInput(
            "{} is not a valid device profile: {}: {}. `seatrial doctor` writes an example.",
            path,
            where,
            first["msg"],
        ) from None
    except (OSError, NotText, yaml.YAMLError, RecursionError, ValueError) as error:
        reason = edited(message_of(error), lambda text: " ".join(text.split()))
        raise BadInput("{} cannot be read as YAML: {}", path, reason) from None
    _check_units(profile, path)
    return profile


def _check_units(profile: DeviceProfile, path: Path) -> None:
    """A figure in another unit is a valid number, and would give a plan that looks sound."""
    is_stated = profile.basis == "datasheet" and not profile.is_host
    for key, value in _figures(profile.model_dump()):
        name = next((one for one in (key, *key.split(".")) if one in _PLAUSIBLE), None)
        if name and is_stated:
            unit, least, most = _PLAUSIBLE[name]
        elif name:  # a CPU, or a sick device, may be as slow as it likes
            unit, least, most = _PLAUSIBLE[name][0], 0, 100 * _PLAUSIBLE[name][2]
        if name and not least <= value <= most:
            raise BadInput(
                "{}: {} is {:g}, which no device has. Give it in {}, from {:g} to {:g}.",
                *(path, key, value, unit, least, most),
            )
    flops_a_byte = 1e3 * max(profile.peak_tflops.values()) / profile.memory_gb_per_s
    if is_stated and not _FLOPS_A_BYTE[0] <= flops_a_byte <= _FLOPS_A_BYTE[1]:
        raise BadInput(
            "{}: peak_tflops and memory_gb_per_s make {:.3g} FLOPs a byte, and devices have tens "
            "or hundreds. Give them in TFLOPS and GB/s.",
            *(path, flops_a_byte),
        )


def _figures(fields: dict[str, object], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _figures(value, f"{key}.")
        elif isinstance(value, int | float):
            yield prefix + key, value
