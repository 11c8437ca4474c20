"""The planner's counts against torch's own, and against published ones."""

import csv

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from rig.data import real
from seatrial.backends.kernels.plain import Kernels
from seatrial.backends.kernels.portable import NORM_BY_HAND, ROPE_BY_HAND
from seatrial.backends.profiles import find_profile
from seatrial.compose import compose
from seatrial.core.shape import Shape
from seatrial.distributed.layout import Layout
from seatrial.distributed.mesh import Axis, Split
from seatrial.model.attention import Positions
from seatrial.model.decoder import Block, Decoder
from seatrial.model.experts import RoutingRecord
from seatrial.stages.plan.budget import run_goodput
from seatrial.stages.plan.estimate import estimate, layer_activations
from seatrial.stages.plan.machine import Efficiency, Machine
from seatrial.stages.plan.runs import read_runs
from seatrial.stages.plan.spec import PlanSpec
from seatrial.stages.plan.workload import Workload, attention_core, head, layer_without_attention
from seatrial.trial.inputs import possible_shapes

LLAMA = Shape(layers=2, hidden=4096, heads=32, kv_heads=8, head_size=128, ffn=14336, vocab=32000)
PANGU = LLAMA.model_copy(update={"architecture": "pangu", "kv_heads": 32, "positions": 2048})
MOE = Shape(layers=2, hidden=256, heads=4, kv_heads=2, head_size=64, ffn=384, vocab=64, experts=4)
KERNELS = Kernels(norm=NORM_BY_HAND.function, rope=ROPE_BY_HAND.function)  # as on a CPU


def workload(shape, seq_len=2048, batch=2, micro_batch=2, **layout):
    return Workload(shape, seq_len, batch, micro_batch, "fp32", Layout(**layout))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [LLAMA, PANGU])
