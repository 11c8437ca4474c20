"""The failure model that the `projection` keys ask for, and what to tell the user about it."""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.files.failures import FaultLog, read_faults
from seatrial.health.failure_model import (
    FEWEST_DAYS,
    FEWEST_FAULTS,
    FEWEST_REPAIRS,
    Z_90,
    FailureModel,
    assumed_model,
    fit_model,
)
from seatrial.stages.train.spec import ProjectionSpec


@dataclass(frozen=True)
class Failures:
    model: FailureModel
    notes: tuple[str, ...]
    """Where it came from, and what was assumed."""


def check_failures(spec: ProjectionSpec) -> None:
    if spec.failures:
        _checked_log(spec.failures, spec.record_nodes, spec.record_days)
    elif spec.record_nodes or spec.record_days:
        raise BadInput(
            "projection.record_nodes and projection.record_days describe a record of faults. "
            "Name it in projection.failures, or drop them."
        )


def failures_of(spec: ProjectionSpec, devices_per_node: float) -> Failures:
    check_failures(spec)
    if spec.failures:
        return _recorded(spec.failures, spec.record_nodes, spec.record_days)
    model = assumed_model(24 * devices_per_node / spec.device_mtbf_hours)
    note = tr(
        "The rate of failures is assumed: one every {:,.0f} h on each device, and within a factor "
        "of {:.1f} of that for the intervals. Bursts and repairs, whose median is {:.0f} h, are a "
        "public trace's. Give your own record as projection.failures.",
        spec.device_mtbf_hours,
        math.exp(Z_90 * model.rate_spread),
        24 * np.median(model.repairs),
    )
    return Failures(model, (note,))


def _recorded(path: Path, given_nodes: int | None, given_days: float | None) -> Failures:
    log, nodes, days = _checked_log(path, given_nodes, given_days)
    starts, known = log.start_days, np.count_nonzero(~np.isnan(log.repair_days))
    if log.has_whole_days:  # else a day's faults would pass for one burst, and cost one restart
        starts = starts + np.random.default_rng(0).random(len(starts))
    model = fit_model(starts, log.repair_days, log.open_days, nodes, days)
    notes = [
        tr(
            "Failures follow {}: {:,} in {:g} days on {:,} nodes, with {:.1f} days from the first "
            "to the last. The median repair takes {:.3g} h.",
            path.name,
            len(starts),
            days,
            nodes,
            np.ptp(log.start_days),
            24 * np.median(model.repairs),
        )
    ]
    if log.left_out:
        notes.append(tr("In {}: {}.", path.name, tr("; ").join(log.left_out)))
    if len(starts) < FEWEST_FAULTS or days < FEWEST_DAYS:
        notes.append(tr("The record is too short to show bursts, so they are a public trace's."))
    if known < FEWEST_REPAIRS:
        notes.append(tr("The record has too few repairs, so their times are a public trace's."))
    return Failures(model, tuple(notes))


def _checked_log(path: Path, nodes: int | None, days: float | None) -> tuple[FaultLog, int, float]:
    try:
        found = path.stat()
    except OSError as error:
        raise BadInput("{} cannot be read: {}.", path, error.strerror) from None
    log = _log_in(path, found.st_mtime_ns, found.st_size)
    span = float(np.ptp(log.start_days))
    if not (nodes and days):
        raise BadInput(
            "{} shows only the nodes that failed ({:,}), over {:,.1f} days. Set "
            "projection.record_nodes and projection.record_days to all that it covers.",
            path,
            log.named_nodes,
            span,
        )
    if log.named_nodes > nodes:
        raise BadInput(
            "{} names {:,} nodes, and projection.record_nodes is {:,}. Raise it.",
            path,
            log.named_nodes,
            nodes,
        )
    if span > days:
        raise BadInput(
            "The faults in {} span {:,.1f} days, and projection.record_days is {:g}. Raise it, or "
            "if the times are not in days, write them as dates.",
            path,
            span,
            days,
        )
    return log, nodes, days


@lru_cache(maxsize=1)  # it is read for the checks, and again for the work
def _log_in(path: Path, *_version: int) -> FaultLog:
    return read_faults(path)
