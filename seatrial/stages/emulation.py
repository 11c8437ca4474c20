"""Under an emulating backend, results are labelled emulated, and timings stay the host's."""

import re
from collections.abc import Mapping
from dataclasses import replace

from seatrial.core.results import Findings
from seatrial.launch.spec import Cluster

# What says nothing about the emulated device, or about anything, and what is true of the host.
_MEANINGLESS = re.compile(r"train/(mfu|hfu|peak_tflops).*|energy/.*|projection/.*")
_OF_THE_HOST = re.compile(r"(?!host/).*(seconds|_per_s|goodput|availability|memory_gib).*")


def labelled(findings: Findings, cluster: Cluster) -> Findings:
    if not cluster.capabilities.emulates:
        return findings
    metrics = for_backend(findings.measured, cluster)
    return replace(
        findings,
        measured={name: value for name, value in metrics.items() if name.startswith("host/")},
        emulated={
            k: v for k, v in {**findings.emulated, **metrics}.items() if not k.startswith("host/")
        },
        modelled={k: v for k, v in findings.modelled.items() if not _MEANINGLESS.fullmatch(k)},
    )


def for_backend(metrics: Mapping[str, float], cluster: Cluster) -> dict[str, float]:
    if not cluster.capabilities.emulates:
        return dict(metrics)
    return {
        f"host/{name}" if _OF_THE_HOST.fullmatch(name) else name: value
        for name, value in metrics.items()
        if not _MEANINGLESS.fullmatch(name)
    }