def test_flops_are_torchs_on_fake_tensors(shape):
    with FakeTensorMode(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        Decoder(shape).logits(torch.zeros(2, 2048, dtype=torch.long)).sum().backward()
    load = Workload(shape, 2048, 2, 2, "fp32", Layout(), flash_attention=False)
    layer = layer_without_attention(load, True) + attention_core(load, True)
    forward = layer * shape.layers + head(load)
    assert 3 * (forward.matmul_flops + forward.attention_flops) == counter.get_total_flops()


def saved_bytes(shape, seq_len, recompute):
    """What autograd keeps of one block, without its weights."""
    block = Block(shape, Split(Layout(recompute=recompute)), 0, RoutingRecord(), KERNELS)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    weights, saved = {w.untyped_storage()._cdata for w in block.parameters()}, {}

    def keep(tensor):
        saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    x = torch.randn(2, seq_len, shape.hidden, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        block(x, Positions.of(x, shape, Split(), None, None))
    return sum(storage.nbytes() for key, storage in saved.items() if key not in weights)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["none", "selective"])
@pytest.mark.parametrize("shape", [LLAMA, PANGU])
def test_activations_are_what_autograd_saves_on_fake_tensors(shape, recompute):
    with FakeTensorMode():
        saved = saved_bytes(shape, 2048, recompute)
    assert layer_activations(workload(shape), recompute, True) == pytest.approx(saved, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["none", "selective"])
@pytest.mark.parametrize("name", ["qwen3_30b_a3b", "deepseek_v3"])
def test_qk_norms_and_latent_attentions_activations_are_what_autograd_saves(name, recompute):
    (shape,) = possible_shapes(compose([f"model={name}", "model.experts=0"]))
    with FakeTensorMode():
        saved = saved_bytes(shape, 2048, recompute)
    assert layer_activations(workload(shape), recompute, True) == pytest.approx(saved, rel=0.03)


def test_experts_activations_are_what_autograd_saves():  # routing needs real values
    ours = layer_activations(workload(MOE, 128), "none", True)
    assert ours == pytest.approx(saved_bytes(MOE, 128, "none"), rel=0.03)


@pytest.mark.parametrize("shape", [LLAMA, PANGU, MOE])
def test_a_lone_rank_holds_the_models_parameters(shape):
    load = workload(shape)
    assert sum(load.params_of(load.stages[0])) == pytest.approx(shape.params, rel=1e-3)


def test_megatrons_memory_is_the_published_one():
    runs = {r.model: r.load for r in read_runs(real("published/runs.csv")) if r.load.splits_norms}
    with real("published/korthikanti_memory.csv").open() as file:
        rows = list(csv.DictReader(file))
    machine = Machine(find_profile("a100"), "fp16", Efficiency())
    for row in rows:
        memory = estimate(runs[row["model"]], machine).memory
        published = float(row["act_gib_seqpar_selective"])
        assert memory["activations"] / 2**30 == pytest.approx(published, rel=0.01)


IDEAL = Efficiency(link=1, network=1, latency=0, jitter=0)


def test_collectives_take_their_tiers_time():
    switch, mesh = (Machine(find_profile(name), "bf16", IDEAL) for name in ("a100", "ascend_910b3"))
    assert switch.collective_seconds("all_reduce", 300e9, 8, 1) == pytest.approx(2 * 7 / 8)
    assert switch.collective_seconds("all_gather", 300e9, 2, 1) == pytest.approx(1 / 2)
    assert mesh.collective_seconds("all_gather", 28e9, 2, 1) == pytest.approx(1 / 2)  # one wire
    assert switch.collective_seconds("all_gather", 25e9, 4, 8) == pytest.approx(3 / 4)  # one port
    assert switch.collective_seconds("all_gather", 200e9, 16, 1) == pytest.approx(15 / 16)
    assert switch.collective_seconds("all_to_all", 25e9, 16, 1) == pytest.approx(1 / 2)


@pytest.mark.parametrize("interleave", [1, 3])
def test_the_bubble_is_the_textbooks(interleave):
    even = LLAMA.model_copy(update={"layers": 24, "vocab": 1})
    load = Workload(
        even, 2048, 32, 1, "bf16", Layout(pp=4), stack="megatron", interleave=interleave
    )
    parts = estimate(load, Machine(find_profile("a100"), "bf16", IDEAL)).parts
    bubble = parts.pop("pipeline_bubble")
    assert bubble / sum(parts.values()) == pytest.approx(3 / 32 / interleave, rel=0.02)


def test_a_long_runs_goodput_is_lost_to_forward_passes_and_a_short_ones_to_its_start():
    best = estimate(workload(LLAMA), Machine(find_profile("a100"), "bf16", Efficiency()))
    steps, never = 10**9, 1e15
    # Validating on three times the training's sequences costs as much as the training.
    validated = 3 * steps * best.load.global_batch
    assert run_goodput(best, steps, validated, 0, PlanSpec(), never) == pytest.approx(0.5, 1e-3)
    assert run_goodput(best, 1, 0, 0, PlanSpec(), never) < 0.1


@pytest.mark.parametrize(
    ("name", "pp", "tp", "ep"), [("deepseek_v3", 16, 4, 8), ("llava_8b", 1, 1, 1)]
)
def test_each_stage_is_planned_with_the_weights_that_its_rank_builds(name, pp, tp, ep):
    (shape,), layout = possible_shapes(compose([f"model={name}"])), Layout(pp=pp, tp=tp, ep=ep)
    load = Workload(shape, 4096, 64, 1, "bf16", layout)
    for stage, layers in zip(load.stages, layout.stages(shape, 4096), strict=True):
        axes = {"stage": Axis(stage.index, pp), "tensor": Axis(0, tp), "expert": Axis(0, ep)}
        with torch.device("meta"):
            built = sum(
                w.numel() for w in Decoder(shape, Split(layout, layers, **axes)).parameters()
            )
        assert sum(load.params_of(stage)) == pytest.approx(built, rel=1e-4)
