"""A run's figures with their intervals, worked out again from its raw steps, events and readings.

`result.json` says where those are, and gives no figure but a logged collective's latency.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from seatrial.core.distributions import median_interval
from seatrial.core.errors import BadInput
from seatrial.core.events import attempts_in, read_events
from seatrial.core.messages import tr
from seatrial.core.readings import Readings
from seatrial.core.results import RESULT_FILE
from seatrial.core.shape import Shape
from seatrial.core.writing import read_record
from seatrial.evaluation.metrics import over_questions, over_subjects
from seatrial.files.tables import read_table
from seatrial.health.faults import Receipt
from seatrial.health.goodput import DATA_WAIT, KEPT
from seatrial.stages.acceptance.logged import logged_stability
from seatrial.stages.acceptance.metrics import CORRUPTIONS, NODES_FAILED, STEADY
from seatrial.stages.doctor.profile import DoctorSpec
from seatrial.stages.doctor.stage import diagnose
from seatrial.stages.drill import RECEIPTS_FOLDER, drill_metrics, seconds_to_notice
from seatrial.stages.importing.record import Workload
from seatrial.stages.importing.workload import sizes_of
from seatrial.stages.screen.findings import screen_metrics
from seatrial.stages.screen.record import Screen
from seatrial.stages.train.history import RunHistory
from seatrial.stages.train.metrics import PER_DEVICE, SLOWEST, SUSTAINED, energy_findings
from seatrial.stages.train.spec import EnergySpec
from seatrial.stages.train.stability import stability_metrics
from seatrial.stages.verdict.imported_terms import workload_in
from seatrial.stages.verdict.reliability import LEAST_LOSS_SECONDS
from seatrial.stages.verdict.runs import Floats, ImportedRun, Run, runs_in
from seatrial.stages.verdict.speed import LEAST_TIMED_STEPS, MOST_EXCUSED, relative_half_width


@dataclass(frozen=True)
class Figure:
    value: float
    low: float | None = None
    high: float | None = None
    """The 95% interval. It is unbounded if there were too few samples for one."""
    others: tuple[tuple[float, str], ...] = ()
    """What it might as well be read as, and why. Each must give the same outcome."""

    @property
    def ends(self) -> tuple[float, float]:
        low, high = (self.value if end is None else end for end in (self.low, self.high))
        return low, high

    def or_else(self, value: float, why: str) -> "Figure":
        return replace(self, others=(*self.others, (value, why)))


@dataclass(frozen=True)
class Evidence:
    """A run's folder in the pack. A record that is missing or cannot be read gives None."""

    run: Run

    @classmethod
    def at(cls, folder: Path) -> "Evidence | None":
        return cls(runs_in(folder)[0]) if (folder / RESULT_FILE).exists() else None

    @cached_property
    def history(self) -> RunHistory | None:
        folder = self.run.folder / "train"
        return RunHistory(read_events(folder)) if attempts_in(folder) else None

    @cached_property
    def screen(self) -> Screen | None:
        with suppress(BadInput):
            return Screen.of_run(self.run.folder)
        return None

    @cached_property
    def readings(self) -> Readings | None:
        readings = read_record(self._file("doctor/readings"), Readings)
        return readings if readings and readings.devices else None

    @cached_property
    def diagnosis(self) -> tuple[dict[str, float], list[str]]:
        if not self.readings:
            return {}, []
        limits = {key: self.run.settings[f"doctor.{key}"] for key in ("slow_device", "slow_link")}
        return diagnose(self.readings, DoctorSpec(**limits))

    @cached_property
    def receipts(self) -> list[Receipt]:
        files = self.run.folder.glob(f"train/{RECEIPTS_FOLDER}/*.json")
        found = (read_record(file, Receipt) for file in sorted(files))
        return sorted(filter(None, found), key=lambda receipt: receipt.time)

    @cached_property
    def work(self) -> Workload:
        if not (shape := read_record(self._file("speedup/shape"), Shape)):  # type: ignore[type-var]
            return workload_in(self.run)
        seq_len = self.run.settings["train.seq_len"]
        return Workload(seq_len=seq_len, sizes=sizes_of(shape), shape=shape)

    @cached_property
    def figures(self) -> dict[str, Figure]:
        readers = (_speed, _stability, _drill, _doctor, _screen, _scaling, _scores)
        found = {name: figure for read in readers for name, figure in read(self)}
        return {name: one for name, one in found.items() if math.isfinite(one.value)}

    @cached_property
    def scaling_steps(self) -> dict[str, dict[int, Floats]]:
        """By kind of scaling and number of ranks, each step's seconds a token."""
        paces: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        columns = ["kind", "ranks", "tokens", "seconds"]
        try:
            for row in (one.cells for one in read_table(self._file("speedup/steps"), columns)):
                pace = float(row["seconds"]) / float(row["tokens"])
                paces[row["kind"]][int(row["ranks"])].append(pace)
        except (BadInput, OSError, ValueError, KeyError, ZeroDivisionError):
            return {}
        return {kind: {n: np.array(own[n]) for n in sorted(own)} for kind, own in paces.items()}

    @property
    def precision(self) -> str | None:
        """A run of scaling efficiency has it only in its environment."""
        run = self.run
        return run.settings.get("train.precision") or run.result.environment.get("precision")

    def _file(self, name: str) -> Path:
        return self.run.folder / self.run.result.files.get(name, name)


