"""Turns a run's history into per-step and final metrics."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seatrial.core.errors import RunFailed
from seatrial.core.events import Routing, Step, attempts_in
from seatrial.core.results import Findings
from seatrial.core.writing import write_atomically, write_csv
from seatrial.files.visibility import unseen
from seatrial.stages.evaluate import brief_scores
from seatrial.stages.train.history import RunHistory
from seatrial.stages.train.spec import JOULES_A_KWH, EnergySpec
from seatrial.stages.train.stability import stability_metrics, timeline_of
from seatrial.training.job import TrainJob
from seatrial.training.records import PARTS, step_seconds, trace_file

SUSTAINED = "train/sustained_tokens_per_s"
PER_DEVICE = "train/sustained_tokens_per_s_per_device"
SLOWEST = "train/tokens_per_s_slowest"
DRIFT = "train/tokens_per_s_drift"


def curve_metrics(step: Step) -> dict[str, float]:
    metrics = {"train/loss": step.loss, "train/grad_norm": step.grad_norm, "train/lr": step.lr}
    metrics |= {f"train/{name}": value for name, value in step.notes.items()}
    if step.loss_scale is not None:
        metrics["train/loss_scale"] = step.loss_scale
    return metrics | (_routing([step.routing]) if step.routing else {})


def live_metrics(job: TrainJob, history: RunHistory, step: Step) -> dict[str, float]:
    tokens_per_s = (step.tokens or job.tokens_per_step) / step.seconds
    metrics = curve_metrics(step) | {
        "train/tokens_per_s": tokens_per_s,
        "stability/goodput": history.goodput,
        "stability/loss_spikes": history.spikes.count,
    }
    if step.watts is not None:
        metrics["energy/watts"] = step.watts
    if history.peak:
        flops = step.flops or job.tokens_per_step * job.shape.flops_per_token(job.seq_len)
        metrics["train/mfu"] = flops / step.seconds / history.peak.flops_per_s
    return metrics


def exam_scores(job: TrainJob, step: int) -> dict[str, float]:
    """A step's exam scores. There are none if it is being repeated and its answers are gone."""
    try:
        return brief_scores(job.exam.at(step)) if job.exam else {}
    except FileNotFoundError:
        return {}


def await_exam(job: TrainJob, step: int) -> None:
    """For answers that other hosts have just written."""
    unseen(part.file for part in (job.exam.at(step).parts if job.exam else ()))


def _flops_per_token(job: TrainJob, history: RunHistory) -> float:
    """With masked documents each step has its own, and this is the timed steps' mean."""
    own = [step.flops / job.tokens_per_step for step in history.warm_steps if step.flops]
    return fmean(own) if own else job.shape.flops_per_token(job.seq_len)


def _input_metrics(job: TrainJob, history: RunHistory) -> dict[str, float]:
    if not (steps := history.warm_steps):
        return {}
    seconds = sum(step.seconds for step in steps)
    metrics = {"train/input_stall_share": sum(step.data_seconds for step in steps) / seconds}
    if job.document_end is not None:
        whole = job.shape.flops_per_token(job.seq_len)
        metrics["train/masked_flops_share"] = 1 - _flops_per_token(job, history) / whole
    if job.shape.patches:
        metrics["train/pictures_per_s"] = len(steps) * job.global_batch / seconds
        metrics["train/flops_per_picture"] = job.shape.picture_flops
    return metrics


