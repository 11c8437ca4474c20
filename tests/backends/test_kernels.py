"""The kernels' check, and each vendor's kernels as far as a CPU can run them."""

import sys

import pytest
import torch
import torch.nn.functional as F

from rig import torch_npu
from seatrial.backends.kernels import cpu, plain, portable
from seatrial.backends.kernels.check import error_of, needs_of_conformance, shortened
from seatrial.backends.kernels.cuda import cuda_kernels
from seatrial.backends.kernels.fp8 import fp8_kernel
from seatrial.backends.kernels.spec import KINDS, Kernel, Need
from seatrial.core.errors import BadInput

HOST = torch.device("cpu")
SMALL = Need("bf16", seq_len=24, hidden=32, ffn=48, vocab=50, head_size=8)


def with_gradient_times(factor, x):
    return x * factor - (x * (factor - 1)).detach()


def one_row_lost(x):
    return torch.cat([x[:-1], x[-1:] * 0])


FAULTS = {
    "2% too large": ("swiglu", lambda x: plain.swiglu(x) * 1.02),
    "a gradient 2% too large": ("swiglu", lambda x: plain.swiglu(with_gradient_times(1.02, x))),
    "halves swapped": ("swiglu", lambda x: plain.swiglu(x.roll(48, -1))),
    "NaN": ("swiglu", lambda x: plain.swiglu(x) * torch.nan),
    "no eps": ("norm", lambda x, weight, _: plain.norm(x, weight, 0.0)),
    "no bias": ("linear", lambda x, weight, bias: F.linear(x, weight, bias * 0)),
    "turned backward": ("rope", lambda x, cos, sin: plain.rope(x, cos, -sin)),
    "a window one key too long": (
        "masked_attention",
        lambda q, k, v, window: plain.masked_attention(q, k, v, window and window + 1),
    ),
    "a mask from the first key": ("masked_attention", lambda q, k, v, _: plain.attention(q, k, v)),
    "heads in turn": ("attention", lambda q, k, v: plain.attention(q, k.flip(2), v.flip(2))),
    "a mean": ("loss", lambda *given: (plain.loss(*given)[0].mean(), plain.loss(*given)[1])),
    "a row lost": ("grouped_matmul", lambda *given: one_row_lost(plain.grouped_matmul(*given))),
    "other betas": ("optimizer", lambda groups, lr, betas: torch.optim.AdamW(groups, lr)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_finds_a_planted_fault_even_in_bf16(fault):
    kind, function = FAULTS[fault]
    assert error_of(Kernel(kind, "right", getattr(plain, kind)), SMALL, HOST) <= 1
    assert not error_of(Kernel(kind, "wrong", function), SMALL, HOST) <= 1


def test_the_plain_loss_is_torchs_cross_entropy_however_large():
    logits = torch.randn(9, 30, generator=torch.Generator().manual_seed(0)) * 100
    targets, leaf = torch.arange(9), logits.clone().requires_grad_()
    losses = F.cross_entropy(leaf, targets, reduction="none")
    wanted = (losses, *torch.autograd.grad(losses.sum(), leaf))
    for function in (plain.loss, portable.LOSS_BY_HAND.function):
        torch.testing.assert_close(function(logits.clone(), targets), wanted)


def test_the_short_check_keeps_what_a_kernel_may_refuse():
    real = Need("bf16", 4100, 8192, 29568 // 8, 152064, heads=24, kv_heads=8, head_size=96)
    short = shortened(real)
    assert max(short.seq_len, short.hidden, short.ffn, short.vocab) < 256
    assert (short.seq_len % 128, short.ffn % 128) == (4100 % 128, 29568 // 8 % 128)
    assert (short.heads // short.kv_heads, short.head_size) == (3, 96)


@pytest.fixture
def ascend_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    monkeypatch.setattr(torch, "_fused_adamw_", torch_npu.fused_adamw)
    from seatrial.backends.kernels.ascend import ascend_kernels

    return ascend_kernels


@pytest.mark.slow
def test_ascends_kernels_call_its_operators_as_they_are_declared(ascend_kernels):
    for need in (SMALL, *list(needs_of_conformance("fp32"))[2:3]):
        kernels = list(ascend_kernels(need, has_fused_operators=True))
        assert {kernel.kind for kernel in kernels} == set(KINDS) - {"linear", "fp8"}
        assert max(error_of(kernel, need, HOST) for kernel in kernels) <= 1


@pytest.mark.slow
@pytest.mark.usefixtures("ascend_kernels")
def test_an_adamw_that_ignores_the_clipping_is_found_out():
    assert error_of(portable.fused_adamw(divides_gradients=True), SMALL, HOST) > 1000


@pytest.mark.parametrize(
    ("need", "generation", "attention", "is_grouped"),
    [
        (Need("bf16"), 9, "cudnn", True),
        (Need("bf16", is_ragged=True), 10, "flash", True),
        (Need("bf16", ffn=100), 9, "cudnn", False),
        (Need("fp16"), 9, "cudnn", False),
        (Need("bf16"), 8, "flash", False),
        (Need("fp16"), 7, "efficient", False),
        (Need("fp32"), 9, "efficient", False),
        (Need("bf16"), None, "flash", False),
    ],
)
def test_a_gpu_is_offered_what_its_generation_has(need, generation, attention, is_grouped):
    first = {one.kind: one.name for one in reversed([*cuda_kernels(need, generation)])}
    assert (first["attention"], "grouped_matmul" in first) == (attention, is_grouped)


@pytest.mark.slow
def test_a_gpus_kernels_are_right_where_a_cpu_has_them_and_never_run_as_another():
    for kernel in cuda_kernels(SMALL, 9):
        if kernel.name in ("cudnn", "efficient"):
            with pytest.raises(RuntimeError, match=r"No (viable|available)"):
                error_of(kernel, SMALL, HOST)
        elif kernel.kind == "masked_attention":  # `fake_devices.py` shows that the call fits
            with pytest.raises(NotImplementedError, match="'CPU' backend"):
                error_of(kernel, SMALL, HOST)
        else:
            assert error_of(kernel, SMALL, HOST) <= 1


@pytest.mark.parametrize(
    ("dtype", "seconds", "first"),
    [
        (torch.float32, {"plain": 2.2, "onednn": 1.0}, "onednn"),
        (torch.float32, {"plain": 1.1, "onednn": 1.0}, "plain"),
        (torch.bfloat16, {"plain": 0.5, "widened": 2.2, "widened_onednn": 1.0}, "plain"),
        (torch.bfloat16, {"plain": 17, "widened": 1.0, "widened_onednn": 1.1}, "widened"),
    ],
)
def test_a_cpu_takes_the_linear_that_is_clearly_fastest(monkeypatch, dtype, seconds, first):
    monkeypatch.setattr(cpu, "_pass_seconds", lambda kernel, _: seconds[kernel.name])
    assert cpu._linears_by_speed.__wrapped__(dtype)[0].name == first


@pytest.mark.slow
@pytest.mark.parametrize("is_emulated", [True, False])
def test_fp8_rounds_each_factor_under_one_scale_and_gradients_more_coarsely(is_emulated):
    """The device's own path runs too, since torch has a slow `_scaled_mm` for CPUs."""

    def rounded(x, bits, largest):
        scale = largest / x.abs().max()
        step = 2 ** (x * scale).abs().log2().floor().clamp(min=-6 if bits == 3 else -14) / 2**bits
        return (x * scale / step).round() * step / scale

    generator = torch.Generator().manual_seed(0)
    x, weight, upstream = (
        torch.randn(size, generator=generator) for size in ((21, 40), (35, 40), (21, 35))
    )
    leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    output = fp8_kernel(is_emulated).function(*leaves)
    x, weight, coarse = rounded(x, 3, 448), rounded(weight, 3, 448), rounded(upstream, 2, 57344)
    torch.testing.assert_close(
        (output, *torch.autograd.grad(output, leaves, upstream)),
        (x @ weight.T, coarse @ weight, coarse.T @ x),
        atol=1e-4,
        rtol=0,
    )


def test_without_torchao_fp8_is_refused_and_not_run_in_bf16(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.float8.float8_scaling_utils", None)
    with pytest.raises(BadInput, match=r"cannot import torchao.*train.precision=bf16"):
        fp8_kernel.__wrapped__(True)


@pytest.mark.parametrize("window", [None, 1, 70, 600])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 512), (513, 513), (1030, 1100)])
def test_masked_attention_sees_the_keys_that_its_definition_names(queries, keys, window):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, n, heads, 4) for n, heads in ((queries, 2), (keys, 1), (keys, 1)))
    back = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    scores = torch.einsum("qnd,kd->nqk", q[0], k[0, :, 0]) / 2
    weights = scores.masked_fill((back < 0) | (back >= (window or keys)), -torch.inf).softmax(-1)
    wanted = (weights @ v[0, :, 0]).transpose(0, 1)[None]
    torch.testing.assert_close(plain.masked_attention(q, k, v, window), wanted)
