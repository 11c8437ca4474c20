"""The metrics that a clause can name: the run that gives each, and its unit."""

import re
from dataclasses import dataclass
from typing import get_args

from seatrial.core.errors import BadInput, suggest
from seatrial.core.messages import tr
from seatrial.core.readings import CollectiveKind
from seatrial.core.spec import Precision
from seatrial.stages.acceptance.record import Kind
from seatrial.stages.train.metrics import PER_DEVICE, SLOWEST, SUSTAINED

NUMERICS = "numerics/failed_checks"
STEADY = "stability/steady_goodput"
CORRUPTIONS = "stability/interruptions_by_cause/silent_corruption"
BAD_STEPS = "stability/bad_steps"
NODES_FAILED = "screen/nodes_failed"

# A number without a unit is in the first of its kind, but for a share.
UNITS: dict[str, dict[str, float]] = {
    "": {},
    "%": {"%": 0.01},
    "tokens/s": {"tokens/s": 1, "token/s": 1, "tok/s": 1},
    "pictures/s": {"pictures/s": 1, "images/s": 1},
    "GB/s": {"GB/s": 1, "MB/s": 1e-3, "TB/s": 1e3, "GiB/s": 2**30 / 1e9, "Gbit/s": 1 / 8},
    "TFLOP/s": {"TFLOP/s": 1, "TFLOPS": 1, "GFLOP/s": 1e-3, "PFLOP/s": 1e3},
    "GiB": {"GiB": 1, "MiB": 2**-10, "GB": 1e9 / 2**30},
    "s": {"s": 1, "ms": 1e-3, "min": 60, "h": 3600},
    "us": {"us": 1, "μs": 1, "ms": 1e3},
    "W": {"W": 1, "kW": 1e3, "MW": 1e6},
    "J/token": {"J/token": 1},
}


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Kind
    label: str
    unit: str = ""
    is_timed: bool = True
    """Other work on the machine changes it."""
    is_count: bool = False
    """Of faults, so that a longer or a wider run could only find more."""
    scales: bool = False
    """It compares with a reference that had another number of devices."""

    @property
    def needs_workload(self) -> bool:
        return self.kind not in ("screen", "doctor")


def _count(name: str, kind: Kind, label: str, is_timed: bool = False) -> Metric:
    return Metric(name, kind, label, is_timed=is_timed, is_count=True)


def _collective(kind: str) -> list[Metric]:
    words = kind.replace("_", "-")
    return [
        Metric(f"doctor/{kind}_gb_per_s", "doctor", tr("{} bus bandwidth", words), "GB/s"),
        Metric(f"doctor/{kind}_latency_us", "doctor", tr("{} latency", words), "us"),
    ]