def final_findings(job: TrainJob, history: RunHistory, out: Path) -> Findings:
    done = history.steps[-1].step if history.steps else history.resumed_from_step
    measured: dict[str, float] = {
        "train/params": job.shape.params,
        "train/matmul_params": job.shape.matmul_params,
        **({} if job.tuning else {"train/flops_per_token": _flops_per_token(job, history)}),
        "train/steps_done": done,
        "train/tokens": sum(s.tokens or 0 for s in history.steps) or done * job.tokens_per_step,
        **_speed(job, history),
        **_sustained(job, history),
        **stability_metrics(history),
        **_input_metrics(job, history),
    }
    if history.ready and history.ready.checks_state_every:
        measured["stability/state_checked_every"] = history.ready.checks_state_every
    if history.copies:
        measured["stability/durable_copy_seconds"] = fmean(history.copies)
    files = _tables(job, history, out)
    if history.attempts and attempts_in(out):
        files["train/timeline"] = out / "timeline.json"
        write_atomically(files["train/timeline"], timeline_of(out, job.ranks).model_dump_json())
    if job.checkpointing and job.checkpointing.folder.exists():
        files["train/checkpoints"] = job.checkpointing.folder
    if job.fingerprint and job.fingerprint.exists():
        files["train/fingerprint"] = job.fingerprint
    if history.finished:
        measured["train/memory_gib"] = history.finished.memory_gib
    if history.tensor_gib:
        measured["train/tensor_memory_gib"] = history.tensor_gib
    if history.val_loss is not None:
        measured["train/val_loss"] = history.val_loss
        if history.mismatched_loss is not None:
            measured["train/val_loss_shuffled_pictures"] = history.mismatched_loss
        if job.export:
            files["train/model"] = job.export.folder
    if routings := [step.routing for step in history.steps if step.routing and not step.trouble]:
        measured |= _routing(routings)
        files["train/experts"] = _experts_table(job, history, out)
    if job.profile and (traces := sorted(job.profile.glob(trace_file(Path(), 0, "*").name))):
        splits = [step_seconds(trace) for trace in traces]
        measured |= {f"profile/{part}_seconds": fmean(s[part] for s in splits) for part in PARTS}
        files["train/profile"] = job.profile
    return Findings(measured=measured, files=files, environment=_environment(history))


def check_peak(findings: Findings) -> None:
    """Raises if the run was faster than its peak, which would give an impossible MFU."""
    if "train/peak_tflops" in findings.measured and "train/mfu" not in findings.measured:
        raise RunFailed(
            "The run was faster than its peak of {:.3g} TFLOP/s, so that peak is wrong. If the "
            "device was busy while it was measured, run again with another out when it is idle.",
            findings.measured["train/peak_tflops"],
        )


def _tables(job: TrainJob, history: RunHistory, out: Path) -> dict[str, Path]:
    steps, validations = history.steps, history.validations.items()
    header = ["step", "loss", "grad_norm", "lr", "seconds", *(steps[0].notes if steps else ())]
    header += ["data_seconds", "timed"]
    timed = {step.step for step in history.warm_steps}
    rows = [
        (
            *(s.step, s.loss, s.grad_norm, s.lr, s.seconds, *s.notes.values()),
            *(s.data_seconds, int(s.step in timed)),
        )
        for s in steps
    ]
    files = {
        "train/steps": write_csv(out / "steps.csv", header, rows),
        "train/validation": write_csv(out / "validation.csv", ["step", "loss"], validations),
    }
    if job.exam and (scores := {at: exam_scores(job, at) for at in sorted(history.exams)}):
        names = list(dict.fromkeys(name for found in scores.values() for name in found))
        sittings = [(at, *map(found.get, names)) for at, found in scores.items()]
        files["train/exams"] = write_csv(out / "exams.csv", ["step", *names], sittings)
    return files


def _experts_table(job: TrainJob, history: RunHistory, out: Path) -> Path:
    routed = [(s.step, _routing([s.routing]), s.routing.load) for s in history.steps if s.routing]
    header = ["step", *routed[0][1], *(f"load_{n}" for n in range(job.shape.experts))]
    rows = [(step, *figures.values(), *load) for step, figures, load in routed]
    return write_csv(out / "experts.csv", header, rows)


def _routing(steps: Sequence[Routing]) -> dict[str, float]:
    return {
        "moe/aux_loss": fmean(step.aux_loss for step in steps),
        "moe/dropped_share": fmean(step.dropped_share for step in steps),
        "moe/imbalance": fmean(step.imbalance for step in steps),
    }


def _environment(history: RunHistory) -> dict[str, str]:
    """The environment as the workers found it, which may differ from this process's."""
    environment: dict[str, str] = {}
    if joined := history.joined:
        environment |= {
            "device": joined.device,
            "nodes": str(joined.nodes),
            "ranks": str(joined.ranks),
            "devices": str(joined.devices or ""),
            "hosts": ", ".join(joined.hosts),
            "collective_settings": " ".join(joined.variables),
            **joined.versions,
        }
    if ready := history.ready:
        environment |= {"layout": ready.layout, "compiled": str(ready.compiled).lower()}
        environment["kernels"] = ready.kernels
    environment["peak_source"] = history.peak.source if history.peak else ""
    return {key: value for key, value in environment.items() if value}


def _sustained(job: TrainJob, history: RunHistory) -> dict[str, float]:
    if not (steps := history.warm_steps):
        return {}
    tokens = [step.tokens or job.tokens_per_step for step in steps]
    devices = history.joined.devices if history.joined else None
    return sustained_metrics(tokens, [step.seconds for step in steps], devices)


