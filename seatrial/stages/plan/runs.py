"""Reads anyone's table of runs, each row a workload on a device."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from seatrial.core.devices import DeviceProfile, find_profile
from seatrial.core.errors import BadInput
from seatrial.core.layout import Layout
from seatrial.core.numbers import decimal_mark_of, parse_number
from seatrial.core.shape import Shape
from seatrial.core.tables import Row, read_table
from seatrial.stages.plan.estimate import Estimate, estimate
from seatrial.stages.plan.machine import Efficiency, Machine, efficiency_for
from seatrial.stages.plan.workload import Stack, Workload

MAX_LAYERS = 10_000
_REQUIRED = ["layers", "hidden", "heads", "vocab", "seq_len", "global_batch", "devices", "device"]
MEASURED = "tokens_per_s_per_device"
_UNMEASURED = ("", "-", "–", "—", "na", "n/a", "#n/a", "nan", "oom")
_SPACED = [
    *("seq_len", "global_batch", "micro_batch", "kv_heads", "head_size", "gated_ffn", "top_k"),
    *("sequence_parallel", MEASURED),
]
_OTHER_NAMES = {name.replace("_", gap): name for name in _SPACED for gap in " -"}
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class TabledRun:
    model: str
    load: Workload
    profile: DeviceProfile
    measured: float | None
    """Tokens a second on each device."""

    def estimate(self, efficiency: Efficiency | None = None) -> Estimate:
        efficiency = efficiency or efficiency_for(self.profile, self.load.stack)[0]
        return estimate(self.load, Machine(self.profile, self.load.precision, efficiency))

    def predicted(self, efficiency: Efficiency | None = None) -> float:
        return self.estimate(efficiency).tokens_per_s / self.load.layout.ranks


def read_runs(path: Path) -> list[TabledRun]:
    if not (rows := read_table(path, _REQUIRED, _OTHER_NAMES)):
        raise BadInput(f"{path} has no runs. Add rows below its header.")
    runs, mark = [], decimal_mark_of(cell for row in rows for cell in row.cells.values())
    for row in rows:
        try:
            runs.append(run := _Cells(row, mark).run())
            run.estimate()
        except BadInput as error:
            raise BadInput(f"{row.where}: {error}") from None
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise BadInput(f"{row.where}: {reason.replace('model.', '')}") from None
    return runs


class _Cells:
    """An empty or absent cell takes the plainest value."""

    def __init__(self, row: Row, decimal_mark: str | None) -> None:
        self._decimal_mark = decimal_mark
        self._cells = {k: unicodedata.normalize("NFKC", v).strip() for k, v in row.cells.items()}

    def run(self) -> TabledRun:
        if not (device := self._cells.get("device")):  # or it would name the working folder
            raise BadInput("device is empty. Give a shipped profile or a file, or remove the row.")
        count, profile = self._count, find_profile(device)
        hidden, heads, seq_len = count("hidden"), count("heads"), count("seq_len")
        experts = 0 if self._cells.get("experts", "") in ("", "0", "1") else count("experts")
        is_gated = self._truth("gated_ffn") or bool(experts)
        shape = Shape(
            architecture="llama" if is_gated else "pangu",
            layers=count("layers"),
            hidden=hidden,
            heads=heads,
            kv_heads=count("kv_heads", heads),
            head_size=count("head_size", max(1, hidden // heads)),
            ffn=count("ffn", 4 * hidden),
            vocab=count("vocab"),
            positions=0 if is_gated else seq_len,
            experts=experts,
            top_k=count("top_k", 2) if experts else 2,
        )
        load = Workload(
            shape,
            seq_len,
            count("global_batch"),
            count("micro_batch", 1),
            self._word(
                "precision", tuple(dict.fromkeys([*profile.peak_tflops, "bf16", "fp16", "fp32"]))
            ),  # type: ignore[arg-type]
            self._layout(shape),
            stack=self._word("stack", get_args(Stack)),  # type: ignore[arg-type]
            flash_attention=self._word("attention", ("flash", "standard")) == "flash",
            interleave=count("interleave", 1),
            splits_norms=self._truth("sequence_parallel"),
        )
        if load.micro_batches < 1:
            raise BadInput("global_batch is less than dp times micro_batch. Correct one of them.")
        if load.interleave * load.layout.pp > shape.layers:
            raise BadInput("pp times interleave is more than layers. Correct one of them.")
        has_measurement = self._cells.get(MEASURED, "").lower() not in _UNMEASURED
        measured = self._number(MEASURED) if has_measurement else None
        return TabledRun(self._cells.get("model", ""), load, profile, measured)

    def _layout(self, shape: Shape) -> Layout:
        tp, pp, devices = self._count("tp", 1), self._count("pp", 1), self._count("devices")
        sp, ep = self._count("sp", 1), self._count("ep", 1)
        dp = self._count("dp", max(1, devices // (tp * pp * sp)))
        if (made := tp * pp * sp * dp) != devices:
            raise BadInput(f"tp, pp, sp and dp make {made} devices, not {devices}. Correct one.")
        if shape.heads % (tp * sp) or dp % ep or (shape.experts or 1) % ep:
            raise BadInput("tp times sp must divide heads, and ep both dp and experts.")
        if not pp <= shape.layers <= MAX_LAYERS:
            raise BadInput(f"layers must be from pp={pp} to {MAX_LAYERS}.")
        zero = int(self._word("zero", ("0", "1", "2", "3")))
        recompute = self._word("recompute", ("none", "selective", "full"))
        return Layout.model_validate(
            {"tp": tp, "pp": pp, "dp": dp, "sp": sp, "ep": ep, "zero": zero, "recompute": recompute}
        )

    def _number(self, column: str) -> float:
        typed = self._cells.get(column, "")
        if not 0 < (value := parse_number(typed, column, self._decimal_mark)) < 1e15:
            raise BadInput(f"{column} is {typed!r}. Give a number above 0.")
        return value

    def _count(self, column: str, default: int | None = None) -> int:
        if default is not None and not self._cells.get(column):
            return default
        if not (value := self._number(column)).is_integer():
            raise BadInput(f"{column} is {self._cells[column]!r}. Give a whole number.")
        return int(value)

    def _word(self, column: str, allowed: tuple[str, ...]) -> str:
        word = self._cells.get(column, "").lower().removesuffix(".0") or allowed[0]
        if word not in allowed:
            raise BadInput(f"{column} is {word!r}. Choose from: {', '.join(allowed)}.")
        return word

    def _truth(self, column: str) -> bool:
        return _TRUTH[self._word(column, ("0", *_TRUTH.keys() - {"0"}))]
