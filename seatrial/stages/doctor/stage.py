"""The doctor stage: checks the installation, measures each device and link, writes a profile."""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from seatrial.backends.profiles import DeviceProfile, find_profile, profile_reported_as
from seatrial.backends.registry import find_hardware
from seatrial.core.errors import BadInput
from seatrial.core.events import Event, Warned
from seatrial.core.installed import bundled_requirements, installed_bundle, requirements, version_of
from seatrial.core.messages import tr
from seatrial.core.readings import DeviceReading, Readings
from seatrial.core.results import Findings
from seatrial.core.spec import Precision
from seatrial.core.updates import Notice, Progress, Sink, ignore
from seatrial.core.writing import write_csv
from seatrial.launch.job_file import DoctorJob
from seatrial.launch.spec import Cluster
from seatrial.launch.supervisor import run_jobs
from seatrial.stages.doctor.profile import DoctorSpec, profile_of


@dataclass(frozen=True)
class DoctorReport:
    profile: DeviceProfile
    findings: Findings


def every_device(cluster: Cluster) -> int:
    """The ranks that cover every device. A shared one gets two, to measure its collectives."""
    if not cluster.is_this_machine:
        if not (cluster.launcher.ranks_per_node or cluster.capabilities.ranks_share_device):
            raise BadInput(
                "The doctor cannot count other nodes' devices. Set launcher.ranks_per_node."
            )
        return cluster.offered_nodes * (cluster.launcher.ranks_per_node or 1)
    if cluster.capabilities.ranks_share_device:
        return 2
    return find_hardware(cluster.backend.name).devices


def examine(
    spec: DoctorSpec,
    cluster: Cluster,
    ranks: int,
    out: Path,
    sink: Sink = ignore,
    precision: Precision | None = None,
) -> DoctorReport:
    """Runs the doctor, in one precision or in all that the device has."""
    for problem in installation_problems():
        sink(Notice(problem))
    if emulated := cluster.capabilities.emulates:
        profile = find_profile(emulated)
        sink(Notice(tr("The doctor measured nothing: the {} is emulated.", profile.name)))
        return DoctorReport(
            profile, Findings(files={"doctor/profile": profile.write(out / "device.yaml")})
        )
    job = DoctorJob(
        ranks=ranks,
        seconds=spec.seconds,
        precisions=(precision,) if precision else (),
        readings=out.absolute() / "readings.json",
    )
    sink(Progress("measuring the devices", 0, 0))

    def listen(event: Event) -> None:
        if isinstance(event, Warned):
            sink(Notice(event.message))

    run_jobs([job], cluster, out, listen)
    readings = Readings.model_validate_json(job.readings.read_bytes())
    profile = profile_of(readings)
    measured, slow = diagnose(readings, spec)
    for sentence in [*slow, *warnings_about(readings)]:
        sink(Notice(sentence))
    files = {"doctor/profile": profile.write(out / "device.yaml"), "doctor/readings": job.readings}
    environment = {"device": readings.devices[0].name, **readings.devices[0].versions}
    environment["devices"] = str(len(readings.devices))
    environment["hosts"] = ", ".join(dict.fromkeys(device.host for device in readings.devices))
    return DoctorReport(
        profile, Findings(measured, {}, files | _tables(readings, out), environment)
    )


def diagnose(readings: Readings, spec: DoctorSpec) -> tuple[dict[str, float], list[str]]:
    """The metrics, and a sentence about each slow device and link."""
    profile = profile_of(readings)
    devices = slow_devices(readings, next(iter(profile.peak_tflops)), spec.slow_device)
    links = list(slow_links(readings, spec.slow_link))
    counts = {"doctor/slow_devices": len(devices), "doctor/slow_links": len(links)}
    return _metrics(readings, profile) | counts, [*devices.values(), *links]


def _metrics(readings: Readings, profile: DeviceProfile) -> dict[str, float]:
    metrics = {
        **{f"doctor/peak_tflops/{name}": rate for name, rate in profile.peak_tflops.items()},
        "doctor/memory_gb_per_s": profile.memory_gb_per_s,
        "doctor/checkpoint_gb_per_s": profile.checkpoint_gb_per_s or 0.0,
        "doctor/devices": len(readings.devices),
        "doctor/ranks": readings.ranks,
        "doctor/busy_devices": sum(bool(device.other_use) for device in readings.devices),
        "doctor/device_alarms": sum(len(device.health.troubles) for device in readings.devices),
    }
    for kind in {timing.kind: None for timing in readings.collectives}:
        timings = [timing for timing in readings.collectives if timing.kind == kind]
        metrics[f"doctor/{kind}_gb_per_s"] = max(timing.bus_gb_per_s for timing in timings)
        metrics[f"doctor/{kind}_latency_us"] = min(timing.seconds for timing in timings) * 1e6
    if degrees := [t for device in readings.devices if (t := device.health.temperature_c)]:
        metrics["doctor/highest_temperature_c"] = max(degrees)
    if watts := [w for device in readings.devices if (w := device.health.power_watts)]:
        metrics["doctor/watts"] = median(watts)
    return metrics