def _speed(job: TrainJob, history: RunHistory) -> dict[str, float]:
    if not (seconds := history.warm_step_seconds):
        return {}
    if job.tuning:
        return _uneven_speed(history)
    fast, median, slow = map(float, np.percentile(seconds, [25, 50, 75]))
    tokens_per_s = job.tokens_per_step / median
    speed = {
        "train/step_seconds": median,
        "train/tokens_per_s": tokens_per_s,
        "train/tokens_per_s_p25": job.tokens_per_step / slow,
        "train/tokens_per_s_p75": job.tokens_per_step / fast,
    }
    if not history.peak:
        return speed
    peak = history.peak.flops_per_s
    mfus, causal, hfus = _step_flops(job, history.warm_steps) / seconds / peak

    def middle(shares: NDArray[np.float64]) -> float:
        """The median step's. Of two in the middle it takes the mean time, as throughput does."""
        return float(1 / np.median(1 / shares))

    if middle(causal) > 1:
        return speed | {"train/peak_tflops": peak / 1e12}
    return speed | {
        "train/peak_tflops": peak / 1e12,
        "train/mfu": middle(mfus),
        "train/mfu_causal": middle(causal),
        "train/hfu": middle(hfus),
    }


def _step_flops(job: TrainJob, steps: Sequence[Step]) -> NDArray[np.float64]:
    """Each step's model FLOPs, those under the causal convention, and those with recomputation."""
    shape, length, layout, tokens = job.shape, job.seq_len, job.layout, job.tokens_per_step
    usual = shape.flops_per_token(length)
    # Masks of documents spare attention alone, which these counts have in full.
    spared = np.array([usual - step.flops / tokens if step.flops else 0 for step in steps])
    again = layout.recomputed_attention_flops(shape, length) / shape.all_attention_flops(length)
    causal = shape.flops_per_token(length, causal=True) - spared / 2
    recomputed = layout.recomputed_flops(shape, length) - again * spared
    return float(tokens) * np.array([usual - spared, causal, usual - spared + recomputed], float)


def _uneven_speed(history: RunHistory) -> dict[str, float]:
    """Throughput and MFU where each step has its own number of tokens."""
    steps = history.warm_steps
    rates = np.percentile([(step.tokens or 0) / step.seconds for step in steps], [25, 50, 75])
    names = ("train/tokens_per_s_p25", "train/tokens_per_s", "train/tokens_per_s_p75")
    speed = dict(zip(names, rates.tolist(), strict=True))
    if history.peak:
        peak, flops = history.peak.flops_per_s, [(step.flops or 0) / step.seconds for step in steps]
        speed |= {"train/peak_tflops": peak / 1e12, "train/mfu": float(np.median(flops)) / peak}
    return speed


def sustained_metrics(
    tokens: ArrayLike, seconds: ArrayLike, devices: int | None
) -> dict[str, float]:
    """Throughput over the timed steps. `tokens` is one number, or one for each step."""
    work, taken = np.broadcast_arrays(tokens, seconds)

    def rate(steps: NDArray[np.intp]) -> float:
        return float(work.take(steps).sum() / taken.take(steps).sum())

    every, tenth = np.arange(len(taken)), math.ceil(len(taken) / 10)
    metrics = {
        SUSTAINED: rate(every),
        SLOWEST: rate(np.argsort(work / taken)[: math.ceil(len(taken) / 100)]),
        DRIFT: rate(every[-tenth:]) / rate(every[:tenth]) - 1,
    }
    return metrics | ({PER_DEVICE: metrics[SUSTAINED] / devices} if devices else {})


def energy_findings(steps: Sequence[Step], tokens_per_step: int, spec: EnergySpec) -> Findings:
    steps = [step for step in steps if step.watts is not None]
    if not (joules := [(step.watts or 0) * step.seconds for step in steps]):
        return Findings()
    a_token = sum(joules) / sum(step.tokens or tokens_per_step for step in steps)
    modelled = {"energy/site_joules_per_token": a_token * spec.pue}
    if spec.price_per_kwh:
        kwh = a_token * spec.pue * 1e9 / JOULES_A_KWH
        modelled["energy/cost_per_billion_tokens"] = kwh * spec.price_per_kwh
    watts = sum(joules) / sum(step.seconds for step in steps)
    return Findings({"energy/joules_per_token": a_token, "energy/watts": watts}, modelled)