_Figures = Iterator[tuple[str, Figure]]


def _half_width(seconds: Floats) -> float:
    if len(seconds) < LEAST_TIMED_STEPS or not seconds.mean() > 0:
        return math.inf
    return relative_half_width(seconds / seconds.mean())


def _rate(value: float, width: float) -> Figure:
    """Stalls widen the interval, and must not excuse the run that has them."""
    above = min(width, MOST_EXCUSED) if width < math.inf else width
    return Figure(value, value * math.exp(-width), value * math.exp(above))


def _cost(value: float, width: float) -> Figure:
    low, high = _rate(1.0, width).ends
    return Figure(value, value / high, value / low if low else math.inf)


def _slow_disk(share: float) -> str:
    return tr("Waiting for data decides it: {:.1%} of the time. Put home on a faster disk.", share)


def _speed(evidence: Evidence) -> _Figures:
    run, history = evidence.run, evidence.history
    if not (run.steps and run.steps.is_timed.any()) or run.is_emulated:
        return
    seconds, waits = (x[run.steps.is_timed] for x in (run.steps.seconds, run.steps.data_seconds))
    width, waited = _half_width(seconds), min(0.999, float(waits.sum() / (seconds.sum() or 1)))
    rates = {name: run.metrics.get(name, math.nan) for name in (PER_DEVICE, SUSTAINED, SLOWEST)}
    median = float(np.median(seconds))
    if isinstance(run, ImportedRun):
        rates |= {x: run.metrics.get(x, math.nan) for x in ("train/tokens_per_s", "train/mfu")}
    else:
        rates |= {"train/tokens_per_s": run.tokens_per_step / median, **_of_the_model(evidence)}
    why = _slow_disk(waited)
    for name, value in rates.items():
        figure = Figure(value) if name == SLOWEST else _rate(value, width)
        yield name, figure.or_else(value / (1 - waited), why)
    yield "train/step_seconds", _cost(median, width).or_else(median * (1 - waited), why)
    if history and history.warm_steps:
        energy = energy_findings(history.warm_steps, run.tokens_per_step, EnergySpec()).measured
        for name, value in energy.items():
            yield name, Figure(value) if name == "energy/watts" else _cost(value, width)
    if history and history.finished:
        yield "train/memory_gib", Figure(history.finished.memory_gib)
    if history and history.validations and history.val_loss is not None:
        yield "train/val_loss", Figure(history.val_loss)


