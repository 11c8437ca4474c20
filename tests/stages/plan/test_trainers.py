"""Plans for other trainers, held to those trainers' own rules."""

import json
import re

import pytest

from seatrial.backends.profiles import find_profile
from seatrial.compose import requests_for
from seatrial.core.errors import BadInput
from seatrial.core.updates import ignore
from seatrial.trial.planning import dry_run


@pytest.fixture
def layouts(tmp_path):
    def plan(device, overrides, command="plan"):
        (request,) = requests_for(command, [*overrides.split(), f"home={tmp_path}"])
        hidden, profile = request.spec.model.hidden, find_profile(device)
        found = dry_run(request, hidden, 1500, profile, tmp_path, ignore)
        return json.loads(found.files["plan/layouts"].read_bytes())["layouts"]

    return plan


def flags_of(layout):
    pairs = (one.partition(" ") for one in f" {' '.join(layout['flags'])}".split(" --")[1:])
    return {name: int(value) if value.isdigit() else value for name, _, value in pairs}


def test_megatrons_flags_pass_its_own_checks(layouts):
    found = layouts("h100", "model=llama3_1_70b plan.devices=64 plan.trainer=megatron")
    assert any("interleave" in one["split"] for one in found)
    for flags in map(flags_of, found):
        tp, pp = flags["tensor-model-parallel-size"], flags["pipeline-model-parallel-size"]
        dp = 64 / (tp * pp * flags.get("context-parallel-size", 1))
        micro_batches = flags["global-batch-size"] / dp / flags["micro-batch-size"]
        assert dp.is_integer()
        assert micro_batches.is_integer()
        if chunk := flags.get("num-layers-per-virtual-pipeline-stage"):
            assert 80 % (pp * chunk) == micro_batches % pp == 0
            assert flags.get("recompute-num-layers", 0) <= chunk
        assert ("sequence-parallel" in flags) == ("tp-comm-overlap" in flags) == (tp > 1)


def test_61_layers_are_spelt_out_for_megatron_and_padded_for_mindspeed(layouts):
    typed = "model=deepseek_v3 plan.devices=1024 parallel.pp=8 parallel.tp=2 parallel.ep=64"
    typed += " plan.trainer=megatron plan.layouts=1"
    nvidia, ascend = (flags_of(layouts(device, typed)[0]) for device in ("h100", "ascend_910b2"))
    spelt = re.sub(r"t\*(\d+)", lambda n: "t" * int(n[1]), nvidia["pipeline-model-parallel-layout"])
    assert (spelt.count("t"), len(spelt.split("|")) % 8, spelt[0], spelt[-1]) == (61, 0, "E", "L")
    # As in MindSpeed-LLM's own script for this model.
    assert (ascend["num-layers"], ascend["noop-layers"]) == (64, "61,62,63")


def test_fsdp_shards_without_a_pipeline_and_takes_fp8(layouts):
    typed = "model=llama3_1_8b plan.devices=16 plan.trainer=fsdp train.precision=fp8"
    for one in layouts("h100", f"{typed} train.seq_len=65536"):
        flags = flags_of(one)
        sizes = ("data_parallel_shard", "tensor_parallel", "context_parallel")
        dp, tp, cp = (flags.get(f"parallelism.{name}_degree", 1) for name in sizes)
        assert (dp * tp * cp, flags["model.converters"]) == (16, "quantize.linear.float8")
        assert flags["activation_checkpoint.mode"] in ("none", "selective", "full")


def test_a_layout_that_may_run_out_of_memory_comes_with_a_setting_that_cannot(tmp_path):
    def warnings(*more):
        typed = ["model=qwen2_5_72b", "plan.devices=256", "plan.trainer=fsdp", f"home={tmp_path}"]
        (request,), told = requests_for("plan", [*typed, *more]), []
        dry_run(request, request.spec.model.hidden, 0, find_profile("a100"), tmp_path, told.append)
        return [one.text for one in told if "may run out of memory" in one.text]

    (warning,) = warnings()
    assert not warnings(warning.split()[-1].rstrip("."))


def test_fsdp_always_shards_beside_its_tensor_ranks(layouts):
    found = layouts("h100", "model=llama3_1_8b plan.devices=8 plan.trainer=fsdp plan.layouts=99")
    assert {flags_of(one)["parallelism.tensor_parallel_degree"] for one in found} == {1, 2, 4}


def test_mindspeed_splits_no_context_that_is_longer_than_the_window(layouts):
    typed = "model=llama3_1_8b model.window=4096 plan.trainer=megatron parallel.cp=2"
    typed += " plan.devices=8"
    assert layouts("h100", typed)
    with pytest.raises(BadInput, match=r"Set parallel\.cp=1"):
        layouts("ascend_910b2", typed)


@pytest.mark.parametrize(("command", "more"), [("train", ""), ("plan", "parallel=auto")])
def test_what_seatrial_will_train_is_planned_for_its_own_trainer(layouts, command, more):
    best, *_ = layouts("h100", f"model=llama_1b plan.trainer=megatron {more}", command)
    assert best["overrides"]
    assert not best["flags"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("plan.trainer=megatron parallel.zero=3", "Set parallel.zero=1"),
        ("plan.trainer=fsdp parallel.pp=2", "Set parallel.pp=1"),
        ("plan.trainer=fsdp train.precision=fp16", "Set train.precision=fp32"),
        ("plan.trainer=fsdp train.compile=false parallel.tp_overlap=true", "tp_overlap=false"),
        ("plan.trainer=megatron parallel.tp=8 train.seq_len=4100", "Set train.seq_len=4112"),
        ("plan.trainer=megatron parallel.pp=24", "leaves the last stage none"),
        ("plan.trainer=megatron parallel.tp=3", "does not divide the 8 KV heads"),
    ],
)
def test_what_the_trainer_lacks_is_refused_with_the_fix(layouts, overrides, message):
    with pytest.raises(BadInput, match=message):
        layouts("h100", f"model=llama3_1_8b plan.devices=48 {overrides}")


def test_the_search_passes_over_no_interleaving_that_is_better(layouts, monkeypatch):
    typed = "model=llama3_1_8b plan.devices=32 train.global_batch=32 plan.trainer=megatron"
    pruned = layouts("a100", typed)
    monkeypatch.setattr("seatrial.stages.plan.search._least_seconds", lambda *_: 0)
    assert layouts("a100", typed) == pruned
