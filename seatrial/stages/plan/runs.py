"""Anyone's table of runs: reads it, and fits one device's efficiencies to its measured rows."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, get_args

import numpy as np
import yaml
from numpy.typing import NDArray
from pydantic import ValidationError

from seatrial.backends.profiles import DeviceProfile, find_profile
from seatrial.core.errors import BadInput, suggest
from seatrial.core.installed import require
from seatrial.core.messages import tr
from seatrial.core.shape import Shape
from seatrial.distributed.layout import Layout
from seatrial.files.audit import Audit
from seatrial.files.numbers import decimal_mark_of, parse_number
from seatrial.files.rows import note_unused, without_totals
from seatrial.files.tables import Row, column_name, read_table
from seatrial.stages.plan.columns import MEASURED, plan_columns
from seatrial.stages.plan.estimate import Estimate, estimate
from seatrial.stages.plan.machine import Efficiency, Machine, efficiency_for
from seatrial.stages.plan.workload import Stack, Workload
from seatrial.stages.train.setup import shape_of
from seatrial.stages.train.spec import ModelSpec

MAX_LAYERS = 10_000
_REQUIRED = ["seq_len", "global_batch", "devices", "device"]
_SIZES = ("layers", "hidden", "heads", "vocab")
_IN_BINARY = ("seq_len", "global_batch", "hidden", "ffn", "devices")
_RESULTS = (MEASURED, "step_seconds", "step_ms")
_UNMEASURED = ("", "-", "–", "—", "na", "n/a", "#n/a", "nan", "oom")
_UNSET = (None, "", "0")
_YES, _NO = ("1", "true", "yes", "是"), ("0", "false", "no", "否")
_SYNONYMS = {
    "precision": {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float8": "fp8"},
    "recompute": dict.fromkeys((*_YES, "完全"), "full")
    | dict.fromkeys((*_NO, "无"), "none")
    | {"选择性": "selective"},
    "fp8": dict.fromkeys(("hybrid", "e4m3"), "1"),
    "attention": dict.fromkeys(_YES, "flash") | dict.fromkeys(_NO, "standard"),
    "stack": dict.fromkeys(("megatron-lm", "megatron-core", "nemo"), "megatron")
    | {"mindspeed-llm": "mindspeed", "torchtitan": "fsdp"},
}

# An error of this share counts in full. A much larger one is an odd run, and counts less.
_USUAL_ERROR = 0.01
# Being twice or half its default costs a constant as much as a run's usual error, so one that
# the runs say nothing about stays where it is.
_PULL = _USUAL_ERROR / math.log(2)
# By whether it is a CPU. An accelerator's queue hides launches, and its messages are large.
_NOT_FITTED = {
    True: {"network", "link", "fp8", "experts"},
    False: {"latency", "launch", "threads", "fp8", "experts"},
}
_SHARES = ("matmul", "attention", "link", "network", "threads")


@dataclass(frozen=True)
class TabledRun:
    model: str
    load: Workload
    profile: DeviceProfile
    measured: float | None
    """Tokens a second on each device."""
    source: str = ""
    """Who published it."""
    memory_gib: float | None = None
    """As published: what the process held, which is more than its tensors."""
    ran_out_of_memory: bool = False
    row: int = 0
    """In its table, from 1."""

    def estimate(self, efficiency: Efficiency | None = None) -> Estimate:
        load = self.load
        if efficiency is None:
            efficiency, _ = efficiency_for(
                self.profile, load.stack, load.compiled, load.flash_attention
            )
        return estimate(load, Machine(self.profile, load.precision, efficiency))

    def predicted(self, efficiency: Efficiency | None = None) -> float:
        return self.estimate(efficiency).tokens_per_s / self.load.layout.ranks


def read_runs(path: Path, audit: Audit | None = None) -> list[TabledRun]:
    """Without an `audit` a bad row refuses the table."""
    audit, names = audit or Audit(strict=True), plan_columns()
    rows = read_table(path, _REQUIRED, names, keep_dates=True, audit=audit)
    if not (rows := without_totals(rows, audit)):
        raise BadInput("{} has no runs. Add rows below its header.", path)
    note_unused(rows, {*names.values()}, audit)
    mark = decimal_mark_of(v for row in rows for k, v in row.cells.items() if k != "model")
    runs, faults = [], []
    for row in rows:
        try:
            runs.append(replace(run_of(_in_binary(row, audit), mark), row=row.number))
        except BadInput as error:
            faults.append(error)
            audit.bad_row(error)
    if not runs:
        raise faults[0]
    return runs


def _in_binary(row: Row, audit: Audit) -> Row:
    """A sequence of 4K is 4,096 tokens."""
    cells = dict(row.cells)
    for name in _IN_BINARY:
        if found := re.fullmatch(r"(\d{1,6}) ?([km])", column_name(cells.get(name, ""))):
            cells[name] = str(int(found[1]) << (10 if found[2] == "k" else 20))
            example = tr("{}: {} is {!r}", row.where, name, row.cells[name])
            audit.note("guessed", "units", tr("sizes whose K is taken as 1,024"), example)
    return replace(row, cells=cells)


def run_of(row: Row, decimal_mark: str | None = ".") -> TabledRun:
    try:
        run = _Cells(row, decimal_mark).run()
        run.estimate()
    except BadInput as error:
        raise BadInput("{}: {}", row.where, error) from None
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise BadInput("{}: {}", row.where, reason.replace("model.", "")) from None
    return run


@cache
def _shipped_models() -> dict[str, dict[str, Any]]:
    """Those whose size does not follow from a budget or a corpus."""
    folder = Path(str(resources.files("seatrial.conf"))) / "model"
    read = {file.stem: yaml.safe_load(file.read_text("utf-8")) for file in folder.glob("*.yaml")}
    return {name: keys for name, keys in read.items() if {"hidden", "vocab"} <= {*(keys or ())}}


def _handle(name: str) -> str:
    """`Qwen2.5-72B` is `qwen2_5_72b`."""
    return "".join(filter(str.isalnum, name.lower()))


class _Cells:
    """An empty or absent cell takes the plainest value."""

    def __init__(self, row: Row, decimal_mark: str | None) -> None:
        self._decimal_mark, self._typed = decimal_mark, row.cells  # NFKC makes 109 of 10⁹
        self._cells = {k: unicodedata.normalize("NFKC", v).strip() for k, v in row.cells.items()}

    def run(self) -> TabledRun:
        if not (device := self._cells.get("device")):  # or it would name the working folder
            raise BadInput("device is empty. Give a shipped profile or a file, or remove the row.")
        count, profile = self._count, find_profile(device)
        shape, stack = self._shape(), self._word("stack", get_args(Stack))
        precisions = tuple(dict.fromkeys([*profile.peak_tflops, "bf16", "fp16", "fp32", "fp8"]))
        layout = self._layout(shape, stack)
        load = Workload(
            shape,
            count("seq_len"),
            count("global_batch"),
            count("micro_batch", 1),
            "fp8" if self._truth("fp8") else self._word("precision", precisions),  # type: ignore[arg-type]
            layout,
            compiled=self._truth("compile"),
            stack=stack,  # type: ignore[arg-type]
            flash_attention=self._word("attention", ("flash", "standard")) == "flash",
            interleave=count("interleave", 1),
            splits_norms=self._truth("sequence_parallel"),
            whole_experts=self._has_whole_experts(layout, stack),
        )
        sharers = layout.dp if load.is_ours else load.data_ranks * layout.tp // load.expert_tp
        if (
            shape.heads % (layout.tp * layout.sp)
            or math.gcd(sharers, shape.experts or 1) % layout.ep
        ):
            raise BadInput("tp times sp must divide heads, and ep both dp and experts.")
        if load.seq_len % layout.sequence_ranks:
            raise BadInput("cp times sp must divide seq_len. Correct one of them.")
        if load.micro_batches < 1:
            raise BadInput("global_batch is less than dp times micro_batch. Correct one of them.")
        if load.interleave * layout.pp >= shape.layers + layout.pp:
            raise BadInput("pp times interleave is more than layers. Correct one of them.")
        model, source = self._cells.get("model", ""), self._cells.get("source", "")
        results = (self._cells.get(name, "").lower() for name in _RESULTS)
        return TabledRun(model, load, profile, self._measured(load), source, None, "oom" in results)

    def _measured(self, load: Workload) -> float | None:
        if self._cells.get(MEASURED, "").lower() not in _UNMEASURED:
            return self._number(MEASURED)
        for name, a_second in (("step_seconds", 1), ("step_ms", 1000)):
            if self._cells.get(name, "").lower() not in _UNMEASURED:
                return load.tokens_per_step / self._number(name) * a_second / load.layout.ranks
        return None

    def _shape(self) -> Shape:
        count = self._count
        if missing := [name for name in _SIZES if not self._cells.get(name)]:
            return self._shipped_shape(missing)
        hidden, heads = count("hidden"), count("heads")
        experts = 0 if self._cells.get("experts", "") in ("", "0", "1") else count("experts")
        # Only gated models' configs leave the gate unsaid and the width other than four times.
        ffn = count("ffn", 4 * hidden)
        is_gated = self._truth("gated_ffn") if self._cells.get("gated_ffn") else ffn != 4 * hidden
        is_gated |= bool(experts)
        return Shape(
            architecture="llama" if is_gated else "pangu",
            layers=count("layers"),
            hidden=hidden,
            heads=heads,
            kv_heads=count("kv_heads", heads),
            head_size=count("head_size", max(1, hidden // heads)),
            ffn=ffn,
            vocab=count("vocab"),
            positions=0 if is_gated else count("seq_len"),
            experts=experts,
            top_k=count("top_k", 2) if experts else 2,
        )

    def _shipped_shape(self, missing: list[str]) -> Shape:
        """The sizes that the row gives win over the model's."""
        typed, shipped = self._cells.get("model", ""), _shipped_models()
        keys = next((v for name, v in shipped.items() if _handle(name) == _handle(typed)), None)
        if keys is None:
            raise BadInput(
                "It lacks {}, and model={!r} is no shipped model. Give either. {}",
                ", ".join(missing),
                typed,
                suggest(typed.lower(), shipped),
            )
        sizes = (*_SIZES, "kv_heads", "head_size", "ffn", "experts", "top_k")
        given = {name: self._count(name) for name in sizes if self._cells.get(name) not in _UNSET}
        model = ModelSpec.model_validate(keys | given)
        return shape_of(model, model.hidden or 0, 0, self._count("seq_len"))

    def _layout(self, shape: Shape, stack: str) -> Layout:
        sizes = {key: self._count(key, 1) for key in ("tp", "pp", "sp", "cp")}
        devices, replica = self._count("devices"), math.prod(sizes.values())
        dp = self._count("dp", max(1, devices // replica))
        if (made := replica * dp) != devices:
            raise BadInput(
                "tp, pp, sp, cp and dp make {} devices, not {}. Correct one.", made, devices
            )
        if not sizes["pp"] <= shape.layers <= MAX_LAYERS:
            raise BadInput("layers must be from pp={} to {}.", sizes["pp"], MAX_LAYERS)
        usual = "3" if stack == "fsdp" else "1" if self._truth("distributed_optimizer") else "0"
        rest = {
            "dp": dp,
            "ep": self._count("ep", 1),
            "zero": int(self._word("zero", tuple(dict.fromkeys(usual + "0123")))),
            "recompute": self._word("recompute", ("none", "selective", "full")),
            "overlap": self._truth("overlap") or None,
            "tp_overlap": self._truth("tp_overlap"),
        }
        return Layout.model_validate(sizes | rest)

    def _has_whole_experts(self, layout: Layout, stack: str) -> bool:
        """Unstated, each expert is split like the rest, if that leaves ranks enough for ep."""
        usual = layout.tp if layout.data_ranks % layout.ep == 0 else 1
        return stack != "seatrial" and self._count("etp", usual) < layout.tp

    def _number(self, column: str) -> float:
        typed = self._typed.get(column, "").strip()
        if not 0 < (value := parse_number(typed, column, self._decimal_mark)) < 1e15:
            raise BadInput("{} is {!r}. Give a number above 0.", column, typed)
        return value

    def _count(self, column: str, default: int | None = None) -> int:
        if default is not None and not self._cells.get(column):
            return default
        if not (value := self._number(column)).is_integer():
            raise BadInput("{} is {!r}. Give a whole number.", column, self._cells[column])
        return int(value)

    def _word(self, column: str, allowed: tuple[str, ...]) -> str:
        word = self._cells.get(column, "").lower().removesuffix(".0") or allowed[0]
        word = _SYNONYMS.get(column, {}).get(word, word)
        if word not in allowed:
            raise BadInput("{} is {!r}. Choose from: {}.", column, word, ", ".join(allowed))
        return word

    def _truth(self, column: str) -> bool:
        return self._word(column, (*_NO, *_YES)) in _YES


def fit_efficiency(runs: Sequence[TabledRun]) -> Efficiency:
    require("plan.runs", "scipy")
    from scipy.optimize import least_squares

    defaults = Efficiency().model_dump(exclude=_NOT_FITTED[runs[0].profile.is_host])
    start = np.log(list(defaults.values()))

    def efficiency(logs: NDArray[np.float64]) -> Efficiency:
        return Efficiency(**dict(zip(defaults, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: NDArray[np.float64]) -> list[float]:
        tried = efficiency(logs)
        errors = [math.log(run.predicted(tried) / (run.measured or math.nan)) for run in runs]
        return [*errors, *(_PULL * (logs - start))]

    # Caches can beat the memory's bandwidth, but nothing beats the peak or the wire.
    highest = [0.0 if name in _SHARES else math.inf for name in defaults]
    fit = least_squares(
        residuals,
        start,
        bounds=(-math.inf, highest),
        loss="soft_l1",
        f_scale=_USUAL_ERROR,
        ftol=1e-5,
    )
    return Efficiency(**{name: float(f"{x:.3g}") for name, x in efficiency(fit.x)})
