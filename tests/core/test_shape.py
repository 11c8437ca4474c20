import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from rig.jobs import DENSE, MOE, PANGU
from rig.oracle import untrained
from seatrial.compose import compose
from seatrial.core.shape import Shape
from seatrial.distributed.layout import Layout
from seatrial.model.decoder import Decoder
from seatrial.trial.inputs import possible_shapes

SHARED = MOE.model_copy(
    update={"capacity": None, "dense_layers": (1,), "shared_ffn": 20, "shared_gate": True}
    | {"kv_heads": 4, "kv_rank": 12, "q_rank": 10, "value_size": 8}
)


@pytest.mark.parametrize("window", [1, 100, 4096])
def test_a_window_costs_twice_the_keys_that_its_tokens_see(window):
    shape, length = DENSE.model_copy(update={"window": window}), 2048
    seen = sum(min(window, place + 0.5) for place in range(length)) / length
    assert shape.all_attention_flops(length) == pytest.approx(
        3 * 12 * 32 * 2 * seen, rel=1e-3, abs=3
    )


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_attention_flops_do_not_depend_on_kv_heads(kv_heads):
    shape = Shape(layers=1, hidden=64, heads=4, kv_heads=kv_heads, head_size=16, ffn=8, vocab=8)
    matmuls = 6 * shape.matmul_params
    assert shape.flops_per_token(128) - matmuls == 98_304
    assert shape.flops_per_token(128, causal=True) - matmuls == 49_152


def test_query_width_need_not_be_the_hidden_size():
    shape = Shape(layers=1, hidden=1024, heads=16, kv_heads=8, head_size=128, ffn=8, vocab=8)
    assert shape.query_width == 2048
    assert shape.params == sum(weight.numel() for weight in Decoder(shape).parameters())


def test_llama_2_7b_has_its_published_parameter_count():
    shape = Shape(
        layers=32, hidden=4096, heads=32, kv_heads=32, head_size=128, ffn=11008, vocab=32000
    )
    assert shape.params == 6_738_415_616


def test_8_experts_top_2_cost_294_912_flops_and_the_router():
    sizes = {"layers": 1, "hidden": 64, "heads": 1, "kv_heads": 1, "head_size": 2, "vocab": 1}
    shape = Shape(**sizes, ffn=128, experts=8, top_k=2)
    attention_and_head = 6 * (4 * 64 * 2 + 64) + 12 * 2
    assert shape.flops_per_token(1) - attention_and_head == 294_912 + 6 * 8 * 64


@pytest.mark.parametrize("shape", [DENSE, MOE.model_copy(update={"capacity": None}), PANGU, SHARED])
@pytest.mark.parametrize("recompute", ["none", "selective", "full", (0, 2)])
@pytest.mark.slow
def test_flops_and_recomputed_flops_equal_torchs_own_count(shape, recompute):
    layout, tokens = Layout(recompute=recompute), torch.zeros(3, 16, dtype=torch.long)
    model = untrained(shape, layout)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.logits(tokens).sum().backward()
    expected = shape.flops_per_token(16) + layout.recomputed_flops(shape, 16)
    assert counter.get_total_flops() == expected * tokens.numel()


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("telechat2_7b", 7.6),
        ("telechat2_115b", 113.3),
        ("pangu_2_6b", 2.6),
        ("pangu_13b", 12.8),
        ("pangu_200b", 207.0),
        ("llama_1b", 1.236 + 0.263),  # as published, plus an untied head
        ("moe_8x7b", 46.7),
        ("moe_1t", 1042),
    ],
)
@pytest.mark.slow
def test_large_models_are_counted_as_their_modules_would_be(name, billions):
    (shape,) = possible_shapes(compose([f"model={name}"]))
    assert shape.params / 1e9 == pytest.approx(billions, rel=0.01)
    if name != "moe_1t":  # thousands of modules take seconds
        with torch.device("meta"):
            assert shape.params == sum(weight.numel() for weight in Decoder(shape).parameters())
