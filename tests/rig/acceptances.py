"""Example records of an acceptance."""

import hashlib
import math

from seatrial.core.messages import tr
from seatrial.stages.acceptance.record import Acceptance, Agenda, Host, Job, Judged, RunSummary

DIGEST = hashlib.sha256(b"evidence").hexdigest()
LAYOUT = "dp=16 tp=4 pp=4 ep=1 sp=1 zero=1 micro-batch=2 recompute=full"
CAUSE = (
    "The screen found node-017 and node-042 slow: their links carry 61 GB/s, where the others "
    "carry 188 GB/s. Exclude them, or check their cables."
)
REASON = "The interval holds the limit. A longer run would narrow it."
NOT_SHOWN = [
    "No run lasted longer than 72 hours, so rarer faults were not seen.",
    "The workloads read seeded data, so the speed of the storage under a real corpus is not known.",
    "No model was trained to the end, and no exam was scored.",
    "Power was not read.",
    "Recovery from the loss of a whole rack was not tried.",
]
_SPEED = "sustained tokens a second a device"
_TRAINED = {"workload": "dense_8b", "devices": 512}
_SHARE = {"workload": "ours", "devices": 512, "share": 0.93, "reference": "a100/megatron.log"}
_CLAUSES = [
    (_SPEED, "tokens/s", 3000, _TRAINED),
    ("steady goodput", "%", 0.9, _TRAINED | {"hours": 72}),
    ("all-reduce", "GB/s", 150, {}),
    (_SPEED, "tokens/s", 412.7433, _SHARE),
    ("Sustained MFU", "%", 0.4, _TRAINED | {"workload": "dense_70b"}),
    ("best matmul", "TFLOP/s", 650, {}),
    ("Joules a token", "J/token", 0.21, _TRAINED | {"bound": "at_most"}),
]


def judged(number=1, outcome="pass", **fields):
    label, unit, limit, terms = _CLAUSES[(number - 1) % len(_CLAUSES)]
    margin = {"pass": 0.0412, "fail": -0.0831, "inconclusive": 0.0021}[outcome]
    value = limit * (1 - margin if "bound" in terms else 1 + margin)
    usual = {
        "metric": "train/sustained_tokens_per_s_per_device",
        "label": tr(label),
        "unit": unit,
        "bound": "at_least",
        "limit": limit,
        "value": value,
        "low": value * 0.994,
        "high": value * 1.006,
        "margin": margin,
        "basis": "measured",
        "cause": CAUSE if outcome == "fail" else "",
        "detail": REASON if outcome == "inconclusive" else "",
        "run": "train-dense_8b",
    }
    return Judged(number=number, outcome=outcome, **usual | terms | fields)


def host(number):
    return Host(
        name=f"node-{number:03}",
        device="NVIDIA H100 80GB HBM3",
        devices=8,
        serials={f"device {one}": f"165{number:04}92{one:04}" for one in range(8)},
        versions={"driver": "550.54.15" if number == 17 else "570.86.10", "vbios": "96.00.99"},
        screened="suspect" if number == 17 else "pass",
        findings=[tr("It is down.")] * (number == 17),
    )


def acceptance(count=4, failed=(), unsure=(), host_count=4, **fields):
    """`failed` and `unsure` are the clauses' numbers."""
    outcomes = dict.fromkeys(unsure, "inconclusive") | dict.fromkeys(failed, "fail")
    run = RunSummary(
        name="train-dense_8b",
        kind="train",
        status="ok",
        date="2026-03-02T09:30:00+00:00",
        seconds=1834,
        device="NVIDIA H100 80GB HBM3",
        devices=512,
        layout=LAYOUT,
        precision="bf16",
        losses=[2 + 9 * math.exp(-step / 30) for step in range(200)],
        step_seconds=[math.nan if 90 < step < 99 else 2.7 + step % 7 / 90 for step in range(200)],
    )
    usual = {
        "verdict": "fail" if failed else "inconclusive" if unsure else "pass",
        "cluster": "Lingang hall 2",
        "buyer": "Harbour Models Ltd",
        "vendor": "东海算力科技有限公司",
        "device": "NVIDIA H100 80GB HBM3",
        "devices": 512,
        "began": "2026-03-02T09:00:00+00:00",
        "ended": "2026-03-05T14:12:00+00:00",
        "seatrial": "0.3.0 (817ecde)",
        "contract_sha256": hashlib.sha256(b"contract").hexdigest(),
        "clauses": [judged(one, outcomes.get(one, "pass")) for one in range(1, count + 1)],
        "not_shown": NOT_SHOWN,
        "runs": [RunSummary(name="screen", kind="screen", status="ok", seconds=412), run],
        "hosts": [host(one) for one in range(1, host_count + 1)],
        "versions": {"torch": "2.13.0", "deepspeed": "0.20.3"},
    }
    return Acceptance(**usual | fields)


def agenda(*seconds):
    """A job for each duration."""
    jobs = [
        Job(name=f"train-dense_70b-{place}", kind="train", devices=512, layout=LAYOUT, seconds=one)
        for place, one in enumerate(seconds)
    ]
    return Agenda(id="a", seatrial="0.3.0", began="2026-03-02", devices=512, jobs=jobs, clauses=[])