def _of_the_model(evidence: Evidence) -> dict[str, float]:
    run, history, rates = evidence.run, evidence.history, {}
    try:
        shape = Shape.model_validate(run.shape)
    except ValidationError:
        return {}
    length = run.settings["train.seq_len"]
    if shape.patches:
        rates["train/pictures_per_s"] = run.metrics[SUSTAINED] / length
    if history and history.peak and history.warm_steps:
        usual = shape.flops_per_token(length) * run.tokens_per_step
        paces = [step.seconds / (step.flops or usual) for step in history.warm_steps]
        rates["train/mfu"] = 1 / float(np.median(paces)) / history.peak.flops_per_s
    return rates


def _stability(evidence: Evidence) -> _Figures:
    run, history = evidence.run, evidence.history
    if isinstance(run, ImportedRun):
        yield from _logged_stability(run)
    if not history or run.is_emulated:
        return
    metrics = {CORRUPTIONS: 0.0} | stability_metrics(history)
    figures = {name: Figure(value) for name, value in metrics.items()}
    if STEADY in figures:
        steady = history.time.steady_seconds
        kept, waited, whole = steady.get(KEPT, 0), steady.get(DATA_WAIT, 0), sum(steady.values())
        one_pause = tr("One pause of the host could cost so short a run its margin. Add hours.")
        figures[STEADY] = (
            figures[STEADY]
            .or_else(kept / (whole - waited), _slow_disk(waited / whole))
            .or_else(min(1, (kept + LEAST_LOSS_SECONDS) / whole), one_pause)
        )
    for name, samples in (("stall", history.stalls), ("write", history.writes)):
        if ends := median_interval(samples[-1000:]):
            name = f"stability/checkpoint_{name}_seconds"
            value = figures[name].value
            figures[name] = Figure(value, min(value, ends[0]), max(value, ends[1]))
    yield from figures.items()


def _logged_stability(run: ImportedRun) -> _Figures:
    """A log has no injected faults, so its recoveries are those of real ones."""
    unexplained = sum(restart.kind == "unexplained" for restart in run.record.restarts)
    why = tr(
        "The log does not say why it restarted. If that was meant, set log.stops_planned=true."
    )
    for name, value in logged_stability(run).items() if run.steps else ():
        is_open = name == "stability/interruptions"
        yield name, Figure(value).or_else(value + unexplained * is_open, why)


def _drill(evidence: Evidence) -> _Figures:
    if evidence.receipts and evidence.history and not evidence.run.is_emulated:
        delays = seconds_to_notice(evidence.receipts, read_events(evidence.run.folder / "train"))
        yield from ((name, Figure(value)) for name, value in drill_metrics(delays).items())


def _doctor(evidence: Evidence) -> _Figures:
    if isinstance(run := evidence.run, ImportedRun):
        yield from _logged_collectives(run)
    if not (readings := evidence.readings):
        return
    figures = {name: Figure(value) for name, value in evidence.diagnosis[0].items()}
    for timing in sorted(readings.collectives, key=lambda one: one.bus_gb_per_s):
        rates = (timing.bus_gb_per_s, timing.low_gb_per_s, timing.high_gb_per_s)
        figures[f"doctor/{timing.kind}_gb_per_s"] = Figure(*rates)
    for one in sorted(readings.collectives, key=lambda one: -one.seconds):
        ends = [
            x and one.seconds * 1e6 * one.bus_gb_per_s / x
            for x in (one.high_gb_per_s, one.low_gb_per_s)
        ]
        figures[f"doctor/{one.kind}_latency_us"] = Figure(one.seconds * 1e6, ends[0], ends[1])
    devices = readings.devices
    each = {
        "doctor/memory_gb_per_s": [device.memory_gb_per_s for device in devices],
        "doctor/checkpoint_gb_per_s": [device.checkpoint_gb_per_s for device in devices],
        **{
            f"doctor/peak_tflops/{rate.precision}": [x.peak_tflops(rate.precision) for x in devices]
            for rate in devices[0].matmuls
        },
    }
    for name, values in each.items():
        worst = devices[int(np.argmin(values))]
        why = tr(
            "That is the median device's. Device {} of {} has only {:.4g}.",
            *(worst.slot, worst.host, min(values)),
        )
        figures[name] = figures[name].or_else(min(values), why)
    if not readings.links:
        del figures["doctor/slow_links"]
    yield from figures.items()