def _tables(readings: Readings, out: Path) -> dict[str, Path]:
    tables = {
        "matmuls": [
            {"rank": d.rank, **m.model_dump()} for d in readings.devices for m in d.matmuls
        ],
        "collectives": [timing.model_dump() for timing in readings.collectives],
        "links": [link.model_dump() for link in readings.links],
    }
    return {
        f"doctor/{name}": write_csv(out / f"{name}.csv", [*rows[0]], ([*r.values()] for r in rows))
        for name, rows in tables.items()
        if rows
    }


def installation_problems() -> Iterator[str]:
    bundle = installed_bundle()
    for wanted in bundled_requirements(bundle.form) if bundle else requirements():
        if not (version := version_of(wanted.name)):
            yield tr("{} is not installed. Install {}.", wanted.name, wanted)
        elif not wanted.specifier.contains(version, prereleases=True):
            yield tr("{} is at {}, and seatrial needs {}.", wanted.name, version, wanted)
    if not shutil.which(os.environ.get("CXX", "g++")):
        yield tr("There is no C++ compiler, so train.compile cannot speed a run up. Install g++.")


def slow_devices(readings: Readings, precision: Precision, least_share: float) -> dict[int, str]:
    """A sentence about each slow device, by rank."""
    devices, slow = readings.devices, {}
    for what, unit, rates in (
        (tr("memory"), "GB/s", [device.memory_gb_per_s for device in devices]),
        (
            tr("{} matmuls", precision),
            "TFLOP/s",
            [device.peak_tflops(precision) for device in devices],
        ),
    ):
        for index, usual in _below_peers(rates, least_share):
            slow[devices[index].rank] = tr(
                "{} is slow: {:.3g} {} in {}, against {:.3g} for the others.",
                _name(devices[index]),
                rates[index],
                unit,
                what,
                usual,
            )
    for device in devices:
        profile = profile_reported_as(device.name)
        stated = profile.peak_tflops.get(precision, 0) if profile else 0
        if profile and (rate := device.peak_tflops(precision)) < profile.slow_below * stated:
            slow.setdefault(
                device.rank,
                tr(
                    "{} is slow: {:.3g} TFLOP/s of its datasheet's {:.3g}.",
                    _name(device),
                    rate,
                    stated,
                ),
            )
    return slow


def slow_links(readings: Readings, least_share: float) -> Iterator[str]:
    for same_node in (True, False):
        links = [link for link in readings.links if link.same_node == same_node]
        for index, usual in _below_peers([link.gb_per_s for link in links], least_share):
            link = links[index]
            yield tr(
                "The link between ranks {} and {} is slow: {:.3g} GB/s, against {:.3g} for the "
                "others {}.",
                link.first,
                link.second,
                link.gb_per_s,
                usual,
                tr("inside a node") if same_node else tr("between nodes"),
            )


def warnings_about(readings: Readings) -> Iterator[str]:
    for device in readings.devices:
        if device.other_use:
            yield tr(
                "{} is in use by {}. Its figures may be too low.", _name(device), device.other_use
            )
        for trouble in device.health.troubles:
            yield tr("{} reports {}.", _name(device), trouble)
    first = readings.devices[0]
    for library, version in first.versions.items():
        if odd := [one for one in readings.devices if one.versions.get(library) != version]:
            yield tr(
                "The nodes differ in {}: {} has {}, and {} has {}.",
                library,
                first.host,
                version,
                odd[0].host,
                odd[0].versions.get(library, "none"),
            )


def _below_peers(rates: Sequence[float], least_share: float) -> Iterator[tuple[int, float]]:
    """The slow ones, against the faster half's median, which holds even if half are slow."""
    usual = median(sorted(rates)[len(rates) // 2 :]) if rates else 0.0
    return ((index, usual) for index, rate in enumerate(rates) if rate < least_share * usual)


def _name(device: DeviceReading) -> str:
    return tr("Device {} of {} (rank {})", device.slot, device.host, device.rank)