_ALL = [
    Metric(PER_DEVICE, "train", tr("sustained throughput a device"), "tokens/s", scales=True),
    Metric(SUSTAINED, "train", tr("sustained throughput"), "tokens/s"),
    Metric("train/tokens_per_s", "train", tr("the median step's throughput"), "tokens/s"),
    Metric(SLOWEST, "train", tr("the slowest 1% of steps"), "tokens/s"),
    Metric("train/pictures_per_s", "train", tr("sustained throughput"), "pictures/s"),
    Metric("train/step_seconds", "train", tr("the median step's time"), "s"),
    Metric("train/mfu", "train", tr("MFU"), "%", scales=True),
    Metric("train/memory_gib", "train", tr("memory a device"), "GiB", is_timed=False),
    Metric("train/val_loss", "train", tr("validation loss"), is_timed=False, scales=True),
    Metric("energy/joules_per_token", "train", tr("energy a token"), "J/token", scales=True),
    Metric("energy/watts", "train", tr("the devices' power"), "W"),
    _count(NUMERICS, "train", tr("failed checks of arithmetic against fp32")),
    Metric(STEADY, "train", tr("steady goodput"), "%"),
    Metric("stability/goodput", "train", tr("goodput, with start-up"), "%"),
    Metric("stability/availability", "train", tr("availability"), "%"),
    Metric("stability/checkpoint_stall_seconds", "train", tr("a checkpoint's stall"), "s"),
    Metric("stability/checkpoint_write_seconds", "train", tr("a checkpoint's writing"), "s"),
    _count("stability/interruptions", "train", tr("unplanned restarts")),
    _count("stability/restarts", "train", tr("restarts, planned ones too")),
    _count(CORRUPTIONS, "train", tr("silent corruptions")),
    _count(BAD_STEPS, "train", tr("steps with a NaN or a zero loss")),
    _count("stability/loss_spikes", "train", tr("loss spikes")),
    _count("stability/stragglers", "train", tr("stragglers"), is_timed=True),
    _count("stability/isolated_devices", "train", tr("isolated devices")),
    _count("stability/device_alarms", "train", tr("device alarms")),
    _count("stability/failed_checkpoints", "train", tr("failed checkpoints")),
    Metric("stability/recovery_seconds", "drill", tr("mean recovery from an injected fault"), "s"),
    Metric("stability/longest_recovery_seconds", "drill", tr("the longest recovery"), "s"),
    Metric("stability/resume_success_rate", "drill", tr("restarts that resumed"), "%", False),
    Metric("drill/noticed_share", "drill", tr("injected faults that were noticed"), "%", False),
    Metric("drill/seconds_to_notice", "drill", tr("mean time to notice a fault"), "s"),
    Metric("speedup/weak_efficiency", "speedup", tr("weak scaling efficiency"), "%"),
    Metric("speedup/strong_efficiency", "speedup", tr("strong scaling efficiency"), "%"),
    *(metric for kind in get_args(CollectiveKind) for metric in _collective(kind)),
    *(
        Metric(f"doctor/peak_tflops/{one}", "doctor", tr("{} matmuls", one), "TFLOP/s", scales=True)
        for one in get_args(Precision)
    ),
    Metric("doctor/memory_gb_per_s", "doctor", tr("memory bandwidth"), "GB/s", scales=True),
    Metric("doctor/checkpoint_gb_per_s", "doctor", tr("a rank's writing to storage"), "GB/s"),
    _count("doctor/slow_devices", "doctor", tr("slow devices"), is_timed=True),
    _count("doctor/slow_links", "doctor", tr("slow links"), is_timed=True),
    _count("doctor/device_alarms", "doctor", tr("device alarms")),
    _count(NODES_FAILED, "screen", tr("nodes that failed the screen")),
    _count("screen/nodes_suspect", "screen", tr("nodes that the screen doubts")),
    _count("screen/fabric_faults", "screen", tr("faults of the fabric")),
    Metric("screen/nodes_passed", "screen", tr("nodes that passed the screen"), is_timed=False),
    Metric("screen/link_gb_per_s", "screen", tr("a link between nodes"), "GB/s", scales=True),
    *(
        Metric(f"eval/{name}", "exam", label, "%", is_timed=False, scales=True)
        for name, label in {
            "accuracy": tr("exam accuracy"),
            "accuracy_micro": tr("exam accuracy, over questions"),
            "accuracy_macro": tr("exam accuracy, over subjects"),
            "cloze_accuracy": tr("exam accuracy, by cloze"),
            "exact_match": tr("exact answers"),
        }.items()
    ),
]
METRICS = {metric.name: metric for metric in _ALL}


def metric_named(typed: str) -> Metric:
    if found := METRICS.get(typed):
        return found
    raise BadInput("{} is no metric of a contract. {}", typed, _nearest(typed))


def _nearest(typed: str) -> str:
    """A name's own part counts for more than the stage before it."""
    own = re.sub(r"[\s-]+", "_", typed.lower().rpartition("/")[2])
    if same := [name for name in METRICS if name.endswith(f"/{own}")]:
        return tr("Did you mean {}?", tr(" or ").join(same))
    hint = suggest(typed, METRICS)
    within = [name for name in METRICS if own and own in name]
    if within and ("/" not in typed or hint.startswith("Choose")):
        return tr("Did you mean {}?", tr(" or ").join(within[:4]))
    return hint
