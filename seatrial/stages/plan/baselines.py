"""Reads vendors' published throughputs, whose table names models and leaves out usual settings."""

from dataclasses import replace
from pathlib import Path

from seatrial.backends.profiles import DeviceProfile, find_profile
from seatrial.files.tables import Row, read_table
from seatrial.stages.plan.runs import TabledRun, read_runs, run_of

_COLUMNS = ("model", "layers", "hidden", "heads", "kv_heads", "ffn", "vocab")
# From the configs in NVIDIA/dgxc-benchmarking and NVIDIA/NeMo. A shipped model gives the rest.
_SHAPES = {
    "llama3-8b": ("llama3_1_8b",),
    "llama3.1-8b": ("llama3_1_8b",),
    "llama3-70b": ("llama3_1_70b",),
    "llama3.1-70b": ("llama3_1_70b",),
    "llama3.1-405b": ("llama3_1_405b", 126, 16384, 128, 8, 53248, 128256),
    "gpt3-175b": ("GPT-175B", 96, 12288, 96, 96, 49152, 51200),
    "nemotron4-15b": ("nemotron4_15b", 32, 6144, 48, 8, 24576, 256000),
    "nemotron4-340b": ("nemotron4_340b", 96, 18432, 96, 8, 73728, 256000),
    "qwen3-30b-a3b": ("qwen3_30b_a3b",),
    "qwen3-235b-a22b": ("qwen3_30b_a3b", 94, 4096, 64, 4, 1536),
    "deepseekv3 (w/o mtp)": ("deepseek_v3",),
}
_PRECISIONS = {"bf16": "bf16"} | dict.fromkeys(("fp8", "fp8-cs", "fp8-mx", "mxfp8"), "fp8")
_CAPPED = "H100-96GB-500W"
_DEVICES = ("A100-80GB", "H100-SXM", "H200-SXM", "B200", "GB200", _CAPPED)


def read_published(paths: list[Path]) -> list[TabledRun]:
    """The measured runs of tables in either form: that of `plan.runs`, or the vendors'."""
    runs = []
    for path in paths:
        rows = read_table(path, ["devices"])
        runs += _vendors_runs(rows) if rows and "task" in rows[0].cells else read_runs(path)
    return [run for run in runs if run.measured]


def _vendors_runs(rows: list[Row]) -> list[TabledRun]:
    """Megatron-Bridge repeats a workload in each release, and only the latest counts."""
    latest: dict[tuple[str, ...], str] = {}
    known = [row for row in rows if _is_established(row.cells)]
    for row in known:
        key = _workload(row.cells)
        latest[key] = max(latest.get(key, ""), row.cells["stack"])
    return [_run(row) for row in known if row.cells["stack"] == latest[_workload(row.cells)]]


def _model(cells: dict[str, str]) -> str:
    return cells["model"].lower().replace("_", "-")


def _workload(cells: dict[str, str]) -> tuple[str, ...]:
    source, precision = cells["source"].split("@")[0], _PRECISIONS[cells["precision"]]
    return source, _model(cells), cells["device"], precision


def _is_established(cells: dict[str, str]) -> bool:
    is_known = _model(cells) in _SHAPES and cells["device"] in _DEVICES
    is_stated = bool(cells["micro_batch"] and cells["tp"]) and cells["precision"] in _PRECISIONS
    return cells["task"] == "pretrain" and is_known and is_stated


def _run(row: Row) -> TabledRun:
    stated = row.cells
    is_fsdp, source = stated["stack"] == "torchtitan", stated["source"].split("@")[0]
    # NVIDIA's recipes overlap all their traffic. FlagPerf's page names no overlap.
    is_tuned = source.startswith("NVIDIA")
    cells = stated | dict(zip(_COLUMNS, map(str, _SHAPES[_model(stated)]), strict=False))
    # FlagPerf's page names `--recompute-activations`, and torchtitan's recipes default to theirs.
    cells |= {
        "recompute": stated["recompute"] or ("none" if is_tuned else "selective"),
        "source": source,
        "stack": "fsdp" if is_fsdp else "megatron",
        "device": "h100" if stated["device"] == _CAPPED else stated["device"],
        "precision": _PRECISIONS[stated["precision"]],
        "zero": "3" if stated["fsdp"] not in ("", "0") else "1",
        "sequence_parallel": "1",
        "etp": "1",
        "compile": str("compiled" in stated["note"]),
        "overlap": str(is_tuned),
        "tp_overlap": str(is_tuned or "async TP" in stated["note"]),
    }
    run = run_of(Row(row.where, cells))
    memory = float(stated["memory_gib"]) if stated["memory_gib"] else None
    name = "qwen3_235b_a22b" if "235" in stated["model"] else run.model
    return replace(run, model=name, profile=_as_run(stated["device"]), memory_gib=memory)


def _as_run(device: str) -> DeviceProfile:
    if device == "GB200":  # in NVL72 racks, of which a job takes 64
        return find_profile(device).model_copy(update={"devices_per_node": 64})
    if device != _CAPPED:  # FlagPerf's, the only A100s here, are A800s by its own page
        return find_profile("a800" if device == "A100-80GB" else device)
    # torchtitan's page gives its memory, and puts its peak between those of these two.
    sxm, nvl = find_profile("h100"), find_profile("h100_nvl")
    peaks = {key: (sxm.peak_tflops[key] + nvl.peak_tflops[key]) / 2 for key in ("bf16", "fp8")}
    memory = {"memory_gib": 96, "memory_gb_per_s": 2400}
    return sxm.model_copy(
        update={"name": device, "behaves_like": "h100", "peak_tflops": peaks, **memory}
    )
