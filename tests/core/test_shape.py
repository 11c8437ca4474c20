import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from rig.jobs import TINY
from seatrial.core.shape import Shape
from seatrial.model.decoder import Decoder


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


def test_flops_equal_torchs_own_count():
    tokens = torch.zeros(3, 16, dtype=torch.long)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        Decoder(TINY)(tokens).sum().backward()
    assert counter.get_total_flops() == TINY.flops_per_token(16) * tokens.numel()