def _logged_collectives(run: ImportedRun) -> _Figures:
    """Each operation on the most ranks that it ran on."""
    for one in sorted(run.record.collectives, key=lambda one: one.ranks or 0):
        name = f"doctor/{one.operation}"
        yield f"{name}_gb_per_s", Figure(max(one.bus_gb_per_s.values(), default=math.nan))
        yield f"{name}_latency_us", Figure(run.metrics.get(f"{name}_latency_us", math.nan))


def _screen(evidence: Evidence) -> _Figures:
    if not (screen := evidence.screen):
        return
    figures = {name: Figure(value) for name, value in screen_metrics(screen).items()}
    open_ = [f"{node.host}: " + node.findings[0].message for node in screen.having("suspect")]
    of_fabric = [finding.message for finding in screen.fabric]
    for name, doubts in (
        (NODES_FAILED, open_ + of_fabric),
        ("screen/nodes_passed", open_),
        ("screen/fabric_faults", [x.message for x in screen.fabric if x.outcome != "fail"]),
    ):
        if doubts:
            why = tr("The screen left this open. {} Mend it, or screen for longer.", doubts[0])
            figures[name] = figures[name].or_else(figures[name].value + len(doubts), why)
    if not screen.pairs:
        del figures["screen/fabric_faults"]
    links = {node.host: node.figures.get("link", 0) for node in screen.nodes}
    if usual := figures.get("screen/link_gb_per_s"):
        host = min(links, key=links.__getitem__)
        why = tr("That is the usual link's. That of {} has only {:.4g}.", host, links[host])
        figures["screen/link_gb_per_s"] = usual.or_else(links[host], why)
    yield from figures.items()


def _scaling(evidence: Evidence) -> _Figures:
    for kind, by_ranks in evidence.scaling_steps.items():
        (few, *_), (*_, many) = by_ranks, by_ranks
        if few < many and all((paces > 0).all() for paces in by_ranks.values()):
            ends = (by_ranks[few], by_ranks[many])
            value = float(np.median(ends[0]) / np.median(ends[1])) * few / many
            yield f"speedup/{kind}_efficiency", _rate(value, math.hypot(*map(_half_width, ends)))


def _scores(evidence: Evidence) -> _Figures:
    run = evidence.run
    for way, marks in run.answers.are_right.items() if run.answers else ():
        by_subject = defaultdict(list)
        for (subject, _), is_right in marks.items():
            by_subject[subject].append(is_right)
        if not (tallies := [(sum(own), len(own)) for own in by_subject.values()]):
            continue
        name = "eval/accuracy" if way == "prediction" else "eval/cloze_accuracy"
        micro, macro = (Figure(**vars(mean(tallies))) for mean in (over_questions, over_subjects))
        # Which of the two is the exam's usual one follows from its protocol.
        is_micro = run.metrics.get(name) == run.metrics.get(f"{name}_micro")
        found = {name: micro if is_micro else macro, f"{name}_micro": micro, f"{name}_macro": macro}
        found |= {"eval/exact_match": micro} if way == "prediction" else {}
        yield from ((name, one) for name, one in found.items() if name in run.metrics)


def ratio_of(ours: Figure, theirs: Figure) -> Figure:
    """Two runs err independently, so their errors add as squares."""
    value = ours.value / theirs.value
    others = tuple((other / theirs.value, why) for other, why in ours.others)
    others += tuple(
        (ours.value / x, tr("Of the reference: {}", why)) for x, why in theirs.others if x
    )
    if ours.low is None and theirs.low is None:
        return Figure(value, others=others)
    (our_down, our_up), (their_down, their_up) = _log_widths(ours), _log_widths(theirs)
    down, up = math.hypot(our_down, their_up), math.hypot(our_up, their_down)
    high = value * math.exp(up) if value and up < math.inf else math.inf
    return Figure(value, value * math.exp(-down), high, others)


def _log_widths(figure: Figure) -> Sequence[float]:
    return [
        abs(math.log(end / figure.value)) if end > 0 and figure.value > 0 else math.inf
        for end in figure.ends
    ]
